"""Measures the whole model's activations on calibration data, and keeps the results in the work cache."""

from __future__ import annotations

import json
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace
from itertools import islice
from typing import Any, ClassVar

import torch
from torch import Tensor

from llmc.compiler.adapters import adapter_names, graph_with_adapter
from llmc.compiler.calibration import Calibration
from llmc.compiler.interpreter import Batch
from llmc.compiler.ir import Graph, Node
from llmc.compiler.pipeline import Context
from llmc.compiler.structure import crop_positions, position_switch
from llmc.compiler.work_cache import digest
from llmc.passes.activations.positions import LEAD, across_switch, late_sequences, switch_sides, unseen_tables

_KIND, _FILE = "activation-figures", "figures.json"
_MID_TEXT_OPENINGS, _MOST_STARTS = 32, 256
_EXTREME_TOKENS = 4


class Meter(ABC):
    title: ClassVar[str]
    needs_head: ClassVar[bool] = False
    settings: Any = None  # anything else that its figures depend on, for the work cache key

    def see(self, node: Node, value: Tensor, batch: Batch) -> None:
        """Passes a value to the meter, converting integers to floats."""
        self(node, value.float(), batch)

    @abstractmethod
    def __call__(self, node: Node, value: Tensor, batch: Batch) -> None: ...

    @abstractmethod
    def figures(self, node: Node) -> Any:
        """Returns the node's measurements, in a JSON-serializable form."""


def measure(graph: Graph, context: Context, tokens: int, meter: Meter) -> dict[Node, Any]:
    """Returns each node's figures, from about `tokens` tokens of whole sequences and from many short openings.

    If a position table has rows that those sequences do not represent, sequences at late positions are measured too.
    With LongRoPE, everything is measured on both sides of the switch.
    """
    calibration = context.calibration
    whole = calibration.limited(tokens)
    sides = switch_sides(graph)
    unseen = [unseen_tables(side, whole.window) for side in sides]
    # Larger shapes lengthen the position tables. That changes the key only if the new rows are measured.
    cropped = [side.rewrite(crop_positions(calibration.window)).key for side in sides]
    unseen_keys = [[table.key for table in tables] for tables in unseen]
    key = digest(meter.title, meter.settings, tokens, cropped, position_switch(graph), unseen_keys, calibration.key)
    if folder := context.cache.get(_KIND, key):
        figures = json.loads((folder / _FILE).read_text())
    else:
        early = [*whole.sequences, *_openings(graph, calibration)]
        late = [across_switch(early, position_switch(graph)), *(late_sequences(item, calibration) for item in unseen)]
        sequences = [*early, *(sequence for texts, _ in late for sequence in texts)]
        rows = [*(range(len(sequence)) for sequence in early), *(row for _, places in late for row in places)]
        positions = torch.tensor([position for row in rows for position in row])
        replace(calibration, sequences=sequences).observe(graph, meter.see, meter.title, meter.needs_head, positions)
        figures = [meter.figures(node) for node in graph]
        with context.cache.put(_KIND, key, meter.title) as folder:
            (folder / _FILE).write_text(json.dumps(figures))
    return dict(zip(graph, figures, strict=True))


def measure_with_adapters(
    graph: Graph, context: Context, tokens: int, meter_for: Callable[[Graph], Meter]
) -> dict[Node, list[Any]]:
    """Returns each node's figures for the base model and then with each adapter, since one graph must hold them all."""
    variants = [graph, *(graph_with_adapter(graph, name) for name in adapter_names(graph))]
    measured = [measure(variant, context, tokens, meter_for(variant)).values() for variant in variants]
    return {node: figures for node, *figures in zip(graph, *measured, strict=True)}


def _openings(graph: Graph, calibration: Calibration) -> list[list[int]]:
    """Returns short sequences with many different first tokens.

    The largest activations occur at the first token, and depend on which token it is. Calibration sequences are few and
    often start alike, so these add starts in mid-text and with the tokens that have the largest embedding values.
    """
    text = [token for sequence in calibration.sequences for token in sequence]
    size = min(2 * LEAD, calibration.window)
    pieces = [text[start : start + size] for start in range(0, len(text), -(-len(text) // _MID_TEXT_OPENINGS))]
    starts = dict.fromkeys(tuple(sequence[:LEAD]) for sequence in calibration.sequences)
    table = graph.find("embedding")[0].weight
    peaks = torch.cat([table.read_rows(start, stop).abs().amax(1) for start, stop in table.tiles()])
    extremes = peaks.argsort(descending=True, stable=True)[:_EXTREME_TOKENS].tolist()
    return [*map(list, islice(starts, _MOST_STARTS)), *pieces, *([token, *pieces[0][1:]] for token in extremes)]
