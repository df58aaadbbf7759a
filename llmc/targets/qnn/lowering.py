"""Lowers the IR to ops that Hexagon runs in integers. A value of per-token shape S becomes a tensor [1, tokens, *S]."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from llmc.compiler.ir import Node, Stage
from llmc.compiler.weights import Weight
from llmc.shapes import Shape
from llmc.targets.onnx.builder import OnnxBuilder
from llmc.targets.qnn import attention, matrices
from llmc.targets.qnn.builder import IntegerBuilder, Value
from llmc.targets.qnn.grids import PROBABILITY, SIGNED_UNIT, Affine, activation_grid
from llmc.targets.weight_files import WeightFiles

Rule = Callable[..., Value]  # (lowering, node, *inputs)


def static_graph(stage: Stage, shape: Shape, files: WeightFiles) -> OnnxBuilder:
    lowering = Lowering(IntegerBuilder(stage.name, files, on_host=stage.role == "embedding"), shape)
    values: dict[Node, Value] = {}
    for node in stage.graph:
        values[node] = RULES[node.op](lowering, node, *(values[item] for item in node.inputs))
    output = stage.graph.output
    # ONNX values need distinct names, so the engine presents `hidden_out` as `hidden`.
    name = "logits" if stage.role == "head" else "hidden_out"
    lowering.builder.finish(values[output], name, (shape.tokens, output.size))
    return lowering.builder.onnx


@dataclass(frozen=True)
class Lowering:
    builder: IntegerBuilder
    shape: Shape

    def shaped(self, x: Value, shape: tuple[int, ...]) -> Value:
        return self.builder.reshape(x, 1, self.shape.tokens, *shape)

    def at_positions(self, table: Weight, shape: tuple[int, ...]) -> Value:
        positions = self.builder.onnx.input("positions", np.int32, [self.shape.tokens])
        rows = self.builder.stored(table)
        return self.shaped(self.builder.op("Gather", rows.grid, rows, positions), shape)

    def with_bias(self, node: Node, compute: Callable[[Affine], Value]) -> Value:
        """`compute` gives the node's value without its bias, on the grid that it is given."""
        grid = activation_grid(node)
        if "bias" not in node.weights:
            return compute(grid)
        bias = self.builder.stored(node.weights["bias"])
        unbiased = compute(Affine.covering(grid.low - bias.grid.high, grid.high - bias.grid.low))
        return self.builder.op("Add", grid, unbiased, bias)


def _input(lowering: Lowering, node: Node) -> Value:
    builder, tokens = lowering.builder, lowering.shape.tokens
    if not node.shape:
        return Value(builder.onnx.input("ids", np.int32, [tokens]), Affine(1.0, 0, np.int32))
    hidden = builder.onnx.input("hidden", np.float32, (tokens, *node.shape))
    return lowering.shaped(builder.quantize(hidden, activation_grid(node)), node.shape)


def _direct(op: str, grid: Affine | None = None, **attrs: Any) -> Rule:
    return lambda lowering, node, *inputs: lowering.builder.op(op, grid or activation_grid(node), *inputs, **attrs)


def _rms_norm(lowering: Lowering, node: Node, x: Value) -> Value:
    builder, size = lowering.builder, node.shape[-1]
    gain = builder.stored(node.weight) if "weight" in node.weights else builder.filled(1.0, size)
    # Always of rank 3: the compiler has taken a norm of rank 4 and given wrong results.
    rows = x if len(node.shape) == 1 else builder.reshape(x, 1, lowering.shape.tokens * node.size // size, size)
    y = lowering.with_bias(
        node, lambda grid: builder.op("RMSNormalization", grid, rows, gain, axis=-1, epsilon=node.attrs["eps"])
    )
    return y if len(node.shape) == 1 else lowering.shaped(y, node.shape)


def _layer_norm(lowering: Lowering, node: Node, x: Value) -> Value:
    """The NPU's own LayerNormalization takes no 16-bit gain."""
    builder = lowering.builder
    mean = builder.op("ReduceMean", x.grid, x, builder.onnx.constant([len(node.shape) + 1]))
    return _rms_norm(lowering, node, builder.op("Sub", Affine.covering(-x.grid.peak, x.grid.peak), x, mean))


def _silu(lowering: Lowering, node: Node, x: Value) -> Value:
    return lowering.builder.op("Mul", activation_grid(node), x, lowering.builder.op("Sigmoid", PROBABILITY, x))


def _rsqrt(lowering: Lowering, node: Node, x: Value) -> Value:
    root = lowering.builder.op("Sqrt", Affine.covering(0, x.grid.high**0.5), x)
    return lowering.builder.op("Div", activation_grid(node), lowering.builder.filled(1.0), root)


def _mean(lowering: Lowering, node: Node, x: Value) -> Value:
    axes = lowering.builder.onnx.constant([node.attrs["axis"] + 2])
    return lowering.builder.op("ReduceMean", activation_grid(node), x, axes)


def _slice(lowering: Lowering, node: Node, x: Value) -> Value:
    return lowering.builder.slice(x, node.attrs["axis"] + 2, node.attrs["start"], node.attrs["stop"])


def _transpose(lowering: Lowering, node: Node, x: Value) -> Value:
    return lowering.builder.transpose(x, 0, 1, *(axis + 2 for axis in node.attrs["order"]))


# Left out: the compiler refuses `erf`, and its integer `log` and `softplus` are far from the true functions.
RULES: dict[str, Rule] = {
    **{op.lower(): _direct(op) for op in ("Add", "Sub", "Mul", "Div", "Pow", "Neg", "Abs", "Exp", "Sqrt", "Relu")},
    "maximum": _direct("Max"),
    "minimum": _direct("Min"),
    "gelu": _direct("Gelu"),
    "gelu_tanh": _direct("Gelu", approximate="tanh"),
    "sigmoid": _direct("Sigmoid", PROBABILITY),
    "tanh": _direct("Tanh", SIGNED_UNIT),
    "silu": _silu,
    "rsqrt": _rsqrt,
    "input": _input,
    "constant": lambda lowering, node: lowering.builder.stored(node.weight),
    "position": lambda lowering, node: lowering.at_positions(node.weight, node.shape),
    "embedding": matrices.embedding,
    "linear": matrices.linear,
    "rms_norm": _rms_norm,
    "layer_norm": _layer_norm,
    "rope": attention.rope,
    "attention": attention.attention,
    "reshape": lambda lowering, node, x: lowering.shaped(x, node.shape),
    "transpose": _transpose,
    "slice": _slice,
    "concat": lambda lowering, node, *parts: _direct("Concat", axis=node.attrs["axis"] + 2)(lowering, node, *parts),
    "mean": _mean,
}
