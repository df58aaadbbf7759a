"""Tells a near-tie in a router from a wrong result.

Where a token's last chosen expert and the first one left out score almost the same, rounding decides between them, and
either is right. The check then tries the other choice in the interpreter, and holds the result to the same tolerance.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import product

import torch
from torch import Tensor

from llmc.compiler.interpreter import Observer
from llmc.compiler.ir import Graph, Node
from llmc.compiler.ir.ops.top_k import EXCLUDED

# The ranks that may trade places, counted from the first expert left out. Three experts can tie as well as two.
_SWAPS = ((-1, 0), (-2, 0), (-1, 1))
_CLEAR_GAIN = 0.9  # a wrong swap can lower an error slightly by chance, and would then hide the right one


@dataclass
class Routing:
    """The routers' choices in one run of the interpreter. Their top-k nodes are numbered in running order."""

    swaps: dict[int, Tensor] = field(default_factory=dict)  # by router: each token's index into _SWAPS, or -1
    pinned: list[Tensor] | None = None  # another run's choices, to use whatever the scores are
    pinned_tokens: Tensor | None = None  # where to use them, if not everywhere
    choices: list[Tensor] = field(default_factory=list)
    scores: list[Tensor] = field(default_factory=list)  # by router, in units of each token's spread of scores
    margins: list[Tensor] = field(default_factory=list)  # by router and swap: the gap between its two scores

    def repeated(self) -> Routing:
        """Returns a run that makes this one's choices, so that rounding in it cannot pass for a change of experts."""
        return Routing(pinned=self.choices or None)

    def with_swaps(self, router: int, swaps: Tensor) -> Routing:
        return Routing(self.swaps | {router: swaps}, self.pinned, self.pinned_tokens)

    def observer(self, graph: Graph, x: Tensor) -> Observer:
        deciding, scores = {node.inputs[0] for node in graph.find("top_k")}, {graph.input: x}

        def observe(node: Node, value: Tensor) -> Tensor | None:
            if node in deciding:
                scores[node] = value
            return self._choose(node, scores[node.inputs[0]]) if node.op == "top_k" else None

        return observe

    def _choose(self, node: Node, scores: Tensor) -> Tensor:
        k, router = node.attrs["k"], len(self.choices)
        eligible = scores.masked_fill(scores < EXCLUDED / 2, torch.nan)
        centred = eligible - eligible.nanmean(-1, keepdim=True)
        self.scores.append(centred / centred.square().nanmean(-1, keepdim=True).sqrt().clamp(min=1e-30))
        order = scores.argsort(dim=-1, descending=True, stable=True)
        ranked, chosen = self.scores[-1].gather(-1, order), order[..., :k].clone()
        margins = torch.full((len(_SWAPS), *scores.shape[:-1]), torch.inf)
        for swap, (leaving, entering) in enumerate(_SWAPS):
            if k + leaving >= 0 and k + entering < scores.shape[-1]:
                margins[swap] = (ranked[..., k + leaving] - ranked[..., k + entering]).nan_to_num(torch.inf)
                if router in self.swaps:
                    chosen[..., leaving] = order[..., k + entering].where(
                        self.swaps[router] == swap, chosen[..., leaving]
                    )
        if self.pinned is not None:
            where = torch.tensor([True]) if self.pinned_tokens is None else self.pinned_tokens
            chosen = self.pinned[router].where(where.view(-1, *[1] * (chosen.ndim - 1)), chosen)
        self.choices.append(chosen)
        self.margins.append(margins)
        return self.choices[-1]


def rounding_gaps(plain: Routing, rounded: Routing) -> list[Tensor]:
    """Returns, for each router and token, the widest gap between two scores that this rounding could close."""
    shifts = ((a - b).nan_to_num(0) for a, b in zip(plain.scores, rounded.scores, strict=True))
    return [shift.amax(-1) - shift.amin(-1) for shift in shifts]


def rounding_effects(plain: Routing, imitated: Callable[..., object]) -> tuple[list[Tensor], Routing]:
    """Returns the gaps that the engine's rounding can close, and the choices that it leads to, by imitating it."""
    imitated(routing=(pinned := plain.repeated()))
    imitated(routing=(free := Routing()))
    return rounding_gaps(plain, pinned), free


def resolve_near_ties(
    errors_with: Callable[[Routing], Tensor],
    tolerance: float,
    gaps: Sequence[Tensor] = (),
    rounded: Routing | None = None,
) -> tuple[Tensor, Routing]:
    """Returns each token's error under the resolution of near-ties that fits best, and the run that gave it.

    Each of two scores may be off by `tolerance`, so a tie is near if its margin is within twice that, plus `gaps`. Only
    tokens over the tolerance are tried, and each keeps a swap only if that lowers its own error. First they try
    the choices of `rounded`, a run that imitates the engine's rounding, and keep them if that brings them within it.
    """
    best = Routing()
    errors = errors_with(best)
    if rounded is not None:
        over = errors > tolerance
        explained = over & (errors_with(Routing(pinned=rounded.choices, pinned_tokens=over)) <= tolerance)
        errors = errors_with(best := Routing(pinned=rounded.choices, pinned_tokens=explained))
    for router, swap in product(range(len(best.choices)), range(len(_SWAPS))):
        margin = best.margins[router][swap]
        by_token, so_far = (-1, *[1] * (margin.ndim - 1)), best.swaps.get(router, torch.tensor(-1))
        near = margin <= 2 * tolerance + (gaps[router] if gaps else 0)
        tried = near & (errors > tolerance).view(by_token)
        if not tried.any():
            continue
        trial = best.with_swaps(router, torch.where(tried, swap, so_far))
        found = errors_with(trial)
        kept = tried & (found < _CLEAR_GAIN * errors).view(by_token)
        if torch.equal(kept, tried):
            best, errors = trial, found
        elif kept.any():
            best = best.with_swaps(router, torch.where(kept, swap, so_far))
            errors = errors_with(best)
    return errors, best
