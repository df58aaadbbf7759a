"""Quantized weights that live in the cache folder."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch

from llmc.compiler.weights.quantized import Grid, QuantizedTile, QuantizedWeight, pack_nibbles


class SavedQuantized(QuantizedWeight):
    """A quantized weight in a file. Each row holds its integers (two per byte at 4 bits), then its float16 scales."""

    def __init__(self, path: Path, shape: tuple[int, ...], grid: Grid, name: str, origin_key: str) -> None:
        super().__init__(shape, grid, name)
        self.path = path
        self.origin_key = origin_key

    @staticmethod
    def write(path: Path, grid: Grid, tiles: Iterable[QuantizedTile]) -> None:
        with path.open("wb") as file:
            for integers, scales in tiles:
                packed = pack_nibbles(integers, 8) if grid.bits == 4 else integers.numpy().view(np.uint8)
                file.write(np.hstack([packed, scales.half().contiguous().numpy().view(np.uint8)]).tobytes())

    def read_quantized(self, start: int, stop: int) -> QuantizedTile:
        columns = self.shape[1]
        split = -(-columns * self.bits // 8)
        width = split + 2 * self.grid.groups(columns)
        rows = np.fromfile(self.path, np.uint8, (stop - start) * width, offset=start * width).reshape(-1, width)
        packed = torch.from_numpy(rows)[:, :split]
        if self.bits == 4:
            wide = packed.to(torch.int16)
            integers = ((wide & 0x0F) | ((wide & 0xF0) << 4)).view(torch.int8)[:, :columns] - 8
        else:
            integers = packed.contiguous().view(torch.int8)
        return QuantizedTile(integers, torch.from_numpy(rows[:, split:].copy().view(np.float16)).float())

    def identity(self) -> tuple[Any, ...]:
        return self.origin_key, self.path.name
