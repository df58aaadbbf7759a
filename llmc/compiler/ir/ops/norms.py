"""Norms over the last axis."""

from __future__ import annotations

from functools import partial

import torch
from torch import Tensor

from llmc.compiler.ir.building import Builder
from llmc.compiler.ir.node import Node, Op, define
from llmc.compiler.ir.ops.matrices import with_bias
from llmc.compiler.ir.signature import REQUIRED, Dims, Signature, Step, expect


def _norm_shape(given: Signature) -> Dims:
    for weight in given.weights.values():
        expect(weight.shape == given.inputs[0][-1:], f"weight {weight} does not fit input {given.inputs[0]}")
    return given.inputs[0]


def _rms_norm(step: Step, node: Node, x: Tensor) -> Tensor:
    y = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + node.attrs["eps"])
    return y * step.read(node.weight) if "weight" in node.weights else y


def _layer_norm(step: Step, node: Node, x: Tensor) -> Tensor:
    return with_bias(step, node, _rms_norm(step, node, x - x.mean(-1, keepdim=True)))


def _decomposed_rms_norm(node: Node) -> Node:
    op, [x] = Builder(node), node.inputs
    squares = op("mean", op("mul", x, x), axis=len(x.shape) - 1)
    y = op("mul", x, op("rsqrt", op("add", squares, node.attrs["eps"])))
    return op("mul", y, node.weight) if "weight" in node.weights else y


def _decomposed_layer_norm(node: Node) -> Node:
    op, [x] = Builder(node), node.inputs
    centred = op("sub", x, op("mean", x, axis=len(x.shape) - 1))
    y = op("rms_norm", centred, weights=node.with_weights(bias=None).weights, eps=node.attrs["eps"])
    return op("add", y, node.weights["bias"]) if "bias" in node.weights else y


_norm = partial(Op, 1, _norm_shape, attrs={"eps": REQUIRED})

define("rms_norm", _norm(_rms_norm, optional_weights=("weight",), decompose=_decomposed_rms_norm))
define("layer_norm", _norm(_layer_norm, optional_weights=("weight", "bias"), decompose=_decomposed_layer_norm))
