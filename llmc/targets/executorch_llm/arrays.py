"""Constants that are described now and read later, one tile at a time, straight into the file."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import BinaryIO, Literal

import torch
from torch import Tensor
from torch.nn.functional import pad

from llmc.compiler.weights import ArrayWeight, QuantizedWeight, Weight
from llmc.compiler.work_cache import digest
from llmc.targets.executorch.constants import Constants
from llmc.targets.executorch.values import Dims, Value

Part = Literal["floats", "integers", "scales"]


@dataclass(frozen=True)
class Array:
    """One part of a weight, as the file holds it. Two 4-bit integers share a uint8."""

    weight: Weight
    part: Part
    dtype: torch.dtype

    @property
    def key(self) -> str:
        """XNNPACK shares packed weights by name among all the models in a process, so this stands for the content."""
        return digest(self.weight.key, self.part, str(self.dtype))

    @property
    def shape(self) -> Dims:
        if self.part == "floats":
            return self.weight.shape
        assert isinstance(self.weight, QuantizedWeight)
        (rows, columns), grid = self.weight.shape, self.weight.grid
        if self.part == "scales":
            return (rows, grid.groups(columns)) if grid.group_size else (rows,)
        return rows, -(-columns * grid.bits // 8)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Stored(Value):
    """A constant that has not been read."""

    array: Array


class StoredConstants(Constants):
    def floats(self, weight: Weight) -> Value:
        return stored(Array(weight, "floats", torch.float32))


def stored(array: Array, shape: Dims | None = None) -> Stored:
    return Stored("constant", shape or array.shape, array.dtype, array=array)


def matrix_array(weight: Weight) -> Array:
    """Returns a matrix's integers, or its floats in the width that it is stored in."""
    if isinstance(weight, QuantizedWeight):
        return Array(weight, "integers", torch.uint8 if weight.bits == 4 else torch.int8)
    return Array(weight, "floats", torch.float16 if weight.bits == 16 else torch.float32)


def array_of(constant: Value) -> Array:
    if isinstance(constant, Stored):
        return constant.array
    assert constant.data is not None
    return Array(ArrayWeight(constant.data), "floats", torch.float32)


def write_arrays(file: BinaryIO, offsets: Mapping[Array, int]) -> None:
    """Reads each weight once, however many arrays are made from it."""
    by_weight: dict[Weight, list[Array]] = defaultdict(list)
    for array in offsets:
        by_weight[array.weight].append(array)
    for weight, arrays in by_weight.items():
        for start, stop in weight.tiles():
            parts = _read(weight, start, stop, {array.part for array in arrays})
            for array in arrays:
                file.seek(offsets[array] + start * (array.nbytes // weight.rows))
                file.write(parts[array.part].to(array.dtype).contiguous().flatten().view(torch.uint8).numpy().data)


def _read(weight: Weight, start: int, stop: int, wanted: set[Part]) -> dict[Part, Tensor]:
    parts: dict[Part, Tensor] = {"floats": weight.read_rows(start, stop)} if "floats" in wanted else {}
    if isinstance(weight, QuantizedWeight):
        parts["integers"], parts["scales"] = weight.read_quantized(start, stop)
        if weight.bits == 4:  # as XNNPACK takes them: plus 8, with the even column in the low half
            halves = (pad(parts["integers"], (0, weight.shape[1] % 2)) + 8).view(torch.uint8)
            parts["integers"] = halves[:, 1::2] << 4 | halves[:, 0::2]
    return parts
