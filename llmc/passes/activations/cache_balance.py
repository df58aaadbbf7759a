"""Equalizes the ranges of the key and value channels, so that one 8-bit scale suits the whole KV cache."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from llmc.compiler.interpreter import Batch
from llmc.compiler.ir import Graph, Node, Program
from llmc.compiler.ir.aliases import value_identities
from llmc.compiler.pipeline import Context, Pass
from llmc.compiler.weights import ArrayWeight
from llmc.passes.activations.measuring import Meter, measure_with_adapters
from llmc.passes.activations.positions import horizon

_ANGLES = 24
_NARROWEST = 0.5  # times the median channel's range: a channel that is small in calibration may be larger later


@dataclass(frozen=True)
class BalanceCache(Pass):
    """Centres and scales each channel of the keys and values to -1..1, and compensates around the attention.

    attention(q, k, v)  ->  attention(q * s, (k - c) / s, (v - m) / t) * t + m

    Subtracting `c` from every key shifts all of a query's scores equally, which softmax ignores. Attention weights sum
    to one, so `m` can be added back afterwards. With a soft cap the keys are not centred, and with sinks neither are
    the values. `positions` is the largest KV cache size.
    """

    positions: int
    tokens: int = 2048

    def run(self, program: Program, context: Context) -> Program:
        graph = program.graph
        # Layers that share keys and values get the same factors, so that they can still share one cache.
        identities, first_with = value_identities([graph]), dict[Hashable, Node]()
        origins = {
            item: first_with.setdefault(identities[item], item)
            for node in graph.find("attention")
            for item in node.inputs[1:]
        }

        def meter_for(variant: Graph) -> Meter:
            twins = dict(zip(graph, variant, strict=True))
            return _ChannelMeter({twins[node] for node in origins.values()}, horizon(self.positions))

        figures = {} if context.planning else measure_with_adapters(graph, context, self.tokens, meter_for)

        def extents(node: Node) -> Tensor:
            bounds = torch.stack([-torch.ones(node.shape), torch.ones(node.shape)])
            if context.planning:
                return bounds
            lows, highs = torch.tensor(figures[origins[node]]).unbind(1)
            seen = torch.stack([lows.amin(0), highs.amax(0)])
            # This RoPE was not extrapolated, so assume that either channel of a pair can reach the pair's norm.
            return bounds * math.sqrt(2) * seen.abs().max() if _turns_unseen(origins[node]) else seen

        def balance(original: Node, node: Node) -> Node | None:
            return _balanced(node, *map(extents, original.inputs[1:])) if node.op == "attention" else None

        return Program.of(graph.rebuild(balance))


def _balanced(node: Node, key_extents: Tensor, value_extents: Tensor) -> Node:
    query, key, value = node.inputs
    centres_values = "sinks" not in node.weights
    centres_keys = centres_values and not node.attrs["softcap"]
    key_centre, key_spread = _centre_and_spread(key_extents, centres_keys)
    value_centre, value_spread = _centre_and_spread(value_extents, centres_values)

    def apply(op: str, x: Node, channels: Tensor) -> Node:
        per_head = ArrayWeight(channels.repeat_interleave(x.shape[0] // len(channels), 0), "balance")
        return node.beside(op, x, node.beside("constant", weights={"weight": per_head}))

    inputs = (
        apply("mul", query, key_spread * node.attrs["scale"]),
        apply("mul", apply("sub", key, key_centre) if centres_keys else key, 1 / key_spread),
        apply("mul", apply("sub", value, value_centre) if centres_values else value, 1 / value_spread),
    )
    mixed = apply("mul", node.replace(inputs=inputs).with_attrs(scale=1.0), value_spread)
    return apply("add", mixed, value_centre) if centres_values else mixed


def _centre_and_spread(extents: Tensor, centred: bool) -> tuple[Tensor, Tensor]:
    extents = extents.nan_to_num(0, 0, 0)  # `ObserveRanges` reports NaN and infinity
    centre = extents.mean(0) * centred
    spread = (extents - centre).abs().amax(0)
    # The second lower bound keeps the factors within a ratio of 256, which 16-bit quantization represents well.
    return centre, spread.clamp(min=max(_NARROWEST * float(spread.median()), float(spread.max()) / 256) or 1.0)


def _turns_unseen(node: Node) -> bool:
    """Returns whether RoPE or a position table lies further upstream, so that later positions can widen the range."""
    pending = list(node.inputs)
    while pending:
        item = pending.pop()
        if item.op in ("rope", "position"):
            return True
        if item.op != "linear":
            pending.extend(item.inputs)
    return False


class _ChannelMeter(Meter):
    title = "Measuring keys and values"

    def __init__(self, cached: set[Node], horizon: int) -> None:
        self.settings = self._horizon = horizon
        self._watched: dict[Node, list[Node]] = {}  # the value to look at -> the keys or values that it becomes
        for node in cached:
            self._watched.setdefault(node.inputs[0] if node.op == "rope" else node, []).append(node)
        self._extents: dict[Node, Tensor] = {}

    def __call__(self, node: Node, value: Tensor, batch: Batch) -> None:
        for cached in self._watched.get(node, ()):
            for part in _turned(cached, value, self._horizon) if cached.op == "rope" else [value]:
                seen = torch.cat([part, self._extents.get(cached, part[:1])])
                self._extents[cached] = torch.stack([seen.amin(0), seen.amax(0)])

    def figures(self, node: Node) -> Any:
        return self._extents[node].tolist() if node in self._extents else None


def _turned(rope: Node, x: Tensor, horizon: int) -> Iterator[Tensor]:
    """Yields `x` rotated by a sweep of the angles that RoPE reaches within `horizon` positions.

    A low-frequency pair rotates further in a long context than in any calibration sequence.
    """
    cos, sin = (rope.weights[role].read_rows(1, 2)[0].to(x.device) for role in ("cos", "sin"))
    reach = (torch.atan2(sin, cos) * horizon).clamp(-2 * math.pi, 2 * math.pi)
    pairs = len(reach)
    first, second = slice(0, pairs), slice(pairs, 2 * pairs)
    if rope.attrs["interleaved"]:
        first, second = slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2)
    for step in range(_ANGLES + 1):
        turn = torch.polar(torch.hypot(cos, sin), reach * step / _ANGLES)
        turned = x.clone()
        turned[..., first] = x[..., first] * turn.real - x[..., second] * turn.imag
        turned[..., second] = x[..., second] * turn.real + x[..., first] * turn.imag
        yield turned
