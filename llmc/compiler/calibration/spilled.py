"""A stack of experts that calibration reads again for every batch."""

from __future__ import annotations

from pathlib import Path

import torch
from torch import Tensor

from llmc.compiler.calibration.store import Store
from llmc.compiler.weights import Weight


class SpilledExperts(Weight):
    """Keeps each expert's matrix in a temporary file from its first use, so it is rotated or dequantized only once.

    Its rows come back as `dtype`, and are meant for `linalg.linear` alone.
    """

    def __init__(self, source: Weight, experts: int, folder: Path, dtype: torch.dtype) -> None:
        self.shape, self.name = source.shape, source.name
        self._source, self._outputs = source, source.rows // experts
        self._store, self._dtype = Store(folder), dtype
        self._places: dict[int, int] = {}

    @property
    def tile_rows(self) -> int:
        return self._outputs

    def read_rows(self, start: int, stop: int) -> Tensor:
        assert start % self._outputs == 0 and stop - start == self._outputs, "it is read one expert at a time"
        if start not in self._places:
            self._places[start] = len(self._store)
            self._store.append(self._source.read_rows(start, stop).to(self._dtype))
        return self._store[self._places[start]]
