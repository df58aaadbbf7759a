"""Runs GPTQ on a stack of experts. Each is fitted to the tokens that reach it, and only a few are in memory at once."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

import torch

from llmc.compiler.calibration import Stream
from llmc.compiler.ir import Node
from llmc.compiler.ir.ops.experts import routed_rows
from llmc.compiler.linalg import linear
from llmc.compiler.weights import Grid, QuantizedTile, RoundedWeight, slice_rows
from llmc.compiler.weights.saved import SavedQuantized
from llmc.passes.quantize.gptq.fitting import accumulate, checked_factor, checked_tile
from llmc.passes.quantize.gptq.hessian import Hessian
from llmc.passes.quantize.gptq.solver import quantize_rows
from llmc.passes.quantize.gptq.token_weights import outlier_factors

_STATISTICS_AT_ONCE = 2**25  # elements. Each group of experts costs one pass over the stored activations


def experts_at_once(node: Node) -> int:
    return min(max(_STATISTICS_AT_ONCE // (2 * node.weight.shape[1] ** 2), 1), node.experts)


def fit_experts(node: Node, grid: Grid, file: Path, exact: Stream, rounded: Stream) -> None:
    """Quantizes the node's stack and writes it to the file. Both streams must have chosen the same experts.

    The Hessian's damping grows as an expert's tokens get scarce, so its result fades to round-to-nearest.
    """
    outputs, step = node.weight.rows // node.experts, experts_at_once(node)

    def tiles() -> Iterator[QuantizedTile]:
        for first in range(0, node.experts, step):
            statistics = _measure(node, range(first, min(first + step, node.experts)), exact, rounded)
            for expert in list(statistics):
                hessian, drift = statistics.pop(expert)
                matrix = slice_rows(node.weight, expert * outputs, (expert + 1) * outputs)
                if not hessian.tokens:
                    yield RoundedWeight(matrix, grid).read_quantized(0, outputs)
                    continue
                rows, factor = matrix.read().to(exact.device), checked_factor(hessian, node)
                yield checked_tile(quantize_rows(rows, linear(drift, rows), factor, grid), node)

    SavedQuantized.write(file, grid, tiles())


def _measure(node: Node, experts: range, exact: Stream, rounded: Stream) -> dict[int, tuple[Hessian, torch.Tensor]]:
    """Returns each expert's Hessian, and the correlation of its input with that input's own quantization error."""
    (source, chosen, *routing), width, device = node.inputs, node.weight.shape[1], exact.device
    found = {expert: (Hessian(width, device), torch.zeros(width, width, device=device)) for expert in experts}
    streams = [exact.read(source), *(rounded.read(item) for item in (source, chosen, *routing))]
    for wanted, given, choices, *shares in zip(*streams, strict=True):
        error = wanted - given
        if shares:  # an expert's error reaches the output scaled by its routing weight
            weights = shares[0][..., None] * outlier_factors(wanted * shares[0][..., None])
            given, error = given * weights, error * weights
        for expert, (hessian, drift) in found.items():
            rows, _ = routed_rows(given, choices, expert)
            if len(rows):
                channels = rows.T.contiguous()
                hessian.add(channels)
                accumulate(drift, channels, routed_rows(error, choices, expert)[0])
    return found
