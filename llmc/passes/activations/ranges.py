"""Measures static activation ranges, and the SQNR of quantizing to them."""

from __future__ import annotations

import math
from array import array
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import median
from typing import Any

import torch
from torch import Tensor

from llmc.compiler.interpreter import Batch
from llmc.compiler.ir import ActivationRange, Graph, Node, Program
from llmc.compiler.ir.ops.attention import attention_scores, visible
from llmc.compiler.pipeline import Context, Pass
from llmc.errors import UnsupportedError
from llmc.passes.activations.measuring import Meter, measure
from llmc.passes.activations.positions import AttentionInputs

_WIDTHS = (8, 16)
_LISTED = 20
_EXACT_DB = 200.0  # stands in for an infinite SQNR, which JSON cannot hold


@dataclass(frozen=True)
class ObserveRanges(Pass):
    """Sets `Node.range` on every node of the whole model, from `tokens` calibration tokens.

    The ranges cover every position in the model's tables, and a target adds its own headroom. `rms` and `sqnr_db` are
    those of the median token, so that one outlier token cannot hide the precision that all the others lose.
    """

    tokens: int = 3072

    def run(self, program: Program, context: Context) -> Program:
        graph = program.graph
        if context.planning:
            ranges = {node: _range(node, -1.0, 1.0, 0.25, [-1.0, 1.0]) for node in graph}
        else:
            figures = measure(graph, context, self.tokens, _RangeMeter(graph))
            ranges = {node: _range(node, *figures[node]) for node in graph}
            context.findings["activations"] = _worst(ranges)
        return Program.of(graph.rebuild(lambda original, node: node.replace(range=ranges[original])))


def _range(node: Node, low: float, high: float, rms: float, scores: list[float]) -> ActivationRange:
    def sqnr_db(bits: int) -> float:
        noise = (max(high, 0) - min(low, 0)) / (2**bits - 1) / math.sqrt(12)
        # Values far below one step round to zero, so the noise never exceeds the signal.
        return round(max(0.0, 20 * math.log10(rms / noise)), 1) if rms and noise else _EXACT_DB

    extremes = (scores[0], scores[1]) if node.op == "attention" else None
    return ActivationRange(low, high, rms, {bits: sqnr_db(bits) for bits in _WIDTHS}, extremes)


def _worst(ranges: dict[Node, ActivationRange]) -> list[dict[str, Any]]:
    computed = [(node, seen) for node, seen in ranges.items() if node.inputs and node.op != "reshape"]
    return [
        {
            "module": node.where,
            "op": node.op,
            "low": seen.low,
            "high": seen.high,
            "sqnr_db": {str(bits): value for bits, value in seen.sqnr_db.items()},
        }
        for node, seen in sorted(computed, key=lambda item: item[1].sqnr_db[16])[:_LISTED]
    ]


@dataclass
class _Extent:
    low: float = math.inf
    high: float = -math.inf
    token_rms: array[float] = field(default_factory=lambda: array("f"))

    def widen(self, values: Tensor, node: Node) -> None:
        low, high = map(float, torch.aminmax(values))
        if not math.isfinite(high - low):
            raise UnsupportedError(
                f"{node.op} at {node.where} gives NaN or infinity on the calibration data, so it has no integer range. "
                "Check the model in float32, or choose a target with float activations."
            )
        self.low, self.high = min(self.low, low), max(self.high, high)


class _RangeMeter(Meter):
    title = "Measuring activation ranges"
    needs_head = True

    def __init__(self, graph: Graph) -> None:
        self._values: dict[Node, _Extent] = defaultdict(_Extent)
        self._scores: dict[Node, _Extent] = defaultdict(_Extent)
        self._attention_inputs = AttentionInputs(graph)
        self.settings = self._attention_inputs.horizon
        self._unread_tables = set(graph.find("position"))

    def __call__(self, node: Node, value: Tensor, batch: Batch) -> None:
        if not node.shape:
            return
        self._widen(node, value)
        if node in self._unread_tables:
            self._unread_tables.remove(node)
            self._widen(node, batch.read(node.weight))
        self._values[node].token_rms.extend((value.flatten(1).norm(dim=1) / math.sqrt(value[0].numel())).tolist())
        self._attention_inputs.offer(node, value)
        if node.op == "attention":
            for queries, keys in self._attention_inputs.take(node, batch, self._widen):
                self._score(node, queries.split(list(batch.lengths)), keys.split(list(batch.lengths)))

    def _widen(self, node: Node, value: Tensor) -> None:
        self._values[node].widen(_at_any_angle(node, value) if node.op == "rope" else value, node)

    def _score(self, node: Node, queries: Sequence[Tensor], keys: Sequence[Tensor]) -> None:
        uncapped = node.with_attrs(softcap=0.0)
        for query, key in zip(queries, keys, strict=True):
            # Masked scores are replaced by the first token's score for itself, which is never masked.
            hidden = ~visible(len(query), node.attrs["window"], query.device)
            for heads, head in zip(query.chunk(key.shape[1], 1), key.split(1, 1), strict=True):
                scores = attention_scores(uncapped, heads, head)
                self._scores[node].widen(scores.masked_fill_(hidden, float(scores[0, 0, 0])), node)

    def figures(self, node: Node) -> Any:
        if node not in self._values:
            return 0.0, 0.0, 0.0, []
        extent, scores = self._values[node], self._scores.get(node)
        return extent.low, extent.high, median(extent.token_rms), [scores.low, scores.high] if scores else []


def _at_any_angle(node: Node, value: Tensor) -> Tensor:
    """Returns the extremes that a RoPE output can reach at any angle, and so at any position."""
    pairs = node.weights["cos"].shape[1]
    turned = value[..., : 2 * pairs]
    a, b = (turned[..., 0::2], turned[..., 1::2]) if node.attrs["interleaved"] else turned.chunk(2, -1)
    reach = torch.hypot(a, b).max()
    return torch.stack([-reach, reach, value.min(), value.max()])
