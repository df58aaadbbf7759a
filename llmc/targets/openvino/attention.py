"""Lowers attention, which OpenVINO computes on [batch, heads, tokens, size]."""

from __future__ import annotations

from llmc.compiler.ir import Node
from llmc.targets.openvino.builder import IrBuilder, Value
from llmc.targets.openvino.lowering import Lowering
from llmc.targets.openvino.rope import heads_first, swapped


def attention(lowering: Lowering, node: Node) -> Value:
    parts = (heads_first(lowering, part) for part in node.inputs)
    return swapped(lowering.builder, lowering.cache.attend(node, *parts))


def probabilities(builder: IrBuilder, node: Node, scores: Value, mask: Value) -> Value:
    return builder.op("Softmax", masked(builder, node, scores, mask), axis=3)


def masked(builder: IrBuilder, node: Node, scores: Value, mask: Value) -> Value:
    """From scaled scores and an additive mask."""
    if cap := node.attrs["softcap"]:
        squashed = builder.op("Tanh", builder.op("Multiply", scores, builder.scalar(1 / cap)))
        scores = builder.op("Multiply", squashed, builder.scalar(cap))
    return builder.op("Add", scores, mask)
