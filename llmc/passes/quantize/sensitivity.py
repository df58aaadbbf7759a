"""Estimates the KL divergence that quantizing each matrix would cause, with one streamed backward pass.

This is the Fisher approximation. To second order, an error in a linear's output causes a divergence of half the square
of its dot product with the gradient of the log-likelihood, for labels sampled from the model itself.
"""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import astuple
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from llmc.compiler.calibration import Calibration
from llmc.compiler.calibration.store import Store
from llmc.compiler.interpreter import Batch
from llmc.compiler.ir import Graph, Node
from llmc.compiler.structure import crop_positions
from llmc.compiler.weights import Grid, Weight
from llmc.compiler.work_cache import digest
from llmc.passes.quantize.gptq.hessian import Hessian
from llmc.passes.quantize.gptq.solver import search_scales
from llmc.passes.quantize.gradients import stream_gradients

SENSITIVITY_TOKENS = 6144
_KIND, _FILE = "sensitivity", "costs.json"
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
            costs = _Costs(choices, calibrated, calibration.device, scratch)
            stream_gradients(graph, calibration, costs, scratch, "Weighing matrices")
        with calibration.cache.put(_KIND, key, f"{len(choices)} matrices") as folder:
            (folder / _FILE).write_text(json.dumps([costs.found[node] for node in choices]))
    return dict(zip(choices, json.loads((calibration.cache.path(_KIND, key) / _FILE).read_text()), strict=True))


class _Costs:
    """Collects the inputs and output gradients of a layer's linears, and turns them into each grid's cost."""

    def __init__(self, choices: Mapping[Node, Sequence[Grid]], calibrated: bool, device: str, scratch: Path) -> None:
        self.found: dict[Node, list[float]] = {}
        self._choices, self._calibrated, self._device = choices, calibrated, device
        self._sources = {node.inputs[0] for node in choices}
        self._inputs: dict[Node, Store] = defaultdict(partial(Store, scratch))
        self._by_token: dict[Node, list[Tensor]] = defaultdict(list)  # each token's squared gradient norm
        self._by_row: dict[Node, Tensor] = {}  # squared gradients, summed over tokens

    def watch(self, batch: Batch, node: Node, value: Tensor) -> None:
        def record(gradient: Tensor) -> None:
            squares = gradient.reshape(-1, node.weight.rows).square()
            self._by_token[node].append(squares.sum(1).cpu())
            self._by_row[node] = squares.sum(0).cpu() + self._by_row.get(node, 0)

        if node in self._sources:
            self._inputs[node].append(value.reshape(-1, value.shape[-1]))
        if node in self._choices:
            value.register_hook(record)

    def finish_layer(self) -> None:
        for node, by_row in self._by_row.items():
            hessian = Hessian(node.weight.shape[1], self._device)
            for x, weight in zip(self._inputs[node.inputs[0]], self._by_token[node], strict=True):
                hessian.add((x * weight[:, None].sqrt()).T.contiguous().to(self._device))
            importance = hessian.factor().residual_variances if self._calibrated else hessian.matrix.diagonal()
            shares = by_row / by_row.sum().clamp(min=1e-30)
            errors = _rounding_errors(node.weight, self._choices[node], importance.cpu(), shares, self._calibrated)
            self.found[node] = [error / (2 * hessian.tokens) for error in errors]
        for collected in (self._inputs, self._by_token, self._by_row):
            collected.clear()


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
