"""Keeps the massive activations of a sequence's first token from widening the activation range of all tokens."""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from llmc.compiler.interpreter import Batch
from llmc.compiler.ir import Graph, Node, Program
from llmc.compiler.pipeline import Context, Pass
from llmc.compiler.structure import position_switch, table_positions
from llmc.compiler.weights import ArrayWeight
from llmc.passes.activations.measuring import Meter, measure
from llmc.passes.activations.positions import LEAD

_NORMS = ("rms_norm", "layer_norm")
_HARMLESS_PEAK = 128  # times a typical token's RMS: at 16 bits, that token's SQNR is still over 50 dB
_SMALLEST_FACTOR, _LARGEST_FACTOR = 4, 2**14
_EPSILON_SHARE = 1e-3  # a norm's epsilon is negligible below this fraction of a token's mean square


@dataclass(frozen=True)
class ShrinkFirstToken(Pass):
    """Divides the residual stream by a power of two at position 0, where it is far larger than at other positions.

    h = add(h, linear(mul(a, b)))  ->  h = add(h', linear(mul(a, mul(b, position[1/c, 1, 1, ...]))))

    Only norms read the stream, and they cancel the factor, except in their epsilon. Where that could change a result by
    0.05%, position 0 uses a second norm whose epsilon is scaled to match. If calibration finds massive activations at
    the next few positions too, as a repeated token can cause, those are also divided. `positions` is the largest KV
    cache size.
    """

    positions: int

    def run(self, program: Program, context: Context) -> Program:
        if context.planning:
            return program
        figures = measure(program.graph, context, 0, _PeakMeter())
        peaks = {node: _Peaks(*item) for node, item in figures.items() if item}
        gains = [sum(math.log2(item.factor(lead)) for item in peaks.values()) for lead in range(1, LEAD + 1)]
        lead = next(lead for lead, gain in enumerate(gains, 1) if gain >= 0.75 * max(gains))
        positions = max(self.positions, context.calibration.window, table_positions(program.graph))
        return Program.of(_Shrinking(program.graph, peaks, lead, positions).result())


def _passes_factor(node: Node) -> bool:
    """Returns whether dividing every input at some positions divides the result there. `mul` needs only one."""
    return node.op == "mul" or (node.traits.proportional and not node.states and node.dtype == "float")


class _Peaks(NamedTuple):
    """A node's statistics. The lists have an item for each leading position, and a last one for all later ones."""

    largest: list[float]
    least_power: list[float]
    later_rms: float

    def factor(self, lead: int) -> float:
        """Returns the power of two to divide the first `lead` positions by.

        It is no larger than needed, so that the range keeps headroom for an unusually large later token.
        """
        room = max(*self.largest[lead:], _HARMLESS_PEAK * self.later_rms)
        useful = min(max(self.largest[:lead]) / room, _LARGEST_FACTOR) if room else 1
        return 2 ** math.floor(math.log2(useful)) if useful >= _SMALLEST_FACTOR else 1


class _PeakMeter(Meter):
    title = "Measuring first tokens"

    def __init__(self) -> None:
        self._batches: dict[Node, list[Tensor]] = defaultdict(list)

    def __call__(self, node: Node, value: Tensor, batch: Batch) -> None:
        if node.inputs:
            rows = value.reshape(len(value), -1, value.shape[-1])
            peak, power = rows.abs().amax((1, 2)).cpu(), rows.square().mean(2).amin(1).cpu()
            self._batches[node].append(torch.stack([batch.positions.clamp(max=LEAD), peak, power]))

    def figures(self, node: Node) -> Any:
        if node not in self._batches:
            return None
        place, peak, power = torch.cat(self._batches[node], 1)
        if place.max() < LEAD or not power.isfinite().all():
            return None
        groups = [place == index for index in range(LEAD + 1)]
        typical = float(power[groups[-1]].median().sqrt())
        return [float(peak[at].max()) for at in groups], [float(power[at].min()) for at in groups], typical


class _Shrinking:
    """Rebuilds the graph with each node's values at the first `lead` positions divided by that node's factor."""

    def __init__(self, graph: Graph, peaks: dict[Node, _Peaks], lead: int, positions: int) -> None:
        self._graph, self._peaks, self._lead = graph, peaks, lead
        self._built: dict[Node, Node] = {}
        self._factors: dict[Node, float] = {}
        self._converted: dict[tuple[Node, float], Node] = {}
        switch = position_switch(graph)

        @cache
        def table(first: float, later: float, rank: int) -> Node:
            values = torch.full((positions, *[1] * rank), float(later))
            values[:lead] = first
            both_sides = ArrayWeight(torch.cat([values[:switch], values]), "first_token")
            return Node("position", attrs={"switch": switch}, weights={"weight": both_sides})

        self._table = table
        self._wanted: dict[Node, float] = {}  # only nodes whose factor a norm cancels on every path
        for node in reversed(graph.nodes):
            users = [] if node in graph.outputs.values() else graph.users[node]
            if users and all(user.op in _NORMS or (_passes_factor(user) and user in self._wanted) for user in users):
                self._wanted[node] = peaks[node].factor(lead) if node in peaks else 1

    def result(self) -> Graph:
        for node in self._graph:
            self._built[node], self._factors[node] = self._rebuild(node)
        return self._graph.with_outputs(self._built.__getitem__)

    def _rebuild(self, node: Node) -> tuple[Node, float]:
        held = [self._factors[item] for item in node.inputs]
        wanted = self._wanted.get(node, 1)
        if node.op in _NORMS:
            return self._norm(node, held[0]), 1
        if not _passes_factor(node):
            built = self._reading(node, held)
            # Targets run the embedding lookup in float, so only here does dividing the result afterwards help.
            return (self._times(built, 1 / wanted, node), wanted) if node.op == "embedding" else (built, 1)
        if node.op == "mul":
            factor = max(wanted, math.prod(held))
            held[0 if node.inputs[1].is_table else 1] *= factor / math.prod(held)
            return self._reading(node, held), factor
        # An input that was divided only to match another does not pass its factor on, so later factors can be smaller.
        factor = max(wanted, *(held if len(held) == 1 else (self._wanted.get(item, 1) for item in node.inputs)))
        built = self._reading(node, [factor] * len(held))
        if "bias" in node.weights and factor != 1:
            bias = node.beside("constant", weights={"weight": node.weights["bias"]})
            shrunk = self._times(bias, 1 / factor, node).reshaped((*[1] * (len(node.shape) - 1), bias.size))
            return node.beside("add", built.with_weights(bias=None), shrunk), factor
        return built, factor

    def _norm(self, node: Node, factor: float) -> Node:
        later, peaks = self._reading(node, [factor]), self._peaks.get(node.inputs[0])
        power = min(peaks.least_power[: self._lead]) if peaks else 0
        if factor == 1 or node.attrs["eps"] * factor**2 <= _EPSILON_SHARE * power:
            return later
        first, rank = later.with_attrs(eps=node.attrs["eps"] / factor**2), len(node.shape)
        parts = node.beside("mul", first, self._table(1, 0, rank)), node.beside("mul", later, self._table(0, 1, rank))
        return node.beside("add", *parts)

    def _reading(self, node: Node, factors: list[float]) -> Node:
        """Returns a copy of the node that reads its inputs divided by `factors`."""
        for item, factor in zip(node.inputs, factors, strict=True):
            if (item, factor) not in self._converted:
                self._converted[item, factor] = self._times(self._built[item], self._factors[item] / factor, node)
        return node.replace(inputs=tuple(self._converted[pair] for pair in zip(node.inputs, factors, strict=True)))

    def _times(self, value: Node, ratio: float, place: Node) -> Node:
        return value if ratio == 1 else place.beside("mul", value, self._table(ratio, 1, len(value.shape)))
