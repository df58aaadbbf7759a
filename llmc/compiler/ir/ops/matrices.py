"""The ops that read a matrix, which may be quantized."""

from __future__ import annotations

from torch import Tensor

from llmc.compiler.ir.node import Node, Op, Rotation, define
from llmc.compiler.ir.signature import Dims, Signature, Step, expect


def _embedding_shape(given: Signature) -> Dims:
    expect(given.inputs[0] == (), "its input must be the token ids")
    return given.weights["weight"].shape[1:]


def _linear_shape(given: Signature) -> Dims:
    shape, weight = given.inputs[0], given.weights["weight"]
    expect(len(weight.shape) == 2 and shape[-1:] == weight.shape[1:], f"weight {weight} does not fit input {shape}")
    expect("bias" not in given.weights or given.weights["bias"].shape == (weight.rows,), "its bias has the wrong size")
    return (*shape[:-1], weight.rows)


def with_bias(step: Step, node: Node, y: Tensor) -> Tensor:
    return y + step.read(node.weights["bias"]) if "bias" in node.weights else y


def _embedding(step: Step, node: Node, ids: Tensor) -> Tensor:
    return step.lookup(node.weight, ids)


def _linear(step: Step, node: Node, x: Tensor) -> Tensor:
    return with_bias(step, node, step.project(x, node.weight))


define(
    "embedding",
    Op(
        1,
        _embedding_shape,
        _embedding,
        weights=("weight",),
        lookup_tables=("weight",),
        integer_inputs=(0,),
        rotation=Rotation(tables=("weight",)),
    ),
)
define(
    "linear",
    Op(
        1,
        _linear_shape,
        _linear,
        weights=("weight",),
        optional_weights=("bias",),
        features=lambda node: frozenset({"adapters"} if node.updates else ()),
        matrices=("weight",),
        proportional=True,
        rotation=Rotation(readers=("weight",), writers=("weight", "bias")),
    ),
)
