"""A backward pass over the calibration text that holds one layer at a time.

Its loss is the negative log-likelihood of labels sampled from the model itself, so squared gradients estimate the
Fisher information: how much an error in a value raises the KL divergence.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Protocol

import torch
from torch import Tensor

from llmc.compiler.calibration import Calibration
from llmc.compiler.calibration.store import Store
from llmc.compiler.heap import release_memory
from llmc.compiler.interpreter import Batch, evaluate, run_graph
from llmc.compiler.ir import Graph, Node, nodes_needed
from llmc.compiler.linalg import for_rough_products
from llmc.compiler.structure import section_ends, slice_head

_HEAD_ROWS = 2048


class Watcher(Protocol):
    def watch(self, batch: Batch, node: Node, value: Tensor) -> None:
        """Sees each value of a layer's forward pass, and may register a hook for its gradient."""

    def finish_layer(self) -> None:
        """Called once all batches have gone back through a layer."""


def stream_gradients(graph: Graph, calibration: Calibration, watcher: Watcher, scratch: Path, title: str) -> None:
    ends, device = section_ends(graph), calibration.device
    with calibration.progress.task(title, 5 * len(ends)) as advance:
        boundaries: dict[Node, Store] = {}
        with calibration.stream(graph) as stream:
            stream.rough = True
            for end in ends:
                stream.advance(end)
                boundaries[end] = _stored(stream.read(end), scratch)
                advance(1)
        head = graph.between(ends[-1], graph.output)
        gradients = _stored(_head_gradients(head, boundaries.pop(ends[-1]), device), scratch)
        for start, end in reversed(list(pairwise(dict.fromkeys(ends)))):
            batches = zip(boundaries.pop(start), gradients, stream.lengths, strict=True)
            gradients = _stored(_through_layer(start, end, batches, watcher, device), scratch)
            release_memory()
            watcher.finish_layer()
            advance(4)


def _through_layer(
    start: Node, end: Node, batches: Iterator[tuple[Tensor, Tensor, Sequence[int]]], watcher: Watcher, device: str
) -> Iterator[Tensor]:
    dense = [node for node in nodes_needed([end], [start]) if not node.traits.routed]
    held = {weight: weight.read().to(device) for node in dense for weight in node.weights.values()}
    held |= {node.weight: for_rough_products(held[node.weight]) for node in dense if node.op == "linear"}
    for stored, gradient, lengths in batches:
        x, batch = stored.to(device).requires_grad_(), Batch(lengths, held, device)
        watcher.watch(batch, start, x)
        (y,) = evaluate([end], {start: x}, batch, partial(watcher.watch, batch))
        y.backward(gradient.to(device))
        assert x.grad is not None
        yield x.grad


def _stored(values: Iterator[Tensor], scratch: Path) -> Store:
    store = Store(scratch)
    for value in values:
        store.append(value)
    return store


def _head_gradients(head: Graph, hidden: Store, device: str) -> Iterator[Tensor]:
    """Yields the gradient of each token's negative log-likelihood at the head's input, for sampled labels.

    Logits are computed one slice of the vocabulary at a time, to bound memory.
    """
    generator = torch.Generator().manual_seed(0)
    parts = [slice_head(head, *rows) for rows in head.find("linear")[0].weight.tiles(_HEAD_ROWS)]
    for stored in hidden:
        x = stored.to(device)
        batch = Batch([len(x)], device=device)
        masses, picks = [], []
        for part in parts:
            logits = run_graph(part, x, batch)
            masses.append(logits.logsumexp(1))
            picks.append(_draw(logits, generator))
        mass = torch.stack(masses, 1)
        winner, total = _draw(mass, generator), mass.logsumexp(1, keepdim=True)
        x.requires_grad_()
        for number, (part, pick) in enumerate(zip(parts, picks, strict=True)):
            logits = run_graph(part, x, batch)
            surprise = (logits.detach() - total).exp_()
            logits.backward(surprise.scatter_add_(1, pick, -(winner == number).float()))
        assert x.grad is not None
        yield x.grad


def _draw(logits: Tensor, generator: torch.Generator) -> Tensor:
    cumulative = logits.softmax(1).cumsum(1)
    chance = torch.rand(len(logits), 1, generator=generator).to(logits.device)
    return torch.searchsorted(cumulative, chance).clamp_(max=logits.shape[1] - 1)
