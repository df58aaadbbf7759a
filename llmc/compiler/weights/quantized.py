"""Quantized weights: integers, with a scale and perhaps a zero point for each group of columns in a row."""

from __future__ import annotations

import hashlib
from abc import abstractmethod
from dataclasses import astuple, dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from llmc.compiler.weights.base import Weight
from llmc.errors import UnsupportedError

_SMALLEST_SCALE = 2.0**-14  # the smallest normal float16

# The NormalFloat-4 format of Dettmers et al., "QLoRA" (2023).
NF4_LEVELS = torch.tensor(
    [
        *(-1.0, -0.6961928, -0.5250731, -0.3949175, -0.2844414, -0.1847734, -0.0910500, 0.0),
        *(0.0795803, 0.1609302, 0.2461123, 0.3379152, 0.4407098, 0.5626170, 0.7229568, 1.0),
    ]
)


@dataclass(frozen=True)
class Grid:
    """The values that a quantized weight can take. Every scale is exact in float16, and never zero."""

    bits: Literal[4, 8]
    group_size: int | None  # None means one scale per row. The last group of a row may be short.
    signed_scales: bool = True  # a negative scale can map a group's largest value to -8 rather than 7
    bfloat16_scales: bool = False  # exact in bfloat16 as well
    stepped_scales: bool = False  # a row's scales are multiples of 1/16 of its largest: see `stepped`
    normal_float: bool = False  # NF4: an integer plus 8 is an index into NF4_LEVELS.
    zero_points: bool = False  # a value is (integer - zero point) * scale: see `read_zero_points`

    @property
    def lowest(self) -> int:
        # Leaving out -128 costs nothing, and some int8 kernels overflow on it.
        return -8 if self.bits == 4 else -127

    @property
    def highest(self) -> int:
        return 7 if self.bits == 4 else 127

    def groups(self, columns: int) -> int:
        return -(-columns // (self.group_size or columns))

    def nbytes(self, rows: int, columns: int) -> int:
        padded = self.groups(columns) * (self.group_size or columns)
        return rows * (-(-padded * self.bits // 8) + (2 + self.zero_points) * self.groups(columns))

    def grouped(self, values: Tensor) -> Tensor:
        """Returns [rows, columns] reshaped to [rows, groups, group size], padded with zeros."""
        size = self.group_size or values.shape[1]
        if padding := -values.shape[1] % size:
            values = torch.nn.functional.pad(values, (0, padding))
        return values.reshape(len(values), -1, size)

    def storable(self, scales: Tensor) -> Tensor:
        """Returns the nearest nonzero scales that are exact in float16, and in bfloat16 if the grid requires it."""
        smallest = _SMALLEST_SCALE / 8 if self.bfloat16_scales else _SMALLEST_SCALE / 1024
        magnitude = scales.abs().clamp_(min=smallest).to(torch.bfloat16 if self.bfloat16_scales else torch.float16)
        return magnitude.half().float().copysign_(scales)

    def stepped(self, scales: Tensor) -> Tensor:
        """Round each row's group scales to multiples of 1/16 of its largest, as Qualcomm's LPBQ format requires.

        It takes storable scales [rows, groups], and returns them as they are unless the grid has `stepped_scales`.
        """
        if not self.stepped_scales:
            return scales
        sizes = scales.abs()
        largest = sizes.amax(-1, keepdim=True)
        # The step has 4 bits fewer than the format, so that each of its multiples is still exact.
        digits = 4 if self.bfloat16_scales else 7
        unit = torch.ldexp(torch.ones_like(largest), torch.frexp(largest / 16).exponent - digits).clamp_(min=2.0**-24)
        step = (largest / 16 / unit).round_().clamp_(min=1) * unit
        return ((sizes / step).round_().clamp_(1, 16).masked_fill_(sizes == largest, 16) * step).copysign_(scales)

    def covering_scales(self, groups: Tensor) -> Tensor:
        """Returns the min-max scales, which map each group's extreme value to the end of the grid."""
        low, high = groups.amin(-1), groups.amax(-1)
        if self.normal_float:
            return torch.maximum(high, -low)
        if self.signed_scales and self.bits == 4:
            return torch.where(high > -low, high, low) / self.lowest
        return torch.maximum(high / self.highest, low / self.lowest).abs()

    def round(self, groups: Tensor, scales: Tensor) -> Tensor:
        if self.normal_float:
            midpoints = ((NF4_LEVELS[1:] + NF4_LEVELS[:-1]) / 2).to(groups)
            return (torch.bucketize((groups / scales[..., None]).contiguous(), midpoints) - 8).to(groups.dtype)
        return (groups / scales[..., None]).round_().clamp_(self.lowest, self.highest)

    def __str__(self) -> str:
        groups = f"g{self.group_size}" if self.group_size else ""
        return f"{'nf' if self.normal_float else 'i'}{self.bits}{groups}{'z' if self.zero_points else ''}"


class QuantizedTile(NamedTuple):
    integers: Tensor  # int8 [rows, columns]
    scales: Tensor  # float32 [rows, groups]


class QuantizedWeight(Weight):
    """A quantized matrix. A subclass implements `read_quantized`."""

    def __init__(self, shape: tuple[int, ...], grid: Grid, name: str) -> None:
        self.shape = shape
        self.grid = grid
        self.bits = grid.bits
        self.name = name

    @abstractmethod
    def read_quantized(self, start: int, stop: int) -> QuantizedTile: ...

    def read_zero_points(self, start: int, stop: int) -> Tensor:
        """Returns int8 [rows, groups], in the integers' range. It is used only if the grid has `zero_points`."""
        return torch.zeros(stop - start, self.grid.groups(self.shape[1]), dtype=torch.int8)

    def read_rows(self, start: int, stop: int) -> Tensor:
        integers, scales = self.read_quantized(start, stop)
        levels = NF4_LEVELS[integers.int() + 8] if self.grid.normal_float else integers.float()
        groups = self.grid.grouped(levels)
        if self.grid.zero_points:
            groups -= self.read_zero_points(start, stop)[..., None]
        return groups.mul_(scales[..., None]).flatten(1)[:, : self.shape[1]].contiguous()

    @property
    def nbytes(self) -> int:
        return self.grid.nbytes(*self.shape)

    @property
    def storage(self) -> str:
        return str(self.grid)


class RoundedWeight(QuantizedWeight):
    """Another weight, quantized by round-to-nearest as it is read."""

    def __init__(self, source: Weight, grid: Grid) -> None:
        super().__init__(source.shape, grid, source.name)
        self.source = source

    @property
    def tile_rows(self) -> int:
        return self.source.tile_rows

    def read_quantized(self, start: int, stop: int) -> QuantizedTile:
        groups = self.grid.grouped(self.source.read_rows(start, stop))
        scales = self.grid.storable(self.grid.covering_scales(groups))
        if scales.isinf().any():
            raise UnsupportedError(f"{self.name} holds values too large for 16-bit scales. Export with -p FP32.")
        scales = self.grid.stepped(scales)
        integers = self.grid.round(groups, scales).to(torch.int8)
        return QuantizedTile(integers.flatten(1)[:, : self.shape[1]], scales)

    def identity(self) -> tuple[Any, ...]:
        return self.source.key, astuple(self.grid)


class QuantizedArray(QuantizedWeight):
    """Integers and scales held in memory."""

    def __init__(self, tile: QuantizedTile, grid: Grid, name: str = "quantized") -> None:
        super().__init__(tuple(tile.integers.shape), grid, name)
        self.tile = QuantizedTile(tile.integers.contiguous(), tile.scales.contiguous())

    def read_quantized(self, start: int, stop: int) -> QuantizedTile:
        return QuantizedTile(self.tile.integers[start:stop], self.tile.scales[start:stop])

    def identity(self) -> tuple[Any, ...]:
        return astuple(self.grid), [hashlib.sha256(part.numpy().data).hexdigest() for part in self.tile]


def pack_nibbles(integers: Tensor, offset: int = 0) -> np.ndarray:
    """Adds `offset`, and packs two 4-bit values per byte along the last axis, the even column in the low nibble."""
    if integers.shape[-1] % 2:
        integers = torch.nn.functional.pad(integers, (0, 1))
    # Flatten first: a single row counts as contiguous whatever its stride, and the int16 view would reject it.
    pairs = (integers + offset).contiguous().view(-1).view(torch.int16).view(*integers.shape[:-1], -1)
    return ((pairs & 0x0F) | ((pairs >> 4) & 0xF0)).to(torch.uint8).numpy()


def pack_unsigned(integers: Tensor, bits: int) -> np.ndarray:
    """Returns the bytes of signed integers that are shifted to start at zero."""
    return pack_nibbles(integers, 8) if bits == 4 else (integers.view(torch.uint8) ^ 0x80).contiguous().numpy()
