"""Stores one node's activations for every batch of the calibration set."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from torch import Tensor


class Store:
    """Holds its batches in memory or, given a folder, in a temporary file that is deleted with the store."""

    def __init__(self, spill_folder: Path | None) -> None:
        self._file = tempfile.TemporaryFile(dir=spill_folder, buffering=0) if spill_folder else None  # noqa: SIM115
        self._held: list[Tensor] = []
        self._places: list[tuple[int, torch.Size, torch.dtype]] = []

    def append(self, value: Tensor) -> None:
        value = value.detach().cpu().contiguous()
        if self._file is None:
            self._held.append(value)
        else:
            self._places.append((self._file.seek(0, 2), value.shape, value.dtype))
            _bytes(value).tofile(self._file)

    def __len__(self) -> int:
        return len(self._held) + len(self._places)

    def __getitem__(self, index: int) -> Tensor:
        """Returns one batch. The caller must not write into it."""
        if self._file is None:
            return self._held[index]
        offset, shape, dtype = self._places[index]
        value = torch.empty(shape, dtype=dtype)
        self._file.seek(offset)
        self._file.readinto(_bytes(value).data)
        return value

    def __iter__(self) -> Iterator[Tensor]:
        return (self[index] for index in range(len(self)))

    def __del__(self) -> None:
        if self._file is not None:
            self._file.close()


def _bytes(value: Tensor) -> np.ndarray:
    return value.view(-1).view(torch.uint8).numpy()
