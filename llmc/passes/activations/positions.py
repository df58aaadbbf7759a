"""Extends calibration to the positions that its short sequences never reach."""

from __future__ import annotations

import math
from collections import defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from itertools import cycle, islice

import torch
from torch import Tensor

from llmc.compiler.calibration import Calibration
from llmc.compiler.interpreter import Batch, evaluate
from llmc.compiler.ir import Graph, Node, nodes_needed
from llmc.compiler.structure import crop_positions, position_switch
from llmc.compiler.weights import Weight, slice_rows

LEAD = 4  # the number of leading positions at which massive activations can occur

_SHORTEST_HORIZON = 4096  # caches up to this size share one measurement
_LATE_TOKENS, _LATE_SEQUENCE = 1024, 128
_MOST_EXTREMES = 16


def horizon(positions: int) -> int:
    """Returns how many positions rotary angles are extrapolated to, for a cache of `positions`."""
    return max(_SHORTEST_HORIZON, 1 << (positions - 1).bit_length())


def switch_sides(graph: Graph) -> list[Graph]:
    """Returns the graph with its short and with its long LongRoPE tables, or only the graph if it has no switch."""
    if not (switch := position_switch(graph)):
        return [graph]
    long_rows = cache(lambda table: slice_rows(table, switch, table.rows))

    def past_switch(node: Node) -> Node | None:
        tables = {role: long_rows(node.weights[role]) for role in node.traits.position_tables}
        return node.with_attrs(switch=0).with_weights(**tables) if tables else None

    return [graph.rewrite(crop_positions(switch)), graph.rewrite(past_switch)]


def across_switch(sequences: Sequence[Sequence[int]], switch: int) -> tuple[list[list[int]], list[list[int]]]:
    """Returns each sequence as it runs on the other side of a LongRoPE switch, and a position for each token.

    A long sequence is cut at the switch. A short one has its last token moved past it, so all read the long tables.
    """
    texts = [list(sequence[:switch]) for sequence in sequences if switch]
    last = [switch if len(sequence) <= switch else switch - 1 for sequence in sequences]
    return texts, [[*range(len(text) - 1), end] for text, end in zip(texts, last, strict=False)]


def unseen_tables(graph: Graph, seen: int) -> list[Weight]:
    """Returns the position tables whose rows from `seen` on cannot be extrapolated from the earlier ones.

    Examples are learned position embeddings and an attention temperature that grows with position. Plain RoPE and a
    table that stays constant are left out.
    """
    is_plain = cache(_is_plain_rotation)
    others = (table for node in graph if node.op != "rope" for table in node.position_tables.values())
    tables = [table for table in dict.fromkeys(others) if _changes(table, seen)]
    for node in graph.find("rope"):
        cos, sin = node.weights["cos"], node.weights["sin"]
        if cos.rows > seen and not is_plain(cos, sin):
            tables += [cos, sin]
    return list(dict.fromkeys(tables))


def _changes(table: Weight, seen: int) -> bool:
    if table.rows <= seen:
        return False
    last = table.read_rows(seen - 1, seen)
    return any(
        bool((table.read_rows(max(start, seen), stop) != last).any()) for start, stop in table.tiles() if stop > seen
    )


def _is_plain_rotation(cos: Weight, sin: Weight) -> bool:
    """Returns whether this is plain RoPE: each pair keeps its norm, and rotates by a constant angle per position."""
    first, second = torch.complex(cos.read_rows(0, 2), sin.read_rows(0, 2))
    for start, stop in cos.tiles():
        turns = torch.complex(*(table.read_rows(max(start - 1, 0), stop) for table in (cos, sin))) / first
        # Large angles are imprecise in float32, so the angle gets a looser tolerance than the norm.
        if (turns.abs() - 1).abs().max() > 0.01 or ((turns[1:] - turns[:-1] * second / first).abs() > 0.25).any():
            return False
    return True


def late_sequences(tables: list[Weight], calibration: Calibration) -> tuple[list[list[int]], list[list[int]]]:
    """Returns calibration text, and a position for each token, spread over the whole of `tables`.

    Every sequence starts at position 0, as real ones do, and visits each table's extreme rows twice.
    """
    if not tables:
        return [], []
    rows = min(table.rows for table in tables)
    extremes = dict.fromkeys([rows - 1, *(row for table in tables for row in _extreme_rows(table, rows))])
    fixed = [*range(min(LEAD, rows)), *2 * list(extremes)[:_MOST_EXTREMES]]
    count = _LATE_TOKENS // _LATE_SEQUENCE
    spread = torch.linspace(0, rows - 1, count * (_LATE_SEQUENCE - len(fixed))).long().tolist()
    sources = islice(cycle(calibration.limited(count * calibration.window).sequences), count)
    sequences = [list(islice(cycle(source), _LATE_SEQUENCE)) for source in sources]
    return sequences, [sorted(fixed + spread[number::count]) for number in range(count)]


def _extreme_rows(table: Weight, rows: int) -> list[int]:
    """Returns the rows with the highest and the lowest value, and those with the largest and the smallest norm."""
    tiles = (table.read_rows(start, stop).reshape(stop - start, -1) for start, stop in table.tiles())
    figures = [torch.stack([tile.amax(1), -tile.amin(1), tile.norm(dim=1), -tile.norm(dim=1)], 1) for tile in tiles]
    return torch.cat(figures)[:rows].argmax(0).tolist()


class AttentionInputs:
    """Collects each batch's queries and keys, and computes them again at rotary angles that calibration never reaches.

    A low-frequency RoPE pair barely rotates in calibration. In a long context it changes the attention scores, and
    every value between the rotation and the attention.
    """

    def __init__(self, graph: Graph) -> None:
        switch = position_switch(graph)
        self.horizon = horizon(max((node.weights["cos"].rows - switch for node in graph.find("rope")), default=1))
        # The first row of each part of the tables, and how many positions that part serves.
        self._parts = [(0, switch), (switch, self.horizon)] if switch else [(0, self.horizon)]
        self._turning = {node: _turning_nodes(node) for node in graph.find("attention")}
        self._readers: dict[Node, list[Node]] = defaultdict(list)
        for attention, turning in self._turning.items():
            sources = {item for node in turning for item in node.inputs} - turning
            for source in sources | set(attention.inputs[:2]):
                self._readers[source].append(attention)
        # A queue, because layers that share keys read them after every batch has been through the earlier layer.
        self._waiting: dict[Node, dict[Node, deque[Tensor]]] = defaultdict(lambda: defaultdict(deque))

    def offer(self, node: Node, value: Tensor) -> None:
        for attention in self._readers.get(node, ()):
            self._waiting[attention][node].append(value)

    def take(self, attention: Node, batch: Batch, observe: Callable[[Node, Tensor], None]) -> list[list[Tensor]]:
        """Returns the batch's [query, key] at its real positions, then at positions spread up to the horizon.

        `observe` is called on the recomputed values.
        """
        values = {node: queue.popleft() for node, queue in self._waiting[attention].items()}
        operands, turning = attention.inputs[:2], self._turning[attention]
        found = [[values[node] for node in operands]]
        for first_row, positions in self._parts if turning else ():
            spread = torch.cat([torch.linspace(0, positions - 1, length) for length in batch.lengths])
            ropes = [node for node in turning if node.op == "rope"]
            tables = {
                table: rows for node in ropes for table, rows in _tables_at(node, first_row, spread, batch).items()
            }
            far = _RowPerToken(batch.lengths, tables, batch.device)
            known = {node: value for node, value in values.items() if node not in turning}
            found.append(evaluate(operands, known, far, observe))
        return found


class _RowPerToken(Batch):
    """A batch whose `held` tables have one row for each of its tokens."""

    def lookup(self, weight: Weight, rows: Tensor) -> Tensor:
        return self.held[weight]


def _turning_nodes(attention: Node) -> set[Node]:
    """Returns the rotations of the queries and keys, and the nodes between those and the attention."""
    turning: set[Node] = set()
    for node in nodes_needed(attention.inputs[:2], _Projections()):
        if node.op == "rope" or not turning.isdisjoint(node.inputs):
            turning.add(node)
    return turning


class _Projections:
    def __contains__(self, node: object) -> bool:
        return isinstance(node, Node) and bool(node.matrices or node.states)


def _tables_at(rope: Node, first_row: int, positions: Tensor, batch: Batch) -> Mapping[Weight, Tensor]:
    cos, sin = rope.weights["cos"], rope.weights["sin"]
    step = torch.complex(*(table.read_rows(first_row + 1, first_row + 2) for table in (cos, sin)))
    angles = (positions.round().double()[:, None] * step.angle()).remainder(2 * math.pi).float()
    return {cos: (step.abs() * angles.cos()).to(batch.device), sin: (step.abs() * angles.sin()).to(batch.device)}
