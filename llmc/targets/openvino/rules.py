"""The OpenVINO form of each op."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any

from llmc.compiler.ir import Node
from llmc.targets.openvino import experts, matrices, recurrences
from llmc.targets.openvino.attention import attention
from llmc.targets.openvino.builder import IrBuilder, Value
from llmc.targets.openvino.lowering import Lowering
from llmc.targets.openvino.rope import rope


def _direct(op: str, **attrs: Any) -> Callable[[Lowering, Node], Value]:
    return lambda lowering, node: lowering.builder.op(op, *map(lowering.value, node.inputs), **attrs)


def _inverse_root(builder: IrBuilder, x: Value) -> Value:
    return builder.op("Power", builder.op("Sqrt", x), builder.scalar(-1))


def _rms_norm(lowering: Lowering, node: Node) -> Value:
    """Returns RMSNorm, in the pattern that the plugins fuse into one kernel."""
    builder, x = lowering.builder, lowering.value(node.inputs[0])
    squares = builder.op("Power", x, builder.scalar(2))
    mean = builder.op("ReduceMean", squares, builder.constant([-1]), keep_dims=True)
    factor = _inverse_root(builder, builder.op("Add", mean, builder.scalar(node.attrs["eps"])))
    return _scaled_and_shifted(lowering, node, builder.op("Multiply", x, factor))


def _layer_norm(lowering: Lowering, node: Node) -> Value:
    builder, x = lowering.builder, lowering.value(node.inputs[0])
    attrs = {"eps": node.attrs["eps"], "normalize_variance": True, "eps_mode": "INSIDE_SQRT"}
    return _scaled_and_shifted(lowering, node, builder.op("MVN", x, builder.constant([-1]), **attrs))


def _scaled_and_shifted(lowering: Lowering, node: Node, x: Value) -> Value:
    for role, op in (("weight", "Multiply"), ("bias", "Add")):
        if role in node.weights:
            x = lowering.builder.op(op, x, lowering.floats(node.weights[role], len(node.shape) + 2))
    return x


def _slice(lowering: Lowering, node: Node) -> Value:
    """Slices that together make up their source become one split, which a plugin can do without copying."""
    source, axis = node.inputs[0], node.attrs["axis"]
    span, x = (node.attrs["start"], node.attrs["stop"]), lowering.value(source)
    siblings = [user for user in lowering.graph.users[source] if user.op == "slice" and user.attrs["axis"] == axis]
    spans = sorted({(user.attrs["start"], user.attrs["stop"]) for user in siblings})
    if len(spans) > 1 and spans == list(pairwise([0, *(start for start, _ in spans[1:]), source.shape[axis]])):
        return lowering.builder.split(x, axis + 2, [stop - start for start, stop in spans])[spans.index(span)]
    return lowering.builder.slice(x, axis + 2, *span)


def _reduction(op: str, lowering: Lowering, node: Node) -> Value:
    axes = lowering.builder.constant([node.attrs["axis"] + 2])
    return lowering.builder.op(op, lowering.value(node.inputs[0]), axes, keep_dims=True)


def _along_last_axis(op: str, lowering: Lowering, node: Node) -> Value:
    return _direct(op, axis=len(node.shape) + 1)(lowering, node)


def _permute(lowering: Lowering, node: Node) -> Value:
    builder = lowering.builder
    order, axis = builder.convert(lowering.floats(node.weight), "i32"), builder.constant(len(node.shape) + 1)
    return builder.op("Gather", lowering.value(node.inputs[0]), order, axis, batch_dims=0)


def _top_k(lowering: Lowering, node: Node) -> Value:
    return lowering.builder.top_indices(lowering.value(node.inputs[0]), len(node.shape) + 1, node.attrs["k"])


def _to_int(lowering: Lowering, node: Node) -> Value:
    return lowering.builder.convert(_direct("Round", mode="half_to_even")(lowering, node), "i32")


def _transpose(lowering: Lowering, node: Node) -> Value:
    order = (axis + 2 for axis in node.attrs["order"])
    return lowering.builder.transpose(lowering.value(node.inputs[0]), 0, 1, *order)


_SAME_OP = "Add Maximum Minimum Abs Exp Log Sqrt Erf Tanh Sigmoid SoftPlus ReLU"

RULES: dict[str, Callable[[Lowering, Node], Value]] = {
    **{op.lower(): _direct(op) for op in _SAME_OP.split()},
    "sub": _direct("Subtract"),
    "mul": _direct("Multiply"),
    "div": _direct("Divide"),
    "pow": _direct("Power"),
    "neg": _direct("Negative"),
    "silu": _direct("Swish"),
    "gelu": _direct("Gelu", approximation_mode="ERF"),
    "gelu_tanh": _direct("Gelu", approximation_mode="TANH"),
    "rsqrt": lambda lowering, node: _inverse_root(lowering.builder, lowering.value(node.inputs[0])),
    "constant": lambda lowering, node: lowering.floats(node.weight, len(node.shape) + 2),
    "position": lambda lowering, node: lowering.rows(node.weight, lowering.cache.positions()),
    "embedding": matrices.embedding,
    "linear": matrices.linear,
    "rms_norm": _rms_norm,
    "layer_norm": _layer_norm,
    "rope": rope,
    "attention": attention,
    "expert_linear": experts.expert_linear,
    "causal_conv": recurrences.causal_conv,
    "linear_attention": recurrences.linear_attention,
    "reshape": lambda lowering, node: lowering.shaped(lowering.value(node.inputs[0]), node.shape),
    "transpose": _transpose,
    "slice": _slice,
    "concat": lambda lowering, node: _direct("Concat", axis=node.attrs["axis"] + 2)(lowering, node),
    "mean": partial(_reduction, "ReduceMean"),
    "sum": partial(_reduction, "ReduceSum"),
    "max": partial(_reduction, "ReduceMax"),
    "softmax": partial(_along_last_axis, "Softmax"),
    "top_k": _top_k,
    "gather": partial(_along_last_axis, "GatherElements"),
    "permute": _permute,
    "to_float": _direct("Convert", destination_type="f32"),
    "to_int": _to_int,
}
