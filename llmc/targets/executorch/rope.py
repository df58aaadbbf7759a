"""Lowers rotary embeddings."""

from __future__ import annotations

import torch

from llmc.compiler.ir import Node
from llmc.compiler.weights import Weight
from llmc.targets.executorch.lowering import Lowering
from llmc.targets.executorch.values import Value, binary, concat, narrow, unary, view


def rope(lowering: Lowering, node: Node, x: Value) -> Value:
    """Lowers RoPE as x * [cos, cos] + swapped(x) * [-sin, sin]."""
    tokens, heads, size = x.shape
    pairs, interleaved = node.weights["cos"].shape[1], node.attrs["interleaved"]
    cos, sin = lowering.once(_tables, lowering, node.weights["cos"], node.weights["sin"], interleaved)
    turned = view(narrow(x, 2, 0, 2 * pairs), tokens, heads, *cos.shape[2:])
    axis, half = len(cos.shape) - 1, cos.shape[-1] // 2
    swapped = concat([narrow(turned, axis, half, 2 * half), narrow(turned, axis, 0, half)], axis)
    terms = (lowering.rounded_as(node, binary("mul", *factors)) for factors in ((turned, cos), (swapped, sin)))
    turned = view(binary("add", *terms), tokens, heads, 2 * pairs)
    return turned if 2 * pairs == size else concat([turned, narrow(x, 2, 2 * pairs, size)], 2)


def _tables(lowering: Lowering, cos_table: Weight, sin_table: Weight, interleaved: bool) -> list[Value]:
    shape = (lowering.shape.tokens, 1, -1, *([1] if interleaved else []))
    cos, sin = (view(lowering.at_positions(table), *shape) for table in (cos_table, sin_table))
    largest = float(torch.hypot(cos_table.read(), sin_table.read()).max())
    halves = ([cos, cos], [unary("neg", sin), sin])
    return [lowering.rounded(concat(parts, len(shape) - 1), largest) for parts in halves]
