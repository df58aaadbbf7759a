"""Measures the values of each node that could overflow, underflow or lose precision in float16."""

from __future__ import annotations

import math
from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import astuple, dataclass
from typing import Any

import torch
from torch import Tensor

from llmc.compiler.interpreter import Batch
from llmc.compiler.ir import Graph, Node
from llmc.compiler.ir.ops.attention import attention_scores, attention_weights
from llmc.passes.activations.measuring import Meter

NORMS = ("rms_norm", "layer_norm")

_EXACT_ENOUGH_SCORE = 32  # below it, float16's spacing is at most 1/64


@dataclass
class Figures:
    peak: float = 0.0
    typical: float = math.inf  # the median token's largest value
    # For a norm: the largest value that it squares, and the smallest mean square of any token.
    squared_peak: float = 0.0
    least_mean_square: float = math.inf
    # For attention: the largest score, masked ones included, and the mean fraction of the attention weight that
    # rounding to float16 moves to other keys.
    score: float = 0.0
    shift: float = 0.0


def worst_of(seen: Sequence[Figures]) -> Figures:
    """Returns the worst case of each figure."""
    return Figures(
        peak=max(item.peak for item in seen),
        typical=min(item.typical for item in seen),
        squared_peak=max(item.squared_peak for item in seen),
        least_mean_square=min(item.least_mean_square for item in seen),
        score=max(item.score for item in seen),
        shift=max(item.shift for item in seen),
    )


class HalfMeter(Meter):
    title = "Measuring ranges for float16"
    needs_head = True

    def __init__(self, graph: Graph) -> None:
        self._users = graph.users
        self._figures: dict[Node, Figures] = defaultdict(Figures)
        self._waiting: dict[tuple[Node, Node], deque[Tensor]] = defaultdict(deque)
        self._tokens: dict[Node, int] = defaultdict(int)
        self._moved: dict[Node, float] = defaultdict(float)

    def __call__(self, node: Node, value: Tensor, batch: Batch) -> None:
        seen, peaks = self._figures[node], value.flatten(1).abs().amax(1).nan_to_num(math.inf, math.inf)
        seen.peak, seen.typical = max(seen.peak, float(peaks.max())), min(seen.typical, float(peaks.median()))
        for user in self._users[node]:
            if user.op in NORMS:
                self._norm_input(user, value)
            elif user.op == "attention" and node in user.inputs[:2]:
                self._waiting[user, node].append(value)
        if node.op == "attention":
            self._attention(node, batch)

    def figures(self, node: Node) -> Any:
        return astuple(self._figures[node])

    def _norm_input(self, norm: Node, x: Tensor) -> None:
        seen, x = self._figures[norm], x - x.mean(-1, keepdim=True) if norm.op == "layer_norm" else x
        seen.squared_peak = max(seen.squared_peak, float(x.abs().max()))
        seen.least_mean_square = min(seen.least_mean_square, float(x.square().mean(-1).min()))

    def _attention(self, node: Node, batch: Batch) -> None:
        seen, uncapped = self._figures[node], node.with_attrs(softcap=0.0)
        values = {item: self._waiting[node, item].popleft() for item in set(node.inputs[:2])}
        per_head = {role: batch.read(weight) for role, weight in node.weights.items()}
        for queries, keys in zip(*(values[item].split(list(batch.lengths)) for item in node.inputs[:2]), strict=True):
            for group, (query, key) in enumerate(zip(queries.chunk(keys.shape[1], 1), keys.split(1, 1), strict=True)):
                peak = float(attention_scores(uncapped, query, key).abs().max())
                seen.score = max(seen.score, peak)
                if peak > _EXACT_ENOUGH_SCORE:
                    weights = {role: heads.chunk(keys.shape[1])[group] for role, heads in per_head.items()}
                    self._moved[node] += _moved_by_rounding(node, query, key, weights) / node.shape[0]
        self._tokens[node] += sum(batch.lengths)
        seen.shift = self._moved[node] / self._tokens[node]


def _moved_by_rounding(node: Node, query: Tensor, key: Tensor, weights: dict[str, Tensor]) -> float:
    """Returns the attention weight that float16's rounding moves, summed over tokens and heads.

    `weights` are the sinks and ALiBi slopes of these heads.
    """
    both = attention_scores(node, query, key), _rounded(attention_scores(node, _rounded(query), _rounded(key)))
    exact, rounded = (attention_weights(scores, node.attrs["window"], **weights) for scores in both)
    change = exact - rounded  # with sinks, the change in a row's sum is weight moved to the sink
    return float(change.abs().sum() + change.sum(-1).abs().sum()) / 2


def _rounded(x: Tensor) -> Tensor:
    """Returns `x` rounded to float16's 11-bit mantissa, with no limit on the exponent."""
    mantissa, exponent = torch.frexp(x)
    return torch.ldexp(mantissa.half().float(), exponent)
