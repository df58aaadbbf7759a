"""Serializes a job so that it can run in another process or on another machine.

A lazy weight may hold a user's lambda or the path of a local checkpoint. So its values go into a side file, and the
worker gets a stand-in weight that reads from there. Slices and stacks remain views of those stand-ins.
"""

from __future__ import annotations

import io
import math
import threading
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import cloudpickle
import torch
from torch import Tensor

from llmc.compiler.checkpoint.stored_tensor import StoredTensor
from llmc.compiler.ir import Node
from llmc.compiler.weights import ArrayWeight, Grid, QuantizedTile, QuantizedWeight, Weight
from llmc.compiler.weights.views import is_view


@dataclass(frozen=True)
class Shipment:
    pickled: bytes
    weights: dict[str, Weight]  # by the name of the side file
    labels: list[Any]  # for the job's cache key: metadata that a graph's key omits, but a target may write


def pack(run: Callable[[Path], None]) -> Shipment:
    """Pickles a job's function, with references in place of its weights. It reads no weight."""
    output = io.BytesIO()
    pickler = _Pickler(output)
    pickler.dump(run)
    return Shipment(output.getvalue(), pickler.weights, pickler.labels)


@dataclass(frozen=True)
class _SideFile:
    name: str


class _Pickler(cloudpickle.Pickler):
    def __init__(self, output: io.BytesIO) -> None:
        super().__init__(output)
        self.weights: dict[str, Weight] = {}
        self.labels: list[Any] = []

    def persistent_id(self, value: Any) -> str | None:
        return value.name if type(value) is _SideFile else None

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Node):
            self.labels.append((value.module, value.layer, repr(value.range)))
        if not isinstance(value, Weight) or is_view(value):
            return super().reducer_override(value)
        self.labels.append((value.name, value.key, value.bits))
        if type(value) is ArrayWeight and value.size == 1:  # scalars are many, and a file each would be wasteful
            return NotImplemented
        self.weights[value.key] = value
        described = (_SideFile(value.key), value.shape, value.name, value.key)
        if isinstance(value, QuantizedWeight):
            return ShippedQuantizedWeight, (*described, value.grid)
        return ShippedWeight, (*described, value.bits)


class ShippedWeight(Weight):
    """A float weight in a side file, stored as float32 rows."""

    def __init__(self, path: Path, shape: tuple[int, ...], name: str, key: str, bits: int) -> None:
        self.shape, self.name, self.key, self.bits = shape, name, key, bits
        self._values = StoredTensor(name, path, shape, torch.float32, 0)

    def read_rows(self, start: int, stop: int) -> Tensor:
        return self._values.read(start, stop)

    def identity(self) -> tuple[Any, ...]:
        return (self.key,)


class ShippedQuantizedWeight(QuantizedWeight):
    """A quantized weight in a side file: all the integers, one byte each, the float32 scales, and any zero points."""

    def __init__(self, path: Path, shape: tuple[int, ...], name: str, key: str, grid: Grid) -> None:
        super().__init__(shape, grid, name)
        self.key = key
        self._integers = StoredTensor(name, path, shape, torch.int8, 0)
        self._scales = StoredTensor(name, path, (shape[0], grid.groups(shape[1])), torch.float32, math.prod(shape))
        self._zero_points = replace(self._scales, dtype=torch.int8, offset=math.prod(shape) + self._scales.nbytes)

    def read_quantized(self, start: int, stop: int) -> QuantizedTile:
        return QuantizedTile(self._integers.read(start, stop), self._scales.read(start, stop))

    def read_zero_points(self, start: int, stop: int) -> Tensor:
        return self._zero_points.read(start, stop)

    def identity(self) -> tuple[Any, ...]:
        return (self.key,)


def _write(weight: Weight, path: Path) -> None:
    with path.open("wb") as file:
        for start, stop in weight.tiles():
            if isinstance(weight, QuantizedWeight):
                integers, scales = weight.read_quantized(start, stop)
                file.seek(start * weight.shape[1])
                file.write(_bytes(integers, torch.int8))
                file.seek(weight.size + 4 * start * weight.grid.groups(weight.shape[1]))
                file.write(_bytes(scales, torch.float32))
                if weight.grid.zero_points:
                    file.seek(weight.size + (4 * weight.rows + start) * scales.shape[1])
                    file.write(_bytes(weight.read_zero_points(start, stop), torch.int8))
            else:
                file.write(_bytes(weight.read_rows(start, stop), torch.float32))


def _bytes(values: Tensor, dtype: torch.dtype) -> memoryview:
    return values.detach().to("cpu", dtype).contiguous().numpy().data


class SideFiles:
    """The weights' side files, which jobs share. Each is written for its first job and deleted after its last."""

    def __init__(self, folder: Path, shipments: Iterable[Shipment]) -> None:
        self._folder = folder
        self._users = Counter(name for shipment in shipments for name in shipment.weights)
        self._locks = {name: threading.Lock() for name in self._users}

    def path(self, name: str, weight: Weight) -> Path:
        path = self._folder / name
        with self._locks[name]:
            if not path.exists():
                _write(weight, path.with_suffix(".part"))
                path.with_suffix(".part").replace(path)
        return path

    def release(self, shipment: Shipment) -> None:
        for name in shipment.weights:
            with self._locks[name]:
                self._users[name] -= 1
                if not self._users[name]:
                    (self._folder / name).unlink(missing_ok=True)
