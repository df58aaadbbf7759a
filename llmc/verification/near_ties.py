"""Tells a near-tie in a router from a wrong result.

Where a token's last chosen expert and the first one left out score almost the same, rounding decides between them, and
either is right. The check then tries the other choice in the interpreter, and holds the result to the same tolerance.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from llmc.compiler.interpreter import Observer
from llmc.compiler.ir import Graph, Node
from llmc.compiler.ir.ops.top_k import EXCLUDED


@dataclass
class Routing:
    """The routers' choices in one run of the interpreter. Their top-k nodes are numbered in running order."""

    swaps: dict[int, Tensor] = field(default_factory=dict)  # by router: where to take the runner-up instead
    pinned: list[Tensor] | None = None  # another run's choices, to use whatever the scores are
    choices: list[Tensor] = field(default_factory=list)
    # For each router, the gap between the last chosen score and the runner-up's, over the spread of the scores.
    margins: list[Tensor] = field(default_factory=list)

    def repeated(self) -> Routing:
        """Returns a run that makes this one's choices, so that rounding in it cannot pass for a change of experts."""
        return Routing(pinned=self.choices or None)

    def observer(self, graph: Graph, x: Tensor) -> Observer:
        deciding, scores = {node.inputs[0] for node in graph.find("top_k")}, {graph.input: x}

        def observe(node: Node, value: Tensor) -> Tensor | None:
            if node in deciding:
                scores[node] = value
            return self._choose(node, scores[node.inputs[0]]) if node.op == "top_k" else None

        return observe

    def _choose(self, node: Node, scores: Tensor) -> Tensor:
        k, router = node.attrs["k"], len(self.choices)
        ranked, order = scores.sort(dim=-1, descending=True, stable=True)
        chosen, margin = order[..., :k].clone(), torch.full(scores.shape[:-1], torch.inf)
        if k < scores.shape[-1]:
            eligible = ranked.masked_fill(ranked < EXCLUDED / 2, torch.nan)
            spread = (eligible - eligible.nanmean(-1, keepdim=True)).square().nanmean(-1).sqrt()
            margin = ((eligible[..., k - 1] - eligible[..., k]) / spread.clamp(min=1e-30)).nan_to_num(torch.inf)
            if router in self.swaps:
                chosen[..., -1] = torch.where(self.swaps[router], order[..., k], chosen[..., -1])
        self.choices.append(chosen if self.pinned is None else self.pinned[router])
        self.margins.append(margin)
        return self.choices[-1]


def resolve_near_ties(errors_with: Callable[[Routing], Tensor], tolerance: float) -> tuple[Tensor, Routing]:
    """Returns each token's error under the resolution of near-ties that fits best, and the run that gave it.

    A tie is near if its margin is within `tolerance`, the error that is allowed in any value. Only tokens over the
    tolerance are tried, and each keeps a swap only if that lowers its own error.
    """
    best = Routing()
    errors = errors_with(best)
    for router in range(len(best.choices)):
        margin = best.margins[router]
        by_token = (-1, *[1] * (margin.ndim - 1))
        tried = (margin <= tolerance) & (errors > tolerance).view(by_token)
        if not tried.any():
            continue
        trial = Routing(best.swaps | {router: tried})
        found = errors_with(trial)
        kept = tried & (found < errors).view(by_token)
        if torch.equal(kept, tried):
            best, errors = trial, found
        elif kept.any():
            best = Routing(best.swaps | {router: kept})
            errors = errors_with(best)
    return errors, best
