"""Estimates the KL divergence that quantizing each matrix would cause, with one streamed backward pass.

This is the Fisher approximation. To second order, an error in a linear's output causes a divergence of half the square
of its dot product with the gradient of the log-likelihood, for labels sampled from the model itself.
"""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import astuple
from itertools import pairwise
from pathlib import Path

import torch
from torch import Tensor

from llmc.compiler.calibration import Calibration, linear_groups
from llmc.compiler.calibration.store import Store
from llmc.compiler.heap import release_memory
from llmc.compiler.interpreter import Batch, evaluate, run_graph
from llmc.compiler.ir import Graph, Node, nodes_needed
from llmc.compiler.linalg import for_rough_products
from llmc.compiler.structure import crop_positions, section_ends, slice_head
from llmc.compiler.weights import Grid, Weight
from llmc.compiler.work_cache import digest
from llmc.passes.quantize.gptq.hessian import Hessian
from llmc.passes.quantize.gptq.solver import search_scales

SENSITIVITY_TOKENS = 6144
_KIND, _FILE = "sensitivity", "costs.json"
_HEAD_ROWS = 2048
_SAMPLED_ROWS = 256


def rounding_costs(
    graph: Graph, choices: Mapping[Node, Sequence[Grid]], calibrated: bool, calibration: Calibration
) -> dict[Node, list[float]]:
    """Returns, for each node, the predicted KL divergence with each of its candidate grids."""
    calibration = calibration.limited(SENSITIVITY_TOKENS)
    key = digest(
        graph.rewrite(crop_positions(calibration.window)).key,
        [(node.module, [astuple(grid) for grid in grids]) for node, grids in choices.items()],
        calibrated,
        calibration.key,
    )
    if calibration.cache.get(_KIND, key) is None:
        with calibration.cache.scratch() as scratch:
            costs = _measure(graph, choices, calibrated, calibration, scratch)
        with calibration.cache.put(_KIND, key, f"{len(choices)} matrices") as folder:
            (folder / _FILE).write_text(json.dumps([costs[node] for node in choices]))
    return dict(zip(choices, json.loads((calibration.cache.path(_KIND, key) / _FILE).read_text()), strict=True))


def _measure(
    graph: Graph, choices: Mapping[Node, Sequence[Grid]], calibrated: bool, calibration: Calibration, scratch: Path
) -> dict[Node, list[float]]:
    ends, device = section_ends(graph), calibration.device
    costs: dict[Node, list[float]] = {}
    with calibration.progress.task("Weighing matrices", 5 * len(ends)) as advance:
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
            layer = _Layer(start, end, [node for node in nodes_needed([end], [start]) if node in choices], scratch)
            gradients = _stored(layer.backward(boundaries.pop(start), gradients, stream.lengths, device), scratch)
            release_memory()
            for group in linear_groups(graph):
                if nodes := [node for node in group if node in layer.by_row]:
                    costs |= layer.costs(nodes, choices, calibrated, device)
            advance(4)
    return costs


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


class _Layer:
    """Runs one layer's backward pass, and collects the inputs and output gradients of its linears."""

    def __init__(self, start: Node, end: Node, nodes: Sequence[Node], scratch: Path) -> None:
        self.start, self.end = start, end
        self.inputs = {node.inputs[0]: Store(scratch) for node in nodes}
        self.by_token: dict[Node, list[Tensor]] = {node: [] for node in nodes}  # each token's squared gradient norm
        self.by_row = {node: torch.zeros(node.weight.rows) for node in nodes}  # squared gradients, summed over tokens

    def backward(
        self, entering: Store, gradients: Store, lengths: Sequence[Sequence[int]], device: str
    ) -> Iterator[Tensor]:
        nodes = nodes_needed([self.end], [self.start])
        dense = (weight for node in nodes if not node.traits.routed for weight in node.weights.values())
        held = {weight: weight.read().to(device) for weight in dense}
        held |= {node.weight: for_rough_products(held[node.weight]) for node in self.by_row}
        for stored, gradient, sequences in zip(entering, gradients, lengths, strict=True):
            x = stored.to(device).requires_grad_()
            self._watch(self.start, x)
            (y,) = evaluate([self.end], {self.start: x}, Batch(sequences, held, device), self._watch)
            y.backward(gradient.to(device))
            assert x.grad is not None
            yield x.grad

    def _watch(self, node: Node, value: Tensor) -> None:
        def record(gradient: Tensor) -> None:
            squares = gradient.reshape(-1, node.weight.rows).square()
            self.by_token[node].append(squares.sum(1).cpu())
            self.by_row[node] += squares.sum(0).cpu()

        if node in self.inputs:
            self.inputs[node].append(value.reshape(-1, value.shape[-1]))
        if node in self.by_row:
            value.register_hook(record)

    def costs(
        self, group: Sequence[Node], choices: Mapping[Node, Sequence[Grid]], calibrated: bool, device: str
    ) -> dict[Node, list[float]]:
        inputs = self.inputs[group[0].inputs[0]]
        costs = {}
        for node in group:
            hessian = Hessian(node.weight.shape[1], device)
            for x, weight in zip(inputs, self.by_token[node], strict=True):
                hessian.add((x * weight[:, None].sqrt()).T.contiguous().to(device))
            importance = hessian.factor().residual_variances if calibrated else hessian.matrix.diagonal()
            shares = self.by_row[node] / self.by_row[node].sum().clamp(min=1e-30)
            errors = _rounding_errors(node.weight, choices[node], importance.cpu(), shares, calibrated)
            costs[node] = [error / (2 * hessian.tokens) for error in errors]
        return costs


def _rounding_errors(
    weight: Weight, grids: Sequence[Grid], importance: Tensor, shares: Tensor, calibrated: bool
) -> list[float]:
    """Returns the squared rounding error on each grid. Columns are weighted by `importance`, rows sampled by share."""
    marks = (torch.arange(_SAMPLED_ROWS) + 0.5) / _SAMPLED_ROWS
    drawn = torch.searchsorted(shares.cumsum(0), marks).clamp_(max=weight.rows - 1)
    rows = Batch([1]).lookup(weight, drawn)
    errors = []
    for grid in grids:
        groups = grid.grouped(rows)
        scales = search_scales(rows, grid, importance) if calibrated else grid.storable(grid.covering_scales(groups))
        error = grid.round(groups, scales) * scales[..., None] - groups
        errors.append(float((error.square() * grid.grouped(importance[None])).sum()) / _SAMPLED_ROWS)
    return errors
