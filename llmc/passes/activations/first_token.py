"""Keeps the huge values of a sequence's first token from setting the grid of every other token."""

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
from llmc.compiler.weights import ArrayWeight
from llmc.passes.activations.measuring import Meter, measure

_NORMS = ("rms_norm", "layer_norm")
# Dividing every input of one of these divides its result; for `mul`, dividing either input does.
_PROPORTIONAL = ("add", "sub", "mul", "neg", "linear", "reshape", "transpose", "slice", "concat")
_HARMLESS_PEAK = 128  # times a typical token's RMS: 16 bits still leave that token over 50 dB
_SMALLEST_FACTOR, _LARGEST_FACTOR = 4, 2**14
_EPSILON_SHARE = 1e-3  # of the first token's mean square, the most that a norm's epsilon may come to


@dataclass(frozen=True)
class ShrinkFirstToken(Pass):
    """Divides the residual stream by a power of two at position 0, where it is far larger than at other positions.

    h = add(h, linear(mul(a, b)))  ->  h = add(h', linear(mul(a, mul(b, position[1/c, 1, 1, ...]))))

    Only norms read the stream, and they undo any factor. That is exact but for their epsilon, so the factor is
    limited to move the first token's norm by at most 0.05%. `positions` is the largest cache.
    """

    positions: int

    def run(self, program: Program, context: Context) -> Program:
        if context.planning:
            return program
        figures = measure(program.graph, context, 0, _PeakMeter())
        peaks = {node: _Peaks(*item) for node, item in figures.items() if item}
        return Program.of(_Shrinking(program.graph, peaks, max(self.positions, context.calibration.window)).result())


class _Peaks(NamedTuple):
    first: float
    later: float
    later_rms: float
    least_first_power: float

    @property
    def factor(self) -> float:
        """No more than is needed, so that a later token which is unusually large still has room."""
        useful = self.first / max(self.later, _HARMLESS_PEAK * self.later_rms) if self.later else 1
        return min(_power_of_two_below(useful), _LARGEST_FACTOR) if useful >= _SMALLEST_FACTOR else 1


def _power_of_two_below(value: float) -> float:
    return 2 ** math.floor(math.log2(max(value, 1)))


class _PeakMeter(Meter):
    title = "Measuring first tokens"

    def __init__(self) -> None:
        self._batches: dict[Node, list[_Peaks]] = defaultdict(list)

    def __call__(self, node: Node, value: Tensor, batch: Batch) -> None:
        first = (batch.positions == 0).to(value.device)
        if node.inputs and not first.all():
            peak, power = value.flatten(1).abs().amax(1), value.square().mean(-1).reshape(len(value), -1)
            figures = peak[first].max(), peak[~first].max(), power[~first].median().sqrt(), power[first].min()
            if all(figure.isfinite() for figure in figures):
                self._batches[node].append(_Peaks(*map(float, figures)))

    def figures(self, node: Node) -> Any:
        if node not in self._batches:
            return None
        first, later, rms, power = zip(*self._batches[node], strict=True)
        return max(first), max(later), min(rms), min(power)


class _Shrinking:
    """Rebuilds each node with a factor that its value at position 0 is divided by."""

    def __init__(self, graph: Graph, peaks: dict[Node, _Peaks], positions: int) -> None:
        self._graph, self._peaks = graph, peaks
        self._built: dict[Node, Node] = {}
        self._factors: dict[Node, float] = {}
        self._converted: dict[tuple[Node, float], Node] = {}

        @cache
        def table(ratio: float, rank: int) -> Node:
            values = torch.ones(positions, *[1] * rank)
            values[0] = ratio
            return Node("position", weights={"weight": ArrayWeight(values, "first_token")})

        self._table = table
        self._wanted: dict[Node, float] = {}  # of the nodes whose factor a norm would undo on every path
        for node in reversed(graph.nodes):
            users = graph.users[node]
            if users and all(
                user.op in _NORMS or (user.op in _PROPORTIONAL and user in self._wanted) for user in users
            ):
                self._wanted[node] = peaks[node].factor if node in peaks else 1

    def result(self) -> Graph:
        for node in self._graph:
            self._built[node], self._factors[node] = self._rebuild(node)
        return Graph(self._built[self._graph.output])

    def _rebuild(self, node: Node) -> tuple[Node, float]:
        held = [self._factors[item] for item in node.inputs]
        wanted = self._wanted.get(node, 1)
        if node.op in _NORMS:
            return self._reading(node, [min(held[0], self._tolerated(node))]), 1
        if node.op not in _PROPORTIONAL:
            built = self._reading(node, held)
            # A target looks tokens up before it rounds anything, so here alone it pays to divide afterwards.
            return (self._times(built, 1 / wanted, node), wanted) if node.op == "embedding" else (built, 1)
        if node.op == "mul":
            factor = max(wanted, math.prod(held))
            held[0 if node.inputs[1].is_table else 1] *= factor / math.prod(held)
            return self._reading(node, held), factor
        # An input that was divided only to match a larger one does not pass its factor on, so factors can fall again.
        factor = max(wanted, *(held if len(held) == 1 else (self._wanted.get(item, 1) for item in node.inputs)))
        built = self._reading(node, [factor] * len(held))
        if "bias" in node.weights and factor != 1:
            bias = node.beside("constant", weights={"weight": node.weights["bias"]})
            shrunk = self._times(bias, 1 / factor, node).reshaped((*[1] * (len(node.shape) - 1), bias.size))
            return node.beside("add", built.with_weights(bias=None), shrunk), factor
        return built, factor

    def _tolerated(self, norm: Node) -> float:
        peaks, epsilon = self._peaks.get(norm.inputs[0]), norm.attrs["eps"]
        if peaks is None or not epsilon:
            return math.inf
        return _power_of_two_below(math.sqrt(_EPSILON_SHARE * peaks.least_first_power / epsilon))

    def _reading(self, node: Node, factors: list[float]) -> Node:
        """The node, on its inputs divided by `factors`."""
        for item, factor in zip(node.inputs, factors, strict=True):
            if (item, factor) not in self._converted:
                self._converted[item, factor] = self._times(self._built[item], self._factors[item] / factor, node)
        return node.replace(inputs=tuple(self._converted[pair] for pair in zip(node.inputs, factors, strict=True)))

    def _times(self, value: Node, ratio: float, place: Node) -> Node:
        return value if ratio == 1 else place.beside("mul", value, self._table(ratio, len(value.shape)))
