"""The ONNX Runtime form of each op."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from llmc.compiler.ir import Node
from llmc.targets.onnx import attention, experts, matrices, recurrences
from llmc.targets.onnx.lowering import Lowering


def _direct(op: str, **attrs: Any) -> Callable[[Lowering, Node], str]:
    return lambda lowering, node: lowering.builder.op(op, *map(lowering.value, node.inputs), **attrs)


def _norm(op: str, lowering: Lowering, node: Node) -> str:
    builder = lowering.builder
    scale = lowering.floats(node.weight) if "weight" in node.weights else _ones(lowering, node.shape[-1])
    bias = [lowering.floats(node.weights["bias"])] if "bias" in node.weights else []
    return builder.op(op, lowering.value(node.inputs[0]), scale, *bias, axis=-1, epsilon=node.attrs["eps"])


def _ones(lowering: Lowering, size: int) -> str:
    builder = lowering.builder
    return builder.op("Expand", builder.constant([1], lowering.float_type), builder.constant([size]))


def _reshape(lowering: Lowering, node: Node) -> str:
    source = node.inputs[0]
    if len(node.shape) == 1 and source.op == "attention":
        return attention.flat_attention(lowering, source)
    return lowering.flat(source) if len(node.shape) == 1 else lowering.shaped(lowering.value(source), node.shape)


def _slice(lowering: Lowering, node: Node) -> str:
    axis, start, stop = (node.attrs[name] for name in ("axis", "start", "stop"))
    return lowering.builder.slice(lowering.value(node.inputs[0]), axis + 2, start, stop)


def _reduction(op: str, lowering: Lowering, node: Node) -> str:
    axes = lowering.builder.constant([node.attrs["axis"] + 2])
    return lowering.builder.op(op, lowering.value(node.inputs[0]), axes)


def _rope(lowering: Lowering, node: Node) -> str:
    """Lowers RoPE where the attention kernel cannot apply it itself."""
    parts = node.decomposed()
    assert parts is not None
    return lowering.value(parts)


def _permute(lowering: Lowering, node: Node) -> str:
    order = lowering.builder.cast(lowering.floats(node.weight), np.int64)
    return lowering.builder.op("Gather", lowering.value(node.inputs[0]), order, axis=-1)


def _top_k(lowering: Lowering, node: Node) -> str:
    builder, x = lowering.builder, lowering.value(node.inputs[0])
    return builder.outputs("TopK", x, builder.constant([node.attrs["k"]]), count=2, axis=-1)[1]


def _transpose(lowering: Lowering, node: Node) -> str:
    return _direct("Transpose", perm=[0, 1, *(axis + 2 for axis in node.attrs["order"])])(lowering, node)


_SAME_OP = "Sub Mul Div Pow Neg Abs Exp Log Sqrt Erf Tanh Sigmoid Softplus Relu Gelu"

RULES: dict[str, Callable[[Lowering, Node], str]] = {
    **{op.lower(): _direct(op) for op in _SAME_OP.split()},
    "add": Lowering.add,
    "maximum": _direct("Max"),
    "minimum": _direct("Min"),
    "gelu_tanh": _direct("Gelu", approximate="tanh"),
    "silu": recurrences.silu,
    "rsqrt": lambda lowering, node: lowering.builder.op("Reciprocal", _direct("Sqrt")(lowering, node)),
    "constant": lambda lowering, node: lowering.floats(node.weight),
    "position": lambda lowering, node: lowering.builder.op(
        "Gather", lowering.floats(node.weight), lowering.positions()
    ),
    "embedding": matrices.embedding,
    "linear": matrices.linear,
    "rms_norm": partial(_norm, "SimplifiedLayerNormalization"),
    "layer_norm": partial(_norm, "LayerNormalization"),
    "rope": _rope,
    "swiglu": experts.swiglu,
    "expert_linear": experts.expert_linear,
    "expert_sum": experts.expert_sum,
    "causal_conv": recurrences.causal_conv,
    "linear_attention": recurrences.linear_attention,
    "attention": lambda lowering, node: lowering.shaped(attention.flat_attention(lowering, node), node.shape),
    "reshape": _reshape,
    "transpose": _transpose,
    "slice": _slice,
    "concat": lambda lowering, node: _direct("Concat", axis=node.attrs["axis"] + 2)(lowering, node),
    "mean": partial(_reduction, "ReduceMean"),
    "sum": partial(_reduction, "ReduceSum"),
    "max": partial(_reduction, "ReduceMax"),
    "softmax": _direct("Softmax", axis=-1),
    "top_k": _top_k,
    "gather": _direct("GatherElements", axis=-1),
    "permute": _permute,
    "to_float": lambda lowering, node: lowering.builder.cast(lowering.value(node.inputs[0]), lowering.float_type),
    "to_int": lambda lowering, node: lowering.builder.cast(_direct("Round")(lowering, node), np.int64),
}
