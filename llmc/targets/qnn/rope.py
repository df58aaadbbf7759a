"""Lowers rotary embeddings."""

from __future__ import annotations

from llmc.compiler.ir import Node
from llmc.targets.qnn.builder import Value
from llmc.targets.qnn.grids import activation_grid
from llmc.targets.qnn.lowering import Lowering


def rope(lowering: Lowering, node: Node, x: Value) -> Value:
    builder, (heads, size), pairs = lowering.builder, node.shape, node.weights["cos"].shape[1]
    grid = activation_grid(node)
    turned, axis, width = x, 3, pairs
    if node.attrs["interleaved"]:
        turned = x if 2 * pairs == size else builder.slice(x, 3, 0, 2 * pairs)
        turned, axis, width = lowering.shaped(turned, (heads, pairs, 2)), 4, 1
    cos, sin = (lowering.at_positions(node.weights[role], (1, pairs, 1)[: axis - 1]) for role in ("cos", "sin"))
    a, b = builder.slice(turned, axis, 0, width), builder.slice(turned, axis, width, 2 * width)
    parts = [
        builder.op("Sub", grid, builder.op("Mul", grid, a, cos), builder.op("Mul", grid, b, sin)),
        builder.op("Add", grid, builder.op("Mul", grid, b, cos), builder.op("Mul", grid, a, sin)),
    ]
    if node.attrs["interleaved"]:
        parts = [lowering.shaped(builder.op("Concat", grid, *parts, axis=4), (heads, 2 * pairs))]
    if 2 * pairs < size:
        parts.append(builder.slice(x, 3, 2 * pairs, size))
    return parts[0] if len(parts) == 1 else builder.op("Concat", grid, *parts, axis=3)
