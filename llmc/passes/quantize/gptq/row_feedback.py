"""Feeds rounding errors back across a matrix's rows as well as its columns.

GPTQ treats all outputs alike, but attention reads a query only along the keys that occur, and a key along the queries.
The covariance of the loss's gradients at the outputs measures that, as in YAQA (Tseng, Sun and De Sa, 2025).
"""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from llmc.compiler.calibration import Calibration
from llmc.compiler.interpreter import Batch, first_tokens
from llmc.compiler.ir import Graph, Node, nodes_needed
from llmc.compiler.linalg import linear, matmul
from llmc.compiler.structure import crop_positions
from llmc.compiler.weights import Grid, QuantizedTile
from llmc.compiler.work_cache import digest
from llmc.passes.quantize.gptq.hessian import Factor, blocks
from llmc.passes.quantize.gptq.solver import round_columns_
from llmc.passes.quantize.gradients import stream_gradients

GRADIENT_TOKENS = 8192
COVARIANCE_ROWS = 512  # only blocks of this many rows are correlated, which keeps whole heads together
_KIND = "output-covariances"
_TURNS = 16
_DAMPING = 0.03


def output_covariances(graph: Graph, candidates: Sequence[Node], calibration: Calibration) -> dict[Node, Path]:
    """Returns a file for each candidate that gives attention's queries, keys or values. Other matrices gain nothing."""
    read = [x for node in graph.find("attention") for x in node.inputs]
    linears = graph.find("linear")
    direct = {x for node in nodes_needed(read, linears) for x in node.inputs} | set(read)
    nodes = [node for node in candidates if node.op == "linear" and node in direct]
    if not nodes:
        return {}
    calibration, cache = calibration.limited(GRADIENT_TOKENS), calibration.cache
    key = digest(
        graph.rewrite(crop_positions(calibration.window)).key, [node.module for node in nodes], calibration.key
    )

    def files(folder: Path) -> dict[Node, Path]:
        return {node: folder / f"{number}.bin" for number, node in enumerate(nodes)}

    if cache.get(_KIND, key) is None:
        with cache.scratch() as scratch, cache.put(_KIND, key, f"{len(nodes)} matrices") as folder:
            stream_gradients(graph, calibration, _Covariances(files(folder)), scratch, "Measuring gradients")
    return files(cache.path(_KIND, key))


class _Covariances:
    """Writes each node's diagonal blocks, one below the other, as float32 [rows, COVARIANCE_ROWS]."""

    def __init__(self, files: dict[Node, Path]) -> None:
        self._files = files
        self._sums: dict[Node, Tensor] = {}

    def watch(self, batch: Batch, node: Node, value: Tensor) -> None:
        def record(gradient: Tensor) -> None:
            # Attention sinks would outweigh all other tokens, and the Hessian already protects them.
            rows = gradient.index_fill(0, first_tokens(batch.lengths).to(gradient.device), 0).reshape(
                -1, node.shape[-1]
            )
            # Gradient norms are heavy-tailed, so they are tempered to let more tokens count.
            channels = (rows / rows.norm(dim=1, keepdim=True).clamp(min=1e-20).sqrt()).T.contiguous()
            parts = [pad(linear(x, x), (0, COVARIANCE_ROWS - len(x))) for x in channels.split(COVARIANCE_ROWS)]
            self._sums[node] = torch.cat(parts) + self._sums.get(node, 0)

        if node in self._files:
            value.register_hook(record)

    def finish_layer(self) -> None:
        for node, total in self._sums.items():
            total.cpu().numpy().tofile(self._files[node])
        self._sums.clear()


def read_covariance(file: Path, start: int, stop: int) -> Tensor:
    values = np.fromfile(file, np.float32, (stop - start) * COVARIANCE_ROWS, offset=4 * start * COVARIANCE_ROWS)
    return torch.from_numpy(values).view(-1, COVARIANCE_ROWS)[:, : stop - start]


def round_rows_in_turn(ideal: Tensor, covariance: Tensor, factor: Factor, grid: Grid) -> QuantizedTile:
    """Quantizes `ideal` [width, rows] a few rows at a time. Those still to come compensate for the errors so far."""
    # A row's rounding error grows with its size, so the covariance is taken in units of that.
    sizes = ideal.norm(dim=0).clamp(min=1e-12)
    metric = covariance.double() * sizes * sizes[:, None]
    diagonal = metric.diagonal().clone()
    metric += torch.diag(_DAMPING * (diagonal + 0.1 * diagonal.mean()) + 1e-60)
    order = diagonal.argsort(stable=True)
    lower = torch.linalg.cholesky(metric[order][:, order]) / sizes[order, None]
    ideal = ideal[:, order]
    tiles: list[QuantizedTile] = []
    for part in reversed(blocks(len(order), -(-len(order) // _TURNS))):
        feedback = torch.linalg.solve_triangular(lower[part, part], lower[part.stop :, part], upper=False, left=False)
        shift = matmul(ideal[:, part.stop :].contiguous(), feedback.float())  # those columns now hold errors
        errors = ideal[:, part] + shift
        tiles.insert(0, round_columns_(errors, factor, grid))
        ideal[:, part] = errors - shift
    return QuantizedTile(*(torch.cat(parts)[order.argsort().cpu()] for parts in zip(*tiles, strict=True)))
