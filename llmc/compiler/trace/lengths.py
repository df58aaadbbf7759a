"""Finds the input lengths for which one trace is valid, and joins the traces on both sides of a LongRoPE switch."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import torch

from llmc.compiler.ir import Graph, Node
from llmc.compiler.weights import ArrayWeight, ComputedWeight, MappedWeight, Weight, concat_rows, origin
from llmc.errors import UnsupportedError

SHORTEST = 3


class Recorded(NamedTuple):
    graph: Graph
    tokens: int


Record = Callable[[int], Recorded]  # traces the model at a length


def longest_extension(record: Record, base: Recorded, wanted: int) -> Recorded | None:
    """Returns the longest trace of at most `wanted` tokens that extends `base`, or None if no longer one does."""
    best: Recorded | None = None

    def fails(tokens: int) -> bool:
        nonlocal best
        try:
            shorter = base if tokens - 1 == base.tokens else record(tokens - 1)
            if not _extends(shorter, base):
                return True
            longer = record(tokens)
        except UnsupportedError:
            return True
        if not (_extends(longer, base) and _extends(longer, shorter)):
            return True
        best = longer  # after a success, the search only tries longer lengths
        return False

    if not fails(wanted):
        return best
    # Long traces are slow and most limits are powers of two, so try those first, then one token past the best.
    powers = [2**exponent for exponent in range(wanted.bit_length()) if base.tokens < 2**exponent < wanted]
    index = bisect_left(powers, True, key=fails)
    good, bad = [base.tokens, *powers][index], [*powers, wanted][index]
    if good + 1 < bad and not fails(good + 1):
        bisect_left(range(good + 2, bad), True, key=fails)
    return best


def past_switch(record: Record, short: Recorded, wanted: int) -> Recorded | None:
    """Returns a trace of up to `wanted` tokens whose position tables switch after `short.tokens`, as LongRoPE's do.

    Returns None if anything but the tables changes there, or if they keep changing, as with dynamic NTK scaling.
    """
    switch = short.tokens
    try:
        first = record(switch + 1)
    except UnsupportedError:
        return None
    if _paired_tables(first, short) is None:
        return None
    # Two lengths past the switch are needed to see that the tables have stopped changing.
    long = longest_extension(record, first, max(wanted, switch + 2))
    if long is None or (pairs := _paired_tables(long, short)) is None:
        return None
    joined = cache(lambda before, after, flat: _joined(before, after, switch, flat))

    def with_both_tables(original: Node, node: Node) -> Node | None:
        if original not in pairs:
            return None
        table = joined(pairs[original].weight, node.weight, pairs[original].op == "constant")
        return node.with_weights(weight=table).with_attrs(switch=switch)

    return Recorded(long.graph.rebuild(with_both_tables), long.tokens)


def _joined(before: Weight, after: Weight, switch: int, flat: bool) -> Weight:
    """Returns `switch` rows of `before`, then `after`. If `flat`, `before` is a single row, which is repeated."""
    if isinstance(before, ArrayWeight) and isinstance(after, ArrayWeight):
        return ArrayWeight(torch.cat([before.values.expand(switch, *after.shape[1:]), after.values]))
    if flat:
        before = concat_rows([ComputedWeight(torch.clone, before, shape=(1, *before.shape))] * switch)
    return concat_rows([before, after])


def _extends(long: Recorded, short: Recorded) -> bool:
    """Returns whether the long trace, cut to the short one's length, is the short one."""
    pairs = _paired_tables(long, short)
    if pairs is None:
        return False
    distinct = {(early.weight, late.weight) for late, early in pairs.items()}
    return all(_same_start(first, second, short.tokens) for first, second in distinct)


def _paired_tables(long: Recorded, short: Recorded) -> dict[Node, Node] | None:
    """Maps each position table of the long trace to the short trace's. Returns None if anything else differs."""
    if len(short.graph.nodes) != len(long.graph.nodes):
        return None
    twins = dict(zip(short.graph, long.graph, strict=True))
    tables: dict[Node, Node] = {}
    for a, b in twins.items():
        if (a.shape, [twins[item] for item in a.inputs]) != (b.shape, list(b.inputs)):
            return None
        # A table whose first rows are equal looks like a constant in the short trace.
        if b.op == "position" and a.is_table:
            tables[b] = a
        elif (a.op, _attributes(a, short.tokens)) != (b.op, _attributes(b, short.tokens)) or not _same_weights(a, b):
            return None
    return tables


def _attributes(node: Node, tokens: int) -> dict[str, object]:
    return {**node.attrs, "window": min(node.attrs.get("window") or tokens, tokens)}


def _same_weights(a: Node, b: Node) -> bool:
    """Returns whether the nodes have the same weights. ALiBi slopes are estimates, so they get a tolerance."""
    return a.weights.keys() == b.weights.keys() and all(
        weight is b.weights[role]
        or (role == "slopes" and torch.allclose(weight.read(), b.weights[role].read(), rtol=1e-4, atol=1e-5))
        for role, weight in a.weights.items()
    )


def _same_start(short: Weight, long: Weight, tokens: int) -> bool:
    if isinstance(short, ArrayWeight) and isinstance(long, ArrayWeight):
        first, second = torch.broadcast_tensors(short.values, long.values[:tokens])
        return torch.equal(first, second) or torch.allclose(first, second, rtol=1e-6, atol=1e-7)
    return _first_row(short) == _first_row(long)


def _first_row(table: Weight) -> tuple[Weight, int]:
    """Returns the weight and row at which a learned table starts, which identify its values without reading them."""
    while isinstance(table, MappedWeight | ComputedWeight) and table.function is torch.clone:
        table = table.sources[0]
    return origin(table)
