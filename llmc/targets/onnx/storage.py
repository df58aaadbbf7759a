"""The byte layout that `MatMulNBits` reads: unsigned integers in blocks, around the middle or a stored zero point."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from llmc.compiler.weights import QuantizedWeight, Weight
from llmc.compiler.weights.quantized import pack_unsigned
from llmc.targets.weight_files import Encoding


def block_size(weight: QuantizedWeight) -> int:
    """The kernel has no per-channel form, so one scale a row is repeated over the largest blocks that fit."""
    columns = weight.shape[1]
    return weight.grid.group_size or next((size for size in (128, 64) if columns % size == 0), 32)


def block_count(weight: QuantizedWeight) -> int:
    return -(-weight.shape[1] // block_size(weight))


def _describe(weight: Weight) -> Sequence[tuple[tuple[int, ...], Any]]:
    if not isinstance(weight, QuantizedWeight):
        return [(weight.shape[1:], np.float16 if weight.bits == 16 else np.float32)]
    blocks = (block_count(weight), block_size(weight) * weight.bits // 8)
    zero_points = [((-(-blocks[0] * weight.bits // 8),), np.uint8)] if weight.grid.zero_points else []
    return [(blocks, np.uint8), ((weight.grid.groups(weight.shape[1]),), np.float16), *zero_points]


def _encode(weight: Weight, start: int, stop: int) -> Sequence[np.ndarray]:
    if not isinstance(weight, QuantizedWeight):
        rows = weight.read_rows(start, stop)
        return [(rows.half() if weight.bits == 16 else rows).numpy()]
    integers, scales = weight.read_quantized(start, stop)
    if padding := -weight.shape[1] % block_size(weight):
        integers = torch.nn.functional.pad(integers, (0, padding))
    arrays = [pack_unsigned(integers, weight.bits), scales.half().numpy()]
    if weight.grid.zero_points:
        points = weight.read_zero_points(start, stop).expand(-1, block_count(weight))
        arrays.append(pack_unsigned(points, weight.bits))
    return arrays


ENCODING = Encoding(_describe, _encode)
