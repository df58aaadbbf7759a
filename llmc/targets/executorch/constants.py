"""Reads weights into constants, once for all the methods of a file."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.nn.functional import pad

from llmc.compiler.weights import QuantizedWeight, Weight, origin, slice_rows
from llmc.targets.executorch.values import Value, constant


@dataclass
class Constants:
    """A file's constants. Those in `shared`, the parts of a tied table, are named by hash, as XNNPACK expects."""

    shared: Collection[Weight] = ()
    _read: dict[tuple[Weight, str], Sequence[Value]] = field(default_factory=dict)
    _experts: dict[Weight, list[Weight]] = field(default_factory=dict)

    def floats(self, weight: Weight) -> Value:
        """Returns the weight as a float32 constant."""
        return self._once(weight, "floats", lambda: [weight.read()])[0]

    def matrix(self, weight: Weight) -> Value:
        """Returns the weight as a float16 or float32 constant, whichever it is stored in."""
        dtype = torch.float16 if weight.bits == 16 else torch.float32
        return self._once(weight, "matrix", lambda: _tiled(weight, lambda *rows: [weight.read_rows(*rows).to(dtype)]))[
            0
        ]

    def integers(self, weight: QuantizedWeight, padding: int = 0) -> Sequence[Value]:
        """Returns the integers, one per byte, and the scales: [rows, groups], or [rows] if per channel."""

        def read(start: int, stop: int) -> list[Tensor]:
            integers, scales = weight.read_quantized(start, stop)
            return [pad(integers, (0, padding)), scales if weight.grid.group_size else scales[:, 0]]

        return self._once(weight, f"integers+{padding}", lambda: _tiled(weight, read))

    def nibbles(self, weight: QuantizedWeight) -> Sequence[Value]:
        """Returns the packed integers and the scales that `embedding_4bit` takes.

        Each integer is stored plus 8, with the even column in the high half of a byte. An odd width is padded.
        """

        def read(start: int, stop: int) -> list[Tensor]:
            integers, scales = weight.read_quantized(start, stop)
            halves = (pad(integers, (0, weight.shape[1] % 2)) + 8).view(torch.uint8)
            return [halves[:, 0::2] << 4 | halves[:, 1::2], scales]

        return self._once(weight, "nibbles", lambda: _tiled(weight, read))

    def experts(self, stack: Weight, count: int) -> list[Weight]:
        """Returns each expert's matrix, as the same object for every method."""
        if stack not in self._experts:
            self._experts[stack] = [slice_rows(stack, *rows) for rows in stack.tiles(stack.rows // count)]
        return self._experts[stack]

    def parts(self, table: Weight) -> list[Weight]:
        """Returns the row slices that an embedding table is stored as."""
        return [part for part in self.shared if origin(part)[0] is table] or [table]

    def _once(self, weight: Weight, layout: str, read: Callable[[], Sequence[Tensor]]) -> Sequence[Value]:
        if (weight, layout) not in self._read:
            first, *others = read()
            name = hashlib.sha256(first.numpy().data).hexdigest() if weight in self.shared else ""
            self._read[weight, layout] = [constant(first, name), *map(constant, others)]
        return self._read[weight, layout]


def _tiled(weight: Weight, read: Callable[[int, int], Sequence[Tensor]]) -> list[Tensor]:
    wholes: list[Tensor] = []
    for start, stop in weight.tiles():
        tiles = read(start, stop)
        wholes = wholes or [torch.empty(weight.rows, *tile.shape[1:], dtype=tile.dtype) for tile in tiles]
        for whole, tile in zip(wholes, tiles, strict=True):
            whole[start:stop] = tile
    return wholes
