"""Extends the closing check to the end of the position tables, without running the tokens in between.

The probe's last few tokens skip ahead to the last positions. They still attend to the tokens before the skip, so RoPE
is checked at its largest distances too.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from llmc.bundle.manifest import GraphFile
from llmc.compiler.interpreter import Batch, Observer, run_graph
from llmc.compiler.ir import Graph, Node
from llmc.compiler.ir.ops.attention import attention_scores
from llmc.runtime.engines.base import Engine, LoadedGraph
from llmc.runtime.windows import Window


@dataclass(frozen=True)
class Skip:
    """Tokens from index `at` on are `by` positions later than their index says."""

    at: int
    by: int
    # An engine that writes its own KV cache takes the slot from the position, so it attends to the skipped slots, which
    # hold zeros. Elsewhere the tokens stay in consecutive slots, and only their positions move.
    leaves_gap: bool

    def positions(self, tokens: int) -> Tensor:
        index = torch.arange(tokens)
        return index + self.by * (index >= self.at)


class SkippingEngine(Engine):
    """Wraps an engine, and adds a skip to the positions that its graphs are fed."""

    def __init__(self, engine: Engine, skip: Skip) -> None:
        super().__init__(engine.folder, engine.manifest, engine.target, engine.threads)
        self._engine, self._skip = engine, skip
        self.adapter_name, self.adapter = engine.adapter_name, engine.adapter
        self.shift = 0

    def devices(self) -> dict[str, str]:
        return self._engine.devices()

    def load(self, graph: GraphFile, device: str) -> LoadedGraph:
        return _ShiftedGraph(self._engine.load(graph, device), self)

    def place(self, window: Window) -> Window:
        """Prepares for a step, and returns the window to run it with."""
        by = self._skip.by if window.start >= self._skip.at else 0
        self.shift = 0 if self._skip.leaves_gap else by
        return replace(window, start=window.start + by) if self._skip.leaves_gap else window


class _ShiftedGraph:
    def __init__(self, graph: LoadedGraph, engine: SkippingEngine) -> None:
        self.inputs, self._graph, self._engine = graph.inputs, graph, engine

    def run(self, feed: Mapping[str, np.ndarray]) -> Mapping[str, np.ndarray]:
        if self._engine.shift and "positions" in feed:
            feed = {**feed, "positions": feed["positions"] + self._engine.shift}
        return self._graph.run(feed)


def run_with_skip(graph: Graph, x: Tensor, batch: Batch, skip: Skip, observe: Observer | None = None) -> Tensor:
    """Returns the interpreter's output with the same skip in positions as the engine gets."""
    batch.positions = skip.positions(len(x))
    if not (skip.leaves_gap and skip.by):
        return run_graph(graph, x, batch, observe)
    operands: dict[Node, Tensor] = {}
    last_reader = {item: node for node in graph.find("attention") for item in node.inputs}

    def across_the_gap(node: Node, value: Tensor) -> Tensor | None:
        if node.op == "attention":
            query, key, values = (operands[item] for item in node.inputs)
            value = torch.cat([value[: skip.at], _attend_late(node, query[skip.at :], key, values, skip)])
            for item in {item for item in node.inputs if last_reader[item] is node}:
                del operands[item]
        if observe and (replacement := observe(node, value)) is not None:
            value = replacement
        if node in last_reader:
            operands[node] = value
        return value

    return run_graph(graph, x, batch, across_the_gap)


def _attend_late(node: Node, query: Tensor, key: Tensor, value: Tensor, skip: Skip) -> Tensor:
    """Returns attention for the late tokens. Empty slots have zero keys and values, so they are one softmax term."""
    positions, reach = skip.positions(len(key)), node.attrs["window"] or math.inf
    distance = positions[skip.at :, None] - positions
    scores = attention_scores(node, query, key).masked_fill((distance < 0) | (distance >= reach), -math.inf)
    nearest = torch.arange(1.0, len(query) + 1)[None, :, None]  # each token's distance to the last empty slot
    empty = (reach - nearest).clamp(0, skip.by)
    others = empty.log().expand(len(scores), -1, -1)
    if "slopes" in node.weights:  # with ALiBi the empty slots' weights are a geometric series
        slopes = node.weights["slopes"].read()[:, None, None].clamp(min=1e-20)
        scores = scores - slopes * distance
        others = ((-slopes * empty).expm1() / (-slopes).expm1()).log() - slopes * nearest
    if "sinks" in node.weights:
        others = others.logaddexp(node.weights["sinks"].read()[:, None, None])
    weights = torch.cat([scores, others], -1).softmax(-1)[..., :-1]
    return torch.einsum("hqk,khd->qhd", weights, value.repeat_interleave(query.shape[1] // value.shape[1], 1))
