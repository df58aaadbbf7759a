"""A tensor as a range of a file."""

from __future__ import annotations

import io
import math
from dataclasses import dataclass
from pathlib import Path

import torch

from llmc.errors import InputError

_STRIDED_READ_BYTES = 8 << 20


@dataclass(frozen=True)
class StoredTensor:
    name: str
    path: Path
    shape: tuple[int, ...]
    dtype: torch.dtype
    offset: int
    """The position of the first element, in bytes from the start of the file."""
    strides: tuple[int, ...] | None = None
    """In elements. None means row-major with no gaps."""

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def read(self, start: int = 0, stop: int | None = None) -> torch.Tensor:
        """Returns rows [start, stop) of axis 0, clipped like a slice, in the stored dtype. A scalar is read whole.

        The file is read, not mapped, because touched pages of a mapping count as resident memory. Each call opens
        it anew, so threads share no file position.
        """
        rows = range(self.shape[0])[start:stop] if self.shape else range(1)
        result = torch.empty((len(rows), *self.shape[1:]) if self.shape else (), dtype=self.dtype, device="cpu")
        if result.numel() == 0:
            return result
        row_stride = self.strides[0] if self.strides else math.prod(self.shape[1:])
        try:
            with self.path.open("rb", buffering=0) as file:
                if self.strides:
                    self._gather(file, result, rows.start * row_stride, self.strides)
                else:
                    self._fill(file, result, rows.start * row_stride)
        except OSError as error:
            raise InputError(
                f"Cannot read {self.name} from {self.path}: {error.strerror}. "
                "Keep the checkpoint in place until the export ends."
            ) from None
        return result

    def _fill(self, file: io.FileIO, result: torch.Tensor, first: int) -> None:
        rest = result.view(-1).view(torch.uint8).numpy().data
        file.seek(self.offset + first * self.dtype.itemsize)
        while len(rest):
            count = file.readinto(rest)
            if not count:
                raise InputError(f"{self.path} ends in the middle of {self.name}. Download or copy the file again.")
            rest = rest[count:]

    def _gather(self, file: io.FileIO, result: torch.Tensor, first: int, strides: tuple[int, ...]) -> None:
        """Fills `result` from strided data. A wide span, as in a transposed tensor, is split to bound memory."""
        reaches = [(size - 1) * stride for size, stride in zip(result.shape, strides, strict=True)]
        span = sum(reaches) + 1
        if span * self.dtype.itemsize <= _STRIDED_READ_BYTES:
            block = torch.empty(span, dtype=self.dtype, device="cpu")
            self._fill(file, block, first)
            result.copy_(block.as_strided(result.shape, strides))
            return
        axis = reaches.index(max(reaches))
        low, high = result.chunk(2, axis)
        self._gather(file, low, first, strides)
        self._gather(file, high, first + low.shape[axis] * strides[axis], strides)
