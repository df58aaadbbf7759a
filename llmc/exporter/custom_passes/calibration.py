"""The calibration objects that a user's pass gets, so that it needs no code for planning or caching."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import fields
from typing import Self

import torch
from safetensors.torch import load, save
from torch import Tensor

from llmc.compiler.calibration import Calibration, ChannelStatistics
from llmc.compiler.calibration.stream import BatchObserver
from llmc.compiler.ir import Graph, Node
from llmc.compiler.structure import crop_positions
from llmc.compiler.work_cache import digest

_KIND, _FILE = "statistics", "statistics.safetensors"


class NoText(Calibration):
    """The stand-in during planning. It runs nothing, and returns the same statistics for every channel."""

    def observe(
        self, graph: Graph, observer: BatchObserver, title: str, head: bool = True, positions: Tensor | None = None
    ) -> None:
        pass

    def statistics(self, graph: Graph, nodes: Sequence[Node]) -> dict[Node, ChannelStatistics]:
        figures = (-1.0, 1.0, 0.0, 1.0)
        return {node: ChannelStatistics(*(torch.full(node.shape, value) for value in figures)) for node in nodes}


class Remembering(Calibration):
    """A calibration that keeps its statistics in the work cache."""

    @classmethod
    def of(cls, calibration: Calibration) -> Self:
        return cls(**{field.name: getattr(calibration, field.name) for field in fields(calibration)})

    def statistics(self, graph: Graph, nodes: Sequence[Node]) -> dict[Node, ChannelStatistics]:
        wanted = set(nodes)
        if strangers := wanted - set(graph):
            raise ValueError(f"{strangers.pop()} has no statistics: it is not in the graph")
        numbered = {str(number): node for number, node in enumerate(graph) if node in wanted}
        # So that the key does not depend on the shapes, which only lengthen the position tables.
        cropped = graph.rewrite(crop_positions(self.window))
        key = digest(cropped.key, list(numbered), self.key)
        if self.cache.get(_KIND, key) is None:
            found = super().statistics(graph, list(numbered.values()))
            stacked = {name: torch.stack(list(vars(found[node]).values())) for name, node in numbered.items()}
            with self.cache.put(_KIND, key, f"{len(numbered)} values") as folder:
                (folder / _FILE).write_bytes(save(stacked))
        stored = load((self.cache.path(_KIND, key) / _FILE).read_bytes())
        return {node: ChannelStatistics(*stored[name]) for name, node in numbered.items()}
