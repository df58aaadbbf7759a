"""Lowers short convolutions and linear attention to float ops, which Hexagon runs in float16.

A state's range keeps growing after calibration's short texts end, and a slow decay is smaller than a 16-bit step.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial, reduce

import numpy as np

from llmc.compiler.ir import Node
from llmc.targets.onnx.builder import OnnxBuilder
from llmc.targets.qnn.builder import Value
from llmc.targets.qnn.grids import activation_grid
from llmc.targets.qnn.lowering import Lowering
from llmc.targets.scan_blocks import Binary, BlockScan


def takes_floats(node: Node) -> bool:
    """Returns whether the node's inputs may stay floats, as on the way from a softplus to a decay."""
    by_constant = node.op == "mul" and any(item.op == "constant" for item in node.inputs)
    return by_constant or node.op in ("reshape", "linear_attention")


def softplus(lowering: Lowering, node: Node, x: Value) -> Value:
    """Returns relu(x) + log(1 + u), with u = exp(-|x|).

    The logarithm is the series of 2 atanh(u / (2 + u)), because 1 + u would lose a small u in float16.
    """
    onnx, given = lowering.builder.onnx, lowering.builder.floats(x)
    op, number = onnx.op, partial(onnx.constant, dtype=np.float32)
    small = op("Exp", op("Neg", op("Abs", given)))
    ratio = op("Div", small, op("Add", small, number([2])))
    square = op("Mul", ratio, ratio)
    series = reduce(
        lambda total, power: op("Add", op("Mul", total, square), number([2 / power])), (5, 3, 1), number([2 / 7])
    )
    return Value(op("Add", op("Relu", given), op("Mul", ratio, series)), activation_grid(node), is_float=True)


def causal_conv(lowering: Lowering, node: Node, x: Value) -> Value:
    onnx, tokens, taps = lowering.builder.onnx, lowering.shape.tokens, node.weight.shape[1]
    window = onnx.op("Concat", _read_state(lowering, node), lowering.builder.floats(x), axis=1)
    if tokens == 1:
        kept = onnx.slice(window, 1, 1, taps)
    else:  # a matrix of zeros and ones picks the last rows before any padding
        offsets = onnx.constant(np.arange(taps - 1 + tokens)[None, None] - np.arange(taps - 1)[:, None], np.float32)
        distance = onnx.op("Abs", onnx.op("Sub", _count(lowering), offsets))
        kept = onnx.op("MatMul", onnx.op("Relu", onnx.op("Sub", onnx.constant([1], np.float32), distance)), window)
    _write_state(lowering, node, kept)
    filters = (onnx.constant(column, np.float32) for column in node.weight.read().T.numpy())
    terms = [onnx.op("Mul", onnx.slice(window, 1, tap, tap + tokens), row) for tap, row in enumerate(filters)]
    if "bias" in node.weights:
        terms.append(onnx.constant(node.weights["bias"].read().numpy(), np.float32))
    return lowering.builder.quantize(reduce(partial(onnx.op, "Add"), terms), activation_grid(node))


def linear_attention(lowering: Lowering, node: Node, *inputs: Value) -> Value:
    onnx, tokens, heads = lowering.builder.onnx, lowering.shape.tokens, node.shape[0]
    query, key, value, decay, *beta = map(lowering.builder.floats, inputs)
    if tokens > 1:  # with no key and no decay, a token leaves the state as it was
        ahead = onnx.op("Sub", _count(lowering), onnx.constant(np.arange(tokens).reshape(1, -1, 1, 1), np.float32))
        real = onnx.op("Clip", ahead, *(onnx.constant(edge, np.float32) for edge in (0, 1)))
        key, decay = (onnx.op("Mul", x, real) for x in (key, decay))
    if (repeats := heads // node.inputs[0].shape[0]) > 1:
        query, key = (
            onnx.reshape(onnx.op("Concat", *[x] * repeats, axis=3), 1, tokens, heads, -1) for x in (query, key)
        )
    scan, swap = BlockScan(_Ops(onnx), _read_state(lowering, node)), partial(onnx.op, "Transpose", perm=[0, 2, 1, 3])
    y = scan.run(tokens, *map(swap, (query, key, value, decay, *beta)))
    _write_state(lowering, node, scan.state)
    return lowering.builder.quantize(swap(y), activation_grid(node))


def _count(lowering: Lowering) -> str:
    return lowering.builder.onnx.input(lowering.interface.name("count"), np.float32, [1])


def _read_state(lowering: Lowering, node: Node) -> str:
    [state] = lowering.interface.states_in(node.attrs["slot"])
    return lowering.builder.onnx.input(lowering.interface.name("state_in", state), np.float32, state.tensor_shape(0))


def _write_state(lowering: Lowering, node: Node, value: str) -> None:
    onnx, [state] = lowering.builder.onnx, lowering.interface.states_in(node.attrs["slot"])
    output = onnx.output(lowering.interface.name("state_out", state), np.float32, state.tensor_shape(0))
    onnx.node("Identity", [value], [output])


@dataclass(frozen=True)
class _Ops:
    onnx: OnnxBuilder

    def binary(self, op: Binary, a: str, b: str) -> str:
        return self.onnx.op(op.capitalize(), a, b)

    def exp(self, x: str) -> str:
        return self.onnx.op("Exp", x)

    def matmul(self, a: str, b: str) -> str:
        return self.onnx.op("MatMul", a, b)

    def transposed(self, x: str) -> str:
        return self.onnx.op("Transpose", x, perm=[0, 1, 3, 2])

    def rows(self, x: str, start: int, stop: int) -> str:
        return self.onnx.slice(x, 2, start, stop)

    def joined_rows(self, parts: list[str]) -> str:
        return parts[0] if len(parts) == 1 else self.onnx.op("Concat", *parts, axis=2)

    def constant(self, matrix: np.ndarray) -> str:
        return self.onnx.constant(matrix[None, None], np.float32)
