"""Lowers rotary embeddings, which OpenVINO computes on [batch, heads, tokens, size]."""

from __future__ import annotations

from llmc.compiler.ir import Node
from llmc.targets.openvino.builder import IrBuilder, Value
from llmc.targets.openvino.lowering import Lowering


def rope(lowering: Lowering, node: Node) -> Value:
    return swapped(lowering.builder, heads_first(lowering, node))


def swapped(builder: IrBuilder, x: Value) -> Value:
    return builder.transpose(x, 0, 2, 1, 3)


def heads_first(lowering: Lowering, node: Node) -> Value:
    builder = lowering.builder
    if node.op != "rope" and lowering.static_steps and node.shape[0] in (2, 3):
        # The compiler for NPU 3720 shares a transpose between two tiles, and fails where one gets a single head.
        heads = builder.split(lowering.value(node), 2, [1] * node.shape[0])
        return builder.concat([builder.reshape(head, 1, 1, -1, node.shape[1]) for head in heads], 1)
    if node.op != "rope":
        return swapped(builder, lowering.value(node))
    x = heads_first(lowering, node.inputs[0])
    pairs, rest = node.weights["cos"].shape[1], []
    if 2 * pairs < node.shape[1]:
        x, rest = builder.slice(x, 3, 0, 2 * pairs), [builder.slice(x, 3, 2 * pairs)]
    if node.attrs["interleaved"]:
        x = _regrouped(builder, _turned(lowering, node, _regrouped(builder, x, pairs, 2)), 2, pairs)
    else:
        x = _turned(lowering, node, x)
    return builder.concat([x, *rest], 3)


def _turned(lowering: Lowering, node: Node, x: Value) -> Value:
    """Returns x * cos + rotate_half(x) * sin, in the pattern that the plugins fuse into one RoPE kernel."""
    builder, pairs = lowering.builder, node.weights["cos"].shape[1]
    halves = (lowering.rows(node.weights[role], lowering.cache.positions()) for role in ("cos", "sin"))
    cos, sin = (builder.unsqueeze(builder.concat([half, half], 2), 1) for half in halves)
    negated = builder.op("Multiply", builder.slice(x, 3, pairs), builder.scalar(-1))
    rotated = builder.concat([negated, builder.slice(x, 3, 0, pairs)], -1)
    return builder.op("Add", builder.op("Multiply", x, cos), builder.op("Multiply", rotated, sin))


def _regrouped(builder: IrBuilder, x: Value, rows: int, columns: int) -> Value:
    """Returns `x` with its last axis read as a [rows, columns] matrix and transposed."""
    matrix = builder.reshape(x, 0, 0, 0, rows, columns)
    return builder.reshape(builder.transpose(matrix, 0, 1, 2, 4, 3), 0, 0, 0, rows * columns)
