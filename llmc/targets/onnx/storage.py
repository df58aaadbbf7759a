"""The byte layout that `MatMulNBits` reads: unsigned integers in blocks, around an implicit zero point."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from llmc.compiler.weights import QuantizedWeight, Weight, pack_nibbles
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
    return [(blocks, np.uint8), ((weight.grid.groups(weight.shape[1]),), np.float16)]


def _encode(weight: Weight, start: int, stop: int) -> Sequence[np.ndarray]:
    if not isinstance(weight, QuantizedWeight):
        rows = weight.read_rows(start, stop)
        return [(rows.half() if weight.bits == 16 else rows).numpy()]
    integers, scales = weight.read_quantized(start, stop)
    if padding := -weight.shape[1] % block_size(weight):
        integers = torch.nn.functional.pad(integers, (0, padding))
    unsigned = pack_nibbles(integers, 8) if weight.bits == 4 else (integers.view(torch.uint8) ^ 0x80).numpy()
    return [unsigned, scales.half().numpy()]


ENCODING = Encoding(_describe, _encode)
