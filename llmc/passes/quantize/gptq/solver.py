"""The GPTQ solver, which rounds a matrix to minimize the error in its outputs rather than in its entries."""

from __future__ import annotations

import torch
from torch import Tensor

from llmc.compiler.linalg import matmul
from llmc.compiler.weights import Grid, QuantizedTile
from llmc.passes.quantize.gptq.hessian import Factor, blocks

FITTED_SHARE = 0.5  # of the least-squares correction: applying all of it overfits the calibration text
_FEEDBACK_BLOCK = 96
_SEARCHED_AT_ONCE = 2**17  # elements: the search makes many passes, so a tile should fit in the CPU cache


def search_scales(rows: Tensor, grid: Grid, importance: Tensor) -> Tensor:
    """Returns each group's scale with the least importance-weighted squared error. At 8 bits it is min-max."""
    if grid.bits == 8:
        return grid.stepped(grid.storable(grid.covering_scales(grid.grouped(rows))))
    weights = grid.grouped(importance[None])
    # A per-channel scale benefits from much harder clipping than a small group's scale does.
    shrinks = torch.linspace(1.04, 0.76 if grid.group_size else 0.4, 8 if grid.group_size else 17).tolist()
    step = len(rows) if rows.is_cuda else max(1, _SEARCHED_AT_ONCE // rows.shape[1])
    found = []
    for tile in rows.split(step):
        groups = grid.grouped(tile)
        covering = grid.covering_scales(groups)
        candidates = grid.storable(torch.stack([covering * shrink for shrink in shrinks]))
        errors = [
            grid.round(groups, scales).mul_(scales[..., None]).sub_(groups).square_().mul_(weights).sum(-1)
            for scales in candidates
        ]
        found.append(candidates.gather(0, torch.stack(errors).min(0, keepdim=True).indices)[0])
    return grid.stepped(torch.cat(found))


def corrected_rows(rows: Tensor, pull: Tensor, factor: Factor) -> Tensor:
    """Returns the rows after a least-squares correction, as [width, rows] with the channels in the factor's order.

    `pull` [width, rows] is the correlation of each input channel with the output error that earlier layers'
    quantization causes.
    """
    return factor.solve_(pull[factor.order]).mul_(FITTED_SHARE).add_(rows.T[factor.order])


def quantize_rows(rows: Tensor, pull: Tensor, factor: Factor, grid: Grid) -> QuantizedTile:
    """Returns the corrected rows quantized by GPTQ, with static groups and the most active channel first."""
    return round_columns_(corrected_rows(rows, pull, factor), factor, grid)


def round_columns_(ideal: Tensor, factor: Factor, grid: Grid) -> QuantizedTile:
    """Quantizes what `corrected_rows` returns, and overwrites it with the rounding errors."""
    order, inverse = factor.order, factor.order.argsort()
    scales = search_scales(ideal[inverse].T.contiguous(), grid, factor.residual_variances)
    steps = scales.T.contiguous()
    group_of = order // (grid.group_size or len(order))
    integers = torch.empty(ideal.shape, dtype=torch.int8, device=ideal.device)
    # Channels are rounded from last to first. Each row of `ideal` is overwritten with its rounding error, which the
    # channels still to be rounded compensate for.
    for part in reversed(blocks(len(ideal), _FEEDBACK_BLOCK)):
        pivots = factor.lower.diagonal()[part]
        feedback = (factor.lower[part.start :, part] / pivots).T.contiguous()
        size, errors, step = len(feedback), ideal[part], steps[group_of[part]]
        wanted = errors + matmul(feedback[:, size:], ideal[part.stop :]) if part.stop < len(ideal) else errors.clone()
        rounded = torch.empty_like(wanted)
        for index in reversed(range(size)):
            value = wanted[index].addmv_(errors[index + 1 :].T, feedback[index, index + 1 : size])
            level = torch.div(value, step[index], out=rounded[index]).round_().clamp_(grid.lowest, grid.highest)
            errors[index].addcmul_(level, step[index], value=-1)
        integers[part] = rounded
    return QuantizedTile(integers[inverse].T.contiguous().cpu(), scales.cpu())
