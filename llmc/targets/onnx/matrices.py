"""Lowers the two ops that read a matrix. Quantized ones stay integers in memory."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from llmc.compiler.ir import Node
from llmc.compiler.weights import QuantizedWeight, Weight
from llmc.targets.onnx.adapters import with_updates
from llmc.targets.onnx.builder import MICROSOFT
from llmc.targets.onnx.lowering import Lowering
from llmc.targets.onnx.storage import block_count, block_size
from llmc.targets.weight_files import Region

_FLOAT_ACTIVATIONS, _INT8_ACTIVATIONS = 1, 4  # MatMulNBits' accuracy levels


def linear(lowering: Lowering, node: Node) -> str:
    x = lowering.value(node.inputs[0])
    bias = [lowering.floats(node.weights["bias"])] if "bias" in node.weights else []
    y = product(lowering, node.weight, x, bias, node.shape[:-1])
    return with_updates(lowering, node, x, y) if node.updates else y


def accuracy_level(lowering: Lowering) -> int:
    return _INT8_ACTIVATIONS if lowering.int8_activations else _FLOAT_ACTIVATIONS


def product(lowering: Lowering, weight: Weight, x: str, bias: Sequence[str] = (), outer: tuple[int, ...] = ()) -> str:
    """Multiplies `x` [batch, tokens, *outer, inputs] by the matrix."""
    builder = lowering.builder
    if not isinstance(weight, QuantizedWeight):
        y = builder.op("FusedMatMul", x, lowering.floats(weight), domain=MICROSOFT, transB=1)
        return builder.op("Add", y, *bias) if bias else y

    if lowering.in_half:  # CUDA's kernels take a bias only in recent versions
        y = _matmul(lowering, weight, x, weight.bits, [])
        return builder.op("Add", y, *bias) if bias else y
    if weight.bits == 8 and not lowering.int8_activations:
        return _bytes_as_nibbles(lowering, outer, weight, x, bias)
    return _matmul(lowering, weight, x, weight.bits, bias)


def _matmul(lowering: Lowering, weight: QuantizedWeight, x: str, bits: int, bias: Sequence[str]) -> str:
    """Reads the weight's bytes as integers of `bits`."""
    builder, stretch = lowering.builder, weight.bits // bits
    integers, stored_scales, *stored_points = lowering.files.regions(weight)
    points = builder.stored(stored_points[0]) if stored_points and bits == weight.bits else ""
    scales = builder.stored(stored_scales)
    scales = scales if lowering.in_half else builder.cast(scales, np.float32)
    if weight.grid.group_size is None:
        scales = builder.op("Expand", scales, builder.constant([1, block_count(weight)]))
    return builder.op(
        "MatMulNBits",
        x,
        builder.stored(integers),
        scales,
        *([points, "", *bias] if bias else [points] if points else []),
        domain=MICROSOFT,
        K=stretch * weight.shape[1],
        N=weight.rows,
        bits=bits,
        block_size=stretch * block_size(weight),
        accuracy_level=accuracy_level(lowering),
    )


def _bytes_as_nibbles(
    lowering: Lowering, outer: tuple[int, ...], weight: QuantizedWeight, x: str, bias: Sequence[str]
) -> str:
    """With float activations the engine has a 4-bit kernel only, and expands 8-bit weights again at every step.

    A stored byte stands for (low - 8) + 16 * (high - 8) + 136, less its zero point. So the 4-bit kernel takes the
    same bytes against x and 16 * x interleaved, and a thin product adds each group's last term.
    """
    builder, columns = lowering.builder, weight.shape[1]
    pairs = builder.op("Mul", lowering.shaped(x, (*outer, columns, 1)), builder.constant([1, 16], np.float32))
    y = _matmul(lowering, weight, lowering.shaped(pairs, (*outer, 2 * columns)), 4, bias)
    groups, size = weight.grid.groups(columns), weight.grid.group_size or columns
    if padding := groups * size - columns:
        x = builder.op("Pad", x, builder.constant([0, padding]), "", builder.constant([-1]))
    sums = builder.op("ReduceSum", lowering.shaped(x, (*outer, groups, size)), builder.constant([-1]), keepdims=0)
    scales, *points = (builder.cast(builder.stored(part), np.float32) for part in lowering.files.regions(weight)[1:])
    rest = builder.constant(136 if points else 8, np.float32)
    if points:
        rest = builder.op("Sub", rest, builder.slice(points[0], 1, 0, groups))
    return builder.op("Add", y, builder.op("MatMul", sums, builder.op("Transpose", builder.op("Mul", scales, rest))))


def embedding(lowering: Lowering, node: Node) -> str:
    rows = _float32_rows(lowering, node)
    return lowering.builder.cast(rows, np.float16) if lowering.in_half else rows


def _float32_rows(lowering: Lowering, node: Node) -> str:
    """Gathers rows of bytes and decodes only those, so the table stays a mapped file that a tied head shares."""
    builder, weight = lowering.builder, node.weight
    ids, regions = lowering.value(node.inputs[0]), lowering.files.regions(weight)
    if not isinstance(weight, QuantizedWeight):
        return builder.cast(builder.op("Gather", builder.stored(regions[0]), ids), np.float32)

    groups, padded = regions[1].shape[1], block_count(weight) * block_size(weight)
    values = lowering.shaped(_unsigned_rows(lowering, regions[0], weight, ids), (groups, padded // groups))
    if weight.grid.zero_points:
        points = lowering.shaped(_unsigned_rows(lowering, regions[2], weight, ids), (-1, 1))
        values = builder.op("Sub", values, builder.slice(points, 2, 0, groups))
    else:
        values = builder.op("Sub", values, builder.constant(2 ** (weight.bits - 1), np.float32))
    scales = builder.cast(builder.op("Gather", builder.stored(regions[1], (weight.rows, groups, 1)), ids), np.float32)
    values = lowering.shaped(builder.op("Mul", values, scales), (padded,))
    return values if padded == node.size else builder.slice(values, 2, 0, node.size)


def _unsigned_rows(lowering: Lowering, region: Region, weight: Weight, ids: str) -> str:
    """Returns these rows of a region's integers, as floats."""
    builder = lowering.builder
    # Its own shape keeps this tensor apart from the head's, which the engine repacks and frees.
    table = builder.stored(region, (weight.rows, region.nbytes // weight.rows))
    values = builder.cast(builder.op("Gather", table, ids), np.float32)
    if weight.bits == 8:
        return values
    values = builder.op("Unsqueeze", values, builder.constant([3]))
    high = builder.op("Floor", builder.op("Mul", values, builder.constant(1 / 16, np.float32)))
    low = builder.op("Sub", values, builder.op("Mul", high, builder.constant(16, np.float32)))
    return builder.op("Concat", low, high, axis=3)
