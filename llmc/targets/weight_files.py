"""Lays weights out in flat files, then fills the files tile by tile. Graphs can refer to a weight before it exists."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from llmc.compiler.ir import Program
from llmc.compiler.weights import Weight, origin
from llmc.compiler.weights.base import TILE_ELEMENTS
from llmc.targets.base import Job
from llmc.targets.tables import large_tables

_ALIGNMENT = 64
_SECONDS_PER_ELEMENT = 4e-9


@dataclass(frozen=True)
class Encoding:
    """How a target stores a weight: as one or more arrays, each with a row for each of the weight's."""

    describe: Callable[[Weight], Sequence[tuple[tuple[int, ...], Any]]]  # each array's row shape and dtype
    encode: Callable[[Weight, int, int], Sequence[np.ndarray]]  # those arrays, for a range of rows


@dataclass(frozen=True)
class Region:
    file: str
    offset: int
    shape: tuple[int, ...]
    dtype: str

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize

    def rows(self, start: int, stop: int) -> Region:
        offset = self.offset + start * (self.nbytes // self.shape[0])
        return Region(self.file, offset, (stop - start, *self.shape[1:]), self.dtype)


class WeightFiles:
    """The layout of the weight files. Each weight is stored once, and a slice of it points into the same bytes."""

    def __init__(self, encoding: Encoding, program: Program | None = None) -> None:
        """`program` tells which weights are large look-up tables."""
        self.encoding = encoding
        self._tables = large_tables(program) if program else {}
        self.sizes: dict[str, int] = {}
        self._regions: dict[Weight, list[Region]] = {}

    @classmethod
    def by_stage(cls, program: Program, encoding: Encoding) -> WeightFiles:
        """Returns a layout with a file for each stage, and `shared.bin` for the weights that several stages read."""
        homes: dict[Weight, str] = {}
        for stage in program.stages:
            for weight in dict.fromkeys(origin(item)[0] for item in stage.graph.weights):
                homes[weight] = "shared.bin" if weight in homes else f"{stage.name}.bin"
        files = cls(encoding, program)
        for weight, file in homes.items():
            files.place([weight], file)
        return files

    def place(self, weights: Iterable[Weight], file: str) -> None:
        for weight in (origin(item)[0] for item in weights):
            if weight not in self._regions:
                arrays = self.encoding.describe(weight)
                self._regions[weight] = [self._reserve(file, (weight.rows, *row), dtype) for row, dtype in arrays]

    def regions(self, weight: Weight) -> list[Region]:
        whole, start = origin(weight)
        return [region.rows(start, start + weight.rows) for region in self._regions[whole]]

    def jobs(self) -> list[Job]:
        jobs = []
        for file, size in self.sizes.items():
            content = [(weight, regions) for weight, regions in self._regions.items() if regions[0].file == file]
            jobs.append(
                Job(
                    file,
                    partial(_write, file, content, self.encoding.encode),
                    makes=(file,),
                    memory=writing_memory(weight for weight, _ in content),
                    size=size,
                    work=writing_seconds(sum(weight.size for weight, _ in content)),
                    stored={weight: sum(region.nbytes for region in regions) for weight, regions in content},
                    mapped_tables=[
                        {"file": file, "offset": part.offset, "size": part.nbytes, "tied": self._tables[weight]}
                        for weight, regions in content
                        if weight in self._tables
                        for part in regions
                    ],
                )
            )
        return jobs

    def _reserve(self, file: str, shape: tuple[int, ...], dtype: Any) -> Region:
        offset = -(-self.sizes.get(file, 0) // _ALIGNMENT) * _ALIGNMENT
        region = Region(file, offset, shape, np.dtype(dtype).name)
        self.sizes[file] = offset + region.nbytes
        return region


def writing_memory(weights: Iterable[Weight]) -> int:
    """Returns the predicted memory needed to write these weights one tile at a time."""
    tiles = (weight.size * min(weight.tile_rows, weight.rows) // weight.rows for weight in weights)
    return 12 * max([TILE_ELEMENTS, *tiles])


def writing_seconds(elements: int) -> float:
    return _SECONDS_PER_ELEMENT * elements


def _write(
    file: str,
    content: Sequence[tuple[Weight, Sequence[Region]]],
    encode: Callable[[Weight, int, int], Sequence[np.ndarray]],
    folder: Path,
) -> None:
    with (folder / file).open("wb") as output:
        for weight, regions in content:
            for start, stop in weight.tiles():
                for region, array in zip(regions, encode(weight, start, stop), strict=True):
                    place = region.rows(start, stop)
                    assert array.nbytes == place.nbytes, f"{weight.name} was encoded at another size than described"
                    output.seek(place.offset)
                    output.write(np.ascontiguousarray(array).data)
