"""Runs GPTQ on the linears that share one input, fitting the quantized model's outputs to the float model's."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor

from llmc.compiler.calibration import Stream
from llmc.compiler.ir import Node
from llmc.compiler.linalg import for_repeated_products, for_rough_products, linear
from llmc.compiler.weights import Grid, QuantizedTile
from llmc.compiler.weights.saved import SavedQuantized
from llmc.errors import UnsupportedError
from llmc.passes.fuse.norms import scalar
from llmc.passes.quantize.gptq.hessian import Factor, Hessian, blocks
from llmc.passes.quantize.gptq.row_feedback import COVARIANCE_ROWS, read_covariance, round_rows_in_turn
from llmc.passes.quantize.gptq.solver import corrected_rows, quantize_rows
from llmc.passes.quantize.gptq.token_weights import has_sinks, outlier_factors, with_sinks_weighted

ROWS_AT_ONCE = 2**23  # elements


def _residual_of(node: Node, stream: Stream) -> tuple[Node, float] | None:
    """Returns the residual that the node's output is added to, and the constant that it is first multiplied by.

    Returns None unless that addition is the output's only use.
    """
    users, factor = stream.graph.users[node], 1.0
    if len(users) == 1 and users[0].op == "mul" and (constants := [x for x in map(scalar, users[0].inputs) if x]):
        node, factor = users[0], constants[0]
        users = stream.graph.users[node]
    if len(users) != 1 or users[0].op != "add" or len(node.shape) != 1:
        return None
    others = [item for item in users[0].inputs if item is not node]
    return (others[0], factor) if others and others[0] in stream.values and others[0].shape == node.shape else None


def fit_group(
    nodes: Sequence[Node],
    grids: Mapping[Node, Grid],
    files: Mapping[Node, Path],
    exact: Stream,
    rounded: Stream,
    covariances: Mapping[Node, Path],
) -> None:
    """Quantizes each node's weight and writes it to its file. Both streams must be at the nodes' shared input.

    A node with an entry in `covariances` also has its errors fed back across rows.
    """
    source, device = nodes[0].inputs[0], exact.device
    width = source.shape[-1]
    residual = _residual_of(nodes[0], exact) if len(nodes) == 1 else None
    hessian = Hessian(width, device)
    if residual is None:
        # Correlate the input with its own quantization error. That one matrix serves every node of the group.
        drift = torch.zeros(width, width, device=device)
        sinks = has_sinks(nodes, exact)
        for wanted, given, lengths in zip(exact.read(source), rounded.read(source), exact.lengths, strict=True):
            x, error = with_sinks_weighted(given, wanted - given, lengths) if sinks else (given, wanted - given)
            channels = x.reshape(-1, width).T.contiguous()
            hessian.add(channels)
            accumulate(drift, channels, error.reshape(-1, width))
    else:
        # A node that writes to the residual stream can also cancel the error already in that stream.
        matrix = nodes[0].weight.read().to(device)
        drift = torch.zeros(width, len(matrix), device=device)
        rough = for_repeated_products(matrix)
        values = [stream.read(node) for node in (source, residual[0]) for stream in (exact, rounded)]
        for wanted, given, wanted_sum, given_sum in zip(*values, strict=True):
            earlier = (wanted_sum - given_sum).mul_(outlier_factors(wanted_sum) / residual[1])
            miss = linear(wanted - given, rough).add_(earlier).mul_(shrink := outlier_factors(wanted))
            channels = (given * shrink).T.contiguous()
            hessian.add(channels)
            accumulate(drift, channels, miss)
        del rough
    factor = checked_factor(hessian, nodes[0])

    def tiles(node: Node) -> Iterator[QuantizedTile]:
        step = COVARIANCE_ROWS if node in covariances else max(1, ROWS_AT_ONCE // width)
        whole = matrix if residual is not None else None
        if whole is None and node.weight.tile_rows > step:
            whole = node.weight.read().to(device)
        for start, stop in node.weight.tiles(step):
            rows = node.weight.read_rows(start, stop).to(device) if whole is None else whole[start:stop]
            pull = linear(drift, rows) if residual is None else drift[:, start:stop]
            if node in covariances:
                covariance = read_covariance(covariances[node], start, stop).to(device)
                tile = round_rows_in_turn(corrected_rows(rows, pull, factor), covariance, factor, grids[node])
            else:
                tile = quantize_rows(rows, pull, factor, grids[node])
            yield checked_tile(tile, node)

    for node in nodes:
        SavedQuantized.write(files[node], grids[node], tiles(node))


def checked_factor(hessian: Hessian, node: Node) -> Factor:
    if not hessian.matrix.diagonal().isfinite().all():
        raise UnsupportedError(
            f"The input of {node.where} overflows in calibration. Check the checkpoint, or use --method rtn."
        )
    return hessian.factor()


def checked_tile(tile: QuantizedTile, node: Node) -> QuantizedTile:
    if not tile.scales.isfinite().all():
        raise UnsupportedError(f"{node.where} holds values too large for 16-bit scales. Export with -p FP32.")
    return tile


def accumulate(total: Tensor, channels: Tensor, errors: Tensor) -> None:
    errors = for_rough_products(errors).T
    for rows in blocks(len(channels), 2048):
        total[rows] += linear(channels[rows], errors)
