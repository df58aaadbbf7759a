"""A second decoder of quantized checkpoints, for the reference model. It shares no arithmetic with the export's.

It is plain and slow: NumPy indexes every element, takes fields by shifting, and builds small floats from their bits.
"""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from llmc.compiler.checkpoint import StoredTensor
from llmc.compiler.checkpoint.quantized import IntegerTensor, PackedTensor
from llmc.compiler.checkpoint.quantized.bitsandbytes import Int8RowsTensor, TableTensor
from llmc.compiler.checkpoint.quantized.gptq import AwqTensor, GptqTensor
from llmc.compiler.checkpoint.quantized.small_floats import SmallFloatTensor

_AWQ_ROWS = [0, 2, 4, 6, 1, 3, 5, 7]  # the row that each field of a word holds


def plain_values(tensor: PackedTensor, start: int, stop: int) -> Tensor:
    rows = np.arange(start, stop)
    match tensor:
        case IntegerTensor():
            values = _of_integers(tensor, rows)
        case SmallFloatTensor():
            values = _of_small_floats(tensor, rows)
        case TableTensor():
            values = _of_table(tensor, rows)
        case Int8RowsTensor():
            values = _at(tensor.parts["codes"], rows) * (_at(tensor.parts["scales"], rows)[:, None] / 127)
    return torch.from_numpy(values.astype(np.float32, copy=False))


def _at(part: StoredTensor, indices: np.ndarray | None = None) -> np.ndarray:
    """Returns the entries at ascending indices of axis 0, or all. An 8-bit float comes as its bits."""
    block = part.read() if indices is None else part.read(int(indices.flat[0]), int(indices.flat[-1]) + 1)
    if block.is_floating_point():
        block = block.view(torch.uint8) if block.element_size() == 1 else block.float()
    return block.numpy() if indices is None else block.numpy()[indices - indices.flat[0]]


def _of_integers(tensor: IntegerTensor, rows: np.ndarray) -> np.ndarray:
    parts, bits, columns = tensor.parts, tensor.bits, np.arange(tensor.shape[1], dtype=np.int32)
    per_word, mask, middle = 32 // bits, 2**bits - 1, 2 ** (bits - 1)
    places = np.argsort(_AWQ_ROWS) if isinstance(tensor, AwqTensor) else np.arange(per_word)

    def packed_down_rows(part: StoredTensor, plus: int = 0) -> np.ndarray:
        words = _at(part, rows // per_word) + np.int32(plus * ((2**32 - 1) // mask))
        return words >> (bits * places[rows % per_word, None]).astype(np.int32) & mask

    if parts["codes"].dtype == torch.int8:
        codes = _at(parts["codes"], rows).astype(np.int32) + middle
    elif isinstance(tensor, AwqTensor):
        codes = packed_down_rows(parts["codes"])
    else:
        codes = _at(parts["codes"], rows)[:, columns // per_word] >> bits * (columns % per_word) & mask
    scales = _at(parts["scales"], rows)
    zeros = np.full(scales.shape, middle, np.int32)
    if (stored := parts.get("zero_points")) is not None:
        plus = tensor.zero_offset if isinstance(tensor, GptqTensor) else 0
        is_packed = stored.dtype == torch.int32
        zeros = packed_down_rows(stored, plus) if is_packed else zeros + _at(stored, rows).astype(np.int32)
    groups = _at(parts["groups"]) if "groups" in parts else columns // (tensor.group_size or len(columns))
    return (codes - zeros[:, groups]).astype(np.float32) * scales[:, groups]


def _float_table(exponent_bits: int, mantissa_bits: int) -> np.ndarray:
    """Returns the value of every bit pattern of a sign, an exponent and a mantissa."""
    patterns = np.arange(2 ** (1 + exponent_bits + mantissa_bits))
    fraction = patterns % 2**mantissa_bits / 2**mantissa_bits
    exponent = (patterns >> mantissa_bits) % 2**exponent_bits
    size = ((exponent > 0) + fraction) * 2.0 ** (np.maximum(exponent, 1) - 2 ** (exponent_bits - 1) + 1)
    return np.where(patterns < len(patterns) // 2, size, -size).astype(np.float32)


def _of_small_floats(tensor: SmallFloatTensor, rows: np.ndarray) -> np.ndarray:
    parts, (height, width), stacked = tensor.parts, tensor.block, len(tensor.shape) == 3
    codes = _at(parts["codes"], rows)
    if parts["codes"].dtype == torch.uint8:
        codes = codes.reshape(*codes.shape[: 1 + stacked], -1)
        values = np.empty((*codes.shape[:-1], 2 * codes.shape[-1]), np.float32)
        values[..., 0::2], values[..., 1::2] = _float_table(2, 1)[codes % 16], _float_table(2, 1)[codes // 16]
    else:
        values = (_float_table(5, 2) if parts["codes"].dtype == torch.float8_e5m2 else _float_table(4, 3))[codes]
    scales = _at(parts["scales"], rows if stacked else rows // height)
    if parts["scales"].dtype == torch.float8_e4m3fn:
        scales = _float_table(4, 3)[scales]
    elif scales.dtype == np.uint8:
        scales = np.exp2(scales.astype(np.float32) - 127)
    scales = scales * (_at(parts["factor"]) if "factor" in parts else 1)
    scales = scales / (_at(parts["divisor"]) if "divisor" in parts else 1)
    if stacked:
        scales = scales[:, np.arange(values.shape[1]) // height]
    values *= scales.take(np.arange(values.shape[-1]) // width, axis=-1)
    return values.swapaxes(1, 2) if tensor.transposed else values


def _of_table(tensor: TableTensor, rows: np.ndarray) -> np.ndarray:
    parts, places = tensor.parts, rows[:, None] * tensor.shape[1] + np.arange(tensor.shape[1])
    codes = _at(parts["codes"], places // 2) >> 4 * (1 - places % 2) & 15
    scales = _at(parts["scales"], places // tensor.block)
    if "outer_scales" in parts:
        outer = _at(parts["outer_scales"], places // tensor.block // tensor.outer_block)
        scales = _at(parts["scale_levels"])[scales] * outer + tensor.outer_offset
    return _at(parts["levels"])[codes] * scales
