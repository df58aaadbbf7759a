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
from llmc.passes.quantize.gptq.hessian import Factor, Hessian, blocks
from llmc.passes.quantize.gptq.solver import quantize_rows

ROWS_AT_ONCE = 2**23  # elements


def _residual_of(node: Node, stream: Stream) -> Node | None:
    """Returns the residual that the node's output is added to, or None unless that addition is its only use."""
    users = stream.graph.users[node]
    if len(users) != 1 or users[0].op != "add" or len(node.shape) != 1:
        return None
    others = [item for item in users[0].inputs if item is not node]
    return others[0] if others and others[0] in stream.values and others[0].shape == node.shape else None


def fit_group(
    nodes: Sequence[Node], grids: Mapping[Node, Grid], files: Mapping[Node, Path], exact: Stream, rounded: Stream
) -> None:
    """Quantizes each node's weight and writes it to its file. Both streams must be at the nodes' shared input."""
    source, device = nodes[0].inputs[0], exact.device
    width = source.shape[-1]
    residual = _residual_of(nodes[0], exact) if len(nodes) == 1 else None
    hessian = Hessian(width, device)
    if residual is None:
        # Correlate the input with its own quantization error. That one matrix serves every node of the group.
        drift = torch.zeros(width, width, device=device)
        for wanted, given in zip(exact.read(source), rounded.read(source), strict=True):
            channels = given.reshape(-1, width).T.contiguous()
            hessian.add(channels)
            accumulate(drift, channels, (wanted - given).reshape(-1, width))
    else:
        # A node that writes to the residual stream can also cancel the error already in that stream.
        matrix = nodes[0].weight.read().to(device)
        drift = torch.zeros(width, len(matrix), device=device)
        rough = for_repeated_products(matrix)
        values = [stream.read(node) for node in (source, residual) for stream in (exact, rounded)]
        for wanted, given, wanted_sum, given_sum in zip(*values, strict=True):
            miss = linear(wanted - given, rough).add_(wanted_sum - given_sum)
            channels = given.T.contiguous()
            hessian.add(channels)
            accumulate(drift, channels, miss)
        del rough
    factor = checked_factor(hessian, nodes[0])

    def tiles(node: Node) -> Iterator[QuantizedTile]:
        step = max(1, ROWS_AT_ONCE // width)
        whole = matrix if residual is not None else None
        if whole is None and node.weight.tile_rows > step:
            whole = node.weight.read().to(device)
        for start, stop in node.weight.tiles(step):
            rows = node.weight.read_rows(start, stop).to(device) if whole is None else whole[start:stop]
            pull = linear(drift, rows) if residual is None else drift[:, start:stop]
            yield checked_tile(quantize_rows(rows, pull, factor, grids[node]), node)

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
