"""The integer form of each op on Hexagon."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from llmc.compiler.ir import Node
from llmc.passes.fuse.norms import scalar
from llmc.targets.composite import lower_parts
from llmc.targets.qnn import attention, matrices, recurrences
from llmc.targets.qnn.builder import Value
from llmc.targets.qnn.grids import INDICES, PROBABILITY, SIGNED_UNIT, Affine, activation_grid
from llmc.targets.qnn.lowering import Lowering

Rule = Callable[..., Value]  # (lowering, node, *inputs)


def _direct(op: str, grid: Affine | None = None, **attrs: Any) -> Rule:
    return lambda lowering, node, *inputs: lowering.builder.op(op, grid or activation_grid(node), *inputs, **attrs)


def _maximum(lowering: Lowering, node: Node, *inputs: Value) -> Value:
    """Widens a single bound to a vector. The compiler gets a minimum and then a maximum with two numbers wrong."""
    widened = [
        lowering.builder.filled(float(item.weight.read()), node.shape[-1]) if scalar(item) is not None else x
        for item, x in zip(node.inputs, inputs, strict=True)
    ]
    return lowering.builder.op("Max", activation_grid(node), *widened)


def _rms_norm(lowering: Lowering, node: Node, x: Value) -> Value:
    builder, size = lowering.builder, node.shape[-1]
    gain = builder.stored(node.weight) if "weight" in node.weights else builder.filled(1.0, size)
    # Always of rank 3: the compiler has taken a norm of rank 4 and given wrong results.
    rows = x if len(node.shape) == 1 else builder.reshape(x, 1, lowering.shape.tokens * node.size // size, size)
    y = lowering.with_bias(
        node, lambda grid: builder.op("RMSNormalization", grid, rows, gain, axis=-1, epsilon=node.attrs["eps"])
    )
    return y if len(node.shape) == 1 else lowering.shaped(y, node.shape)


def _in_parts(lowering: Lowering, node: Node, *inputs: Value) -> Value:
    return lower_parts(RULES, lowering, node, *inputs)


def _reduction(op: str) -> Rule:
    def rule(lowering: Lowering, node: Node, x: Value) -> Value:
        axes = lowering.builder.onnx.constant([node.attrs["axis"] + 2])
        return lowering.builder.op(op, activation_grid(node), x, axes)

    return rule


def _top_k(lowering: Lowering, node: Node, x: Value) -> Value:
    builder, onnx = lowering.builder, lowering.builder.onnx
    values, indices = onnx.fresh_name(), onnx.fresh_name()
    onnx.node("TopK", [builder.floats(x), onnx.constant([node.attrs["k"]])], [values, indices], axis=-1)
    builder.quantize(values, x.grid)  # completes the group that the compiler turns into one integer op
    return Value(onnx.cast(indices, np.int32), INDICES)


def _gather(lowering: Lowering, node: Node, x: Value, indices: Value) -> Value:
    return lowering.builder.op("GatherElements", x.grid, x, indices, axis=len(node.shape) + 1)


def _to_float(lowering: Lowering, node: Node, x: Value) -> Value:
    return lowering.builder.quantize(lowering.builder.onnx.cast(x.name, np.float32), activation_grid(node))


def _to_int(lowering: Lowering, node: Node, x: Value) -> Value:
    """Returns `x` rounded to int32. Cast would truncate, so it is first requantized with a scale of 1."""
    builder = lowering.builder
    whole = builder.convert(x, Affine(1.0, min(max(0, round(-x.grid.low)), 2**15)))
    return Value(builder.onnx.cast(builder.floats(whole), np.int32), INDICES)


def _slice(lowering: Lowering, node: Node, x: Value) -> Value:
    return lowering.builder.slice(x, node.attrs["axis"] + 2, node.attrs["start"], node.attrs["stop"])


def _concat(lowering: Lowering, node: Node, *parts: Value) -> Value:
    """Requantizes the parts first. Left to do that itself, the compiler has copied a part's integers unchanged."""
    builder, grid = lowering.builder, activation_grid(node)
    converted = (part if part.grid == grid else builder.convert(part, grid) for part in parts)
    return builder.op("Concat", grid, *converted, axis=node.attrs["axis"] + 2)


def _transpose(lowering: Lowering, node: Node, x: Value) -> Value:
    return lowering.builder.transpose(x, 0, 1, *(axis + 2 for axis in node.attrs["order"]))


# Left out: the compiler refuses `erf`, its integer `log` is far from the true function, and its
# LayerNormalization takes no 16-bit gain.
RULES: dict[str, Rule] = {
    **{op.lower(): _direct(op) for op in ("Add", "Sub", "Mul", "Div", "Pow", "Neg", "Abs", "Exp", "Sqrt", "Relu")},
    "maximum": _maximum,
    "minimum": _direct("Min"),
    "gelu": _direct("Gelu"),
    "gelu_tanh": _direct("Gelu", approximate="tanh"),
    "sigmoid": _direct("Sigmoid", PROBABILITY),
    "tanh": _direct("Tanh", SIGNED_UNIT),
    "silu": _in_parts,  # sigmoid's grid is fixed, so there is nothing more to measure
    "constant": lambda lowering, node: lowering.builder.stored(node.weight),
    "position": lambda lowering, node: lowering.at_positions(node.weight, node.shape),
    "embedding": matrices.embedding,
    "linear": matrices.linear,
    "rms_norm": _rms_norm,
    "rope": _in_parts,  # its one range covers every angle, which calibration alone does not
    "attention": attention.attention,
    "softplus": recurrences.softplus,
    "causal_conv": recurrences.causal_conv,
    "linear_attention": recurrences.linear_attention,
    "reshape": lambda lowering, node, x: lowering.shaped(x, node.shape),
    "transpose": _transpose,
    "slice": _slice,
    "concat": _concat,
    "mean": _reduction("ReduceMean"),
    "sum": _reduction("ReduceSum"),
    "max": _reduction("ReduceMax"),
    "softmax": _direct("Softmax", PROBABILITY, axis=-1),
    "top_k": _top_k,
    "gather": _gather,
    "to_float": _to_float,
    "to_int": _to_int,
}
