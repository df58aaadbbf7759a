"""Lowers rotary embeddings that the attention kernel cannot apply itself."""

from __future__ import annotations

from llmc.compiler.ir import Node
from llmc.targets.onnx.lowering import Lowering


def rope(lowering: Lowering, node: Node) -> str:
    builder, (heads, size) = lowering.builder, node.shape
    pairs, x = node.weights["cos"].shape[1], lowering.value(node.inputs[0])
    tables = (
        builder.op("Gather", lowering.floats(node.weights[role]), lowering.positions()) for role in ("cos", "sin")
    )
    turned = builder.slice(x, 3, 0, 2 * pairs)
    axis, width = 3, pairs
    if node.attrs["interleaved"]:
        turned, axis, width = lowering.shaped(turned, (heads, pairs, 2)), 4, 1
    cos, sin = (lowering.shaped(table, (1, pairs, 1)[: axis - 1]) for table in tables)
    a, b = builder.slice(turned, axis, 0, width), builder.slice(turned, axis, width, 2 * width)
    first = builder.op("Sub", builder.op("Mul", a, cos), builder.op("Mul", b, sin))
    second = builder.op("Add", builder.op("Mul", b, cos), builder.op("Mul", a, sin))
    turned = lowering.shaped(builder.op("Concat", first, second, axis=axis), (heads, 2 * pairs))
    return turned if 2 * pairs == size else builder.op("Concat", turned, builder.slice(x, 3, 2 * pairs, size), axis=3)
