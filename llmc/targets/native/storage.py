"""Places the weights in the file, and encodes matrices in the kernels' layout."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import BinaryIO

import numpy as np

from llmc.compiler.weights import QuantizedWeight, Weight
from llmc.targets.native.format import MATRIX, Space, round_up
from llmc.targets.native.views import Buffer, View

ALIGNMENT = 64


@dataclass(frozen=True)
class Matrix:
    weight: Weight
    experts: int
    height: int  # of a panel
    offset: int

    @property
    def rows(self) -> int:
        return self.weight.rows // self.experts

    @property
    def columns(self) -> int:
        return self.weight.size // self.weight.rows

    @property
    def span(self) -> int:
        """The number of activations that share a scale."""
        return 32 if self._group_size % 64 else 64

    @property
    def panel_bytes(self) -> int:
        if not isinstance(self.weight, QuantizedWeight):
            return self.height * self.columns * self.weight.bits // 8
        grid = self.weight.grid
        headers = grid.groups(self.columns) * (4 if grid.zero_points else 2)
        return self.height * (round_up(self.columns, self.span) * grid.bits // 8 + headers)

    @property
    def nbytes(self) -> int:
        return self.experts * -(-self.rows // self.height) * self.panel_bytes

    @property
    def _group_size(self) -> int:
        given = self.weight.grid.group_size if isinstance(self.weight, QuantizedWeight) else None
        return given or round_up(self.columns, 64)

    def record(self, first_weight: int) -> bytes:
        zero_points = isinstance(self.weight, QuantizedWeight) and self.weight.grid.zero_points
        sizes = (self.rows, self.columns, self.experts, self.weight.bits, self.height)
        return MATRIX.pack(first_weight + self.offset, *sizes, self.span, self._group_size // self.span, zero_points)

    def tiles(self) -> Iterator[np.ndarray]:
        step = round_up(self.weight.tile_rows, self.height)
        for first in range(0, self.weight.rows, self.rows):
            for start in range(first, first + self.rows, step):
                yield self._encode(start, min(start + step, first + self.rows))

    def _encode(self, start: int, stop: int) -> np.ndarray:
        weight = self.weight
        if not isinstance(weight, QuantizedWeight):
            return self._interleaved(weight.read_rows(start, stop).flatten(1).numpy().astype(f"<f{weight.bits // 8}"))
        integers, scales = weight.read_quantized(start, stop)
        groups = scales.shape[1]
        values = np.zeros((stop - start, groups * self._group_size), np.int8)
        values[:, : self.columns] = integers.numpy()
        if weight.bits == 4:
            fours = (values + 8).view("<u4").reshape(len(values), -1, 2)
            runs: np.ndarray = fours[..., 0] | fours[..., 1] << 4
        else:
            runs = values.view("<u4")
        headers = [scales, *([weight.read_zero_points(start, stop)] if weight.grid.zero_points else [])]
        parts = [self._interleaved(part) for part in (*(x.numpy().astype("<f2") for x in headers), runs)]
        panels = np.concatenate([part.view(np.uint8).reshape(len(part), groups, -1) for part in parts], axis=2)
        return np.ascontiguousarray(panels.reshape(len(panels), -1)[:, : self.panel_bytes])

    def _interleaved(self, rows: np.ndarray) -> np.ndarray:
        """Returns [panels, columns, height], with rows of zeros to fill the last panel."""
        if missing := -len(rows) % self.height:
            rows = np.pad(rows, ((0, missing), (0, 0)))
        return np.ascontiguousarray(rows.reshape(-1, self.height, rows.shape[1]).transpose(0, 2, 1))


class Storage:
    """Each weight is stored once, in the order of first use, so that a step reads the file from front to back."""

    def __init__(self) -> None:
        self.size = 0
        self._matrices: dict[tuple[Weight, int, int], Matrix] = {}
        self._constants: dict[Weight, Buffer] = {}

    def matrix(self, weight: Weight, experts: int, height: int) -> Matrix:
        if (key := (weight, experts, height)) not in self._matrices:
            self._matrices[key] = Matrix(*key, self.size)
            self.size += round_up(self._matrices[key].nbytes, ALIGNMENT)
        return self._matrices[key]

    def constant(self, weight: Weight) -> View:
        """Returns the weight as float32."""
        if weight not in self._constants:
            self._constants[weight] = Buffer(weight.size, Space.FILE, self.size)
            self.size += round_up(4 * weight.size, ALIGNMENT)
        return View.whole(self._constants[weight], weight.shape)

    def stored_bytes(self) -> dict[Weight, int]:
        sizes = {weight: 4 * weight.size for weight in self._constants}
        for matrix in self._matrices.values():
            sizes[matrix.weight] = sizes.get(matrix.weight, 0) + matrix.nbytes
        return sizes

    def matrices(self) -> list[Matrix]:
        return list(self._matrices.values())

    def write(self, file: BinaryIO, first_weight: int) -> None:
        parts: list[tuple[int, Iterator[np.ndarray]]] = [(item.offset, item.tiles()) for item in self.matrices()]
        parts += [(buffer.base, _float_tiles(weight)) for weight, buffer in self._constants.items()]
        for offset, tiles in sorted(parts, key=lambda part: part[0]):
            file.write(bytes(first_weight + offset - file.tell()))
            file.writelines(tile.data for tile in tiles)
        file.write(bytes(first_weight + self.size - file.tell()))


def _float_tiles(weight: Weight) -> Iterator[np.ndarray]:
    return (weight.read_rows(start, stop).contiguous().numpy() for start, stop in weight.tiles())
