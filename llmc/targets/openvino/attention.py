"""Lowers rope and attention, which OpenVINO computes on [batch, heads, tokens, size]."""

from __future__ import annotations

from typing import TYPE_CHECKING, Protocol

from llmc.compiler.ir import Node
from llmc.targets.openvino.builder import IrBuilder, Value

if TYPE_CHECKING:
    from llmc.targets.openvino.lowering import Lowering


class Cache(Protocol):
    """How a graph learns about earlier tokens."""

    def positions(self) -> Value:
        """Integers [batch, tokens]."""

    def attend(self, node: Node, query: Value, key: Value, value: Value) -> Value:
        """The step's queries over the cache and the step's own keys and values, all with the heads first."""


def attention(lowering: Lowering, node: Node) -> Value:
    parts = (_heads_first(lowering, part) for part in node.inputs)
    return _swapped(lowering.builder, lowering.cache.attend(node, *parts))


def rope(lowering: Lowering, node: Node) -> Value:
    return _swapped(lowering.builder, _heads_first(lowering, node))


def probabilities(builder: IrBuilder, node: Node, scores: Value, mask: Value) -> Value:
    return builder.op("Softmax", masked(builder, node, scores, mask), axis=3)


def masked(builder: IrBuilder, node: Node, scores: Value, mask: Value) -> Value:
    """From scaled scores and an additive mask."""
    if cap := node.attrs["softcap"]:
        squashed = builder.op("Tanh", builder.op("Multiply", scores, builder.scalar(1 / cap)))
        scores = builder.op("Multiply", squashed, builder.scalar(cap))
    return builder.op("Add", scores, mask)


def _swapped(builder: IrBuilder, x: Value) -> Value:
    return builder.transpose(x, 0, 2, 1, 3)


def _heads_first(lowering: Lowering, node: Node) -> Value:
    builder = lowering.builder
    if node.op != "rope" and lowering.static_steps and node.shape[0] in (2, 3):
        # The compiler for NPU 3720 shares a transpose between two tiles, and fails where one gets a single head.
        heads = builder.split(lowering.value(node), 2, [1] * node.shape[0])
        return builder.concat([builder.reshape(head, 1, 1, -1, node.shape[1]) for head in heads], 1)
    if node.op != "rope":
        return _swapped(builder, lowering.value(node))
    x = _heads_first(lowering, node.inputs[0])
    pairs, rest = node.weights["cos"].shape[1], []
    if 2 * pairs < node.shape[1]:
        x, rest = builder.slice(x, 3, 0, 2 * pairs), [builder.slice(x, 3, 2 * pairs)]
    if node.attrs["interleaved"]:
        x = _regrouped(builder, _turned(lowering, node, _regrouped(builder, x, pairs, 2)), 2, pairs)
    else:
        x = _turned(lowering, node, x)
    return builder.concat([x, *rest], 3)


def _turned(lowering: Lowering, node: Node, x: Value) -> Value:
    """x * cos + rotate_half(x) * sin, spelled as the plugins' fusion expects it."""
    builder, pairs = lowering.builder, node.weights["cos"].shape[1]
    halves = (lowering.rows(node.weights[role], lowering.cache.positions()) for role in ("cos", "sin"))
    cos, sin = (builder.unsqueeze(builder.concat([half, half], 2), 1) for half in halves)
    negated = builder.op("Multiply", builder.slice(x, 3, pairs), builder.scalar(-1))
    rotated = builder.concat([negated, builder.slice(x, 3, 0, pairs)], -1)
    return builder.op("Add", builder.op("Multiply", x, cos), builder.op("Multiply", rotated, sin))


def _regrouped(builder: IrBuilder, x: Value, rows: int, columns: int) -> Value:
    """The last axis, read as a matrix and transposed."""
    matrix = builder.reshape(x, 0, 0, 0, rows, columns)
    return builder.reshape(builder.transpose(matrix, 0, 1, 2, 4, 3), 0, 0, 0, rows * columns)
