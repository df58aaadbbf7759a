"""The keys and values of one stage, in every cache size that it has used."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from llmc.runtime.engines.base import Port

ALIGNMENT = 64


def aligned_zeros(port: Port) -> np.ndarray:
    """Engines use an aligned array in place, where they might copy another."""
    size = math.prod(port.shape) * np.dtype(port.dtype).itemsize
    memory = np.zeros(size + ALIGNMENT, np.uint8)
    offset = -memory.ctypes.data % ALIGNMENT
    return memory[offset : offset + size].view(port.dtype).reshape(port.shape)


@dataclass
class _Buffers:
    arrays: dict[str, np.ndarray]  # each [1, heads, M, size]
    written: int = 0  # every position from here on is zero


class KVCache:
    def __init__(self) -> None:
        self._by_size: dict[int, _Buffers] = {}
        self._live: _Buffers | None = None

    def arrays(self, size: int, ports: Mapping[str, Port]) -> dict[str, np.ndarray]:
        """The arrays of one cache size, which all graphs of that size share."""
        if size not in self._by_size:
            self._by_size[size] = _Buffers({name: aligned_zeros(port) for name, port in ports.items()})
        return self._by_size[size].arrays

    def prepare(self, size: int, start: int, end: int) -> None:
        """Readies one size for a step that may write positions `start` to `end`.

        The earlier positions are brought along and the later ones cleared: a mask does not hide a stale NaN.
        """
        buffers, live = self._by_size[size], self._live
        if buffers.written > start:
            for array in buffers.arrays.values():
                array[:, :, start : buffers.written] = 0
        buffers.written = end
        if live is not None and live is not buffers:
            for name, array in buffers.arrays.items():
                array[:, :, :start] = live.arrays[name][:, :, :start]
        self._live = buffers
