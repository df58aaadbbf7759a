"""Checks that a model computes the same thing whatever the length of its input."""

from __future__ import annotations

import torch

from llmc.compiler.ir import Graph, Node
from llmc.compiler.weights import ArrayWeight, ComputedWeight, MappedWeight, Weight, origin


def extends(long: Graph, short: Graph, tokens: int) -> bool:
    """Whether the long trace, cut to the short one's `tokens`, is the short one."""
    if len(short.nodes) != len(long.nodes):
        return False
    twins = dict(zip(short, long, strict=True))
    tables: set[tuple[Node, Node]] = set()
    for a, b in twins.items():
        if (a.shape, [twins[item] for item in a.inputs]) != (b.shape, list(b.inputs)):
            return False
        # A table that is flat at first looks like a constant in the short trace.
        if b.op == "position" and a.is_table:
            tables.add((a, b))
        elif (a.op, a.weights, _attributes(a, tokens)) != (b.op, b.weights, _attributes(b, tokens)):
            return False
    distinct = {(a.weight, b.weight) for a, b in tables}
    return all(_same_start(first, second, tokens) for first, second in distinct)


def _attributes(node: Node, tokens: int) -> dict[str, object]:
    return {**node.attrs, "window": min(node.attrs.get("window") or tokens, tokens)}


def _same_start(short: Weight, long: Weight, tokens: int) -> bool:
    if isinstance(short, ArrayWeight) and isinstance(long, ArrayWeight):
        return torch.allclose(short.values, long.values[:tokens], rtol=1e-6, atol=1e-7)
    return _first_row(short) == _first_row(long)


def _first_row(table: Weight) -> tuple[Weight, int]:
    """Where a learned table starts, which tells its values without reading them."""
    while isinstance(table, MappedWeight | ComputedWeight) and table.function is torch.clone:
        table = table.sources[0]
    return origin(table)
