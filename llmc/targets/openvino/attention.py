"""Lowers attention, which OpenVINO computes on [batch, heads, tokens, size]."""

from __future__ import annotations

from llmc.compiler.ir import Node
from llmc.compiler.weights import Weight
from llmc.targets.openvino.builder import IrBuilder, Value
from llmc.targets.openvino.lowering import Lowering
from llmc.targets.openvino.rope import heads_first, swapped
from llmc.targets.weight_files import WeightFiles


def attention(lowering: Lowering, node: Node) -> Value:
    parts = (heads_first(lowering, part) for part in node.inputs)
    return swapped(lowering.builder, lowering.cache.attend(node, *parts))


def masked(builder: IrBuilder, node: Node, scores: Value, mask: Value) -> Value:
    """Caps the scaled scores, and adds an additive mask."""
    if cap := node.attrs["softcap"]:
        squashed = builder.op("Tanh", builder.op("Multiply", scores, builder.scalar(1 / cap)))
        scores = builder.op("Multiply", squashed, builder.scalar(cap))
    return builder.op("Add", scores, mask)


def by_head(builder: IrBuilder, files: WeightFiles, weight: Weight) -> Value:
    """Returns a float32 weight that has a value for each head, as [1, heads, 1, 1]."""
    return builder.stored(files.regions(weight)[0], (1, weight.rows, 1, 1))
