"""The arrays that pass between the runtime and an engine."""

from __future__ import annotations

import math
import mmap
from dataclasses import dataclass

import numpy as np

ALIGNMENT = 64
_MAPPED_BYTES = 2**16


@dataclass(frozen=True)
class Port:
    shape: tuple[int, ...]
    dtype: np.dtype


def aligned_zeros(port: Port) -> np.ndarray:
    """Returns an aligned array of zeros, which an engine can use without copying it."""
    size = math.prod(port.shape) * np.dtype(port.dtype).itemsize
    # Large arrays use mmap, because NumPy asks for huge pages: a few tokens would make a long KV cache fully resident.
    memory = np.zeros(size + ALIGNMENT, np.uint8) if size < _MAPPED_BYTES else np.frombuffer(_pages(size), np.uint8)
    offset = -memory.ctypes.data % ALIGNMENT
    return memory[offset : offset + size].view(port.dtype).reshape(port.shape)


def _pages(size: int) -> mmap.mmap:
    return mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
