"""The weight interface, and the two kinds that hold data: a range of a file, and a small array."""

from __future__ import annotations

import hashlib
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from llmc.compiler.code_identity import code_identity, is_own
from llmc.compiler.input_files import check_unchanged, file_stamp
from llmc.compiler.work_cache import digest
from llmc.errors import InputError

if TYPE_CHECKING:
    from llmc.compiler.checkpoint import StoredTensor

TILE_ELEMENTS = 2**19


class Weight(ABC):
    """A lazy tensor that reads as float32, however it is stored. Nodes that hold the same object share storage."""

    shape: tuple[int, ...]
    name: str
    bits: int = 32  # per element, as a target must store it

    @abstractmethod
    def read_rows(self, start: int, stop: int) -> Tensor:
        """Returns rows of axis 0. The caller must not write into the result."""

    def identity(self) -> tuple[Any, ...]:
        """Returns JSON-serializable values that determine the content. The default hashes every attribute."""
        return (code_identity(vars(self)),)

    @cached_property
    def key(self) -> str:
        kind = type(self)
        if is_own(kind):
            return digest(kind.__name__, self.shape, *self.identity())
        # An inherited `identity` knows nothing of the attributes that a subclass adds.
        attributes = None if "identity" in vars(kind) else vars(self)
        return digest(self.shape, *self.identity(), code_identity((kind, attributes)))

    @property
    def rows(self) -> int:
        return self.shape[0]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.bits // 8

    @property
    def tile_rows(self) -> int:
        """How many rows are best read at once."""
        return max(1, TILE_ELEMENTS * self.rows // self.size)

    def tiles(self, rows: int | None = None) -> Iterator[tuple[int, int]]:
        step = rows or self.tile_rows
        return ((start, min(start + step, self.rows)) for start in range(0, self.rows, step))

    def read(self) -> Tensor:
        """Returns the whole weight. An embedding table can be gigabytes, so prefer `tiles` and `read_rows`."""
        if self.tile_rows >= self.rows:
            return self.read_rows(0, self.rows)
        whole = torch.empty(self.shape)
        for start, stop in self.tiles():
            whole[start:stop] = self.read_rows(start, stop)
        return whole

    @property
    def storage(self) -> str:
        return f"f{self.bits}"

    def __repr__(self) -> str:
        return f"{self.storage}[{','.join(map(str, self.shape))}]"


def made_from(value: Any) -> Iterator[Weight]:
    """Yields a weight and every weight that it is made from."""
    if isinstance(value, Weight):
        yield value
        value = list(vars(value).values())
    for item in value if isinstance(value, list | tuple) else ():
        yield from made_from(item)


class ArrayWeight(Weight):
    """Values held in memory."""

    def __init__(self, values: Tensor, name: str = "constant") -> None:
        self.values = torch.atleast_1d(values.detach()).to("cpu", torch.float32).contiguous()
        if self.values.is_inference():  # as tracing makes them. A backward pass could not use it
            with torch.inference_mode(False):
                self.values = self.values.clone()
        self.shape = tuple(self.values.shape)
        self.name = name

    def read_rows(self, start: int, stop: int) -> Tensor:
        return self.values[start:stop]

    def identity(self) -> tuple[Any, ...]:
        return (hashlib.sha256(self.values.numpy().data).hexdigest(),)


class StoredWeight(Weight):
    """A tensor in a checkpoint. In a dry run from a config alone, it has a shape but no data."""

    def __init__(
        self, name: str, shape: tuple[int, ...], tensor: StoredTensor | None, file_digest: Callable[[Path], str]
    ) -> None:
        self.name = name
        self.shape = shape or (1,)
        self.tensor = tensor
        self.file_digest = file_digest
        self._stamp = file_stamp(tensor.path) if tensor else None

    def read_rows(self, start: int, stop: int) -> Tensor:
        try:
            rows = torch.atleast_1d(self.read_stored(start, stop)).float()
        finally:
            self.check_unchanged()
        # Summing is the fast check. A sum can also overflow, so the elements are checked before raising.
        if not math.isfinite(rows.sum()) and not rows.isfinite().all():
            raise InputError(
                f"Tensor {self._stored.name} in {self._stored.path.name} holds NaN or infinity. "
                "The checkpoint is damaged: download or save it again."
            )
        return rows

    def read_stored(self, start: int, stop: int) -> Tensor:
        return self._stored.read(start, stop)

    def check_unchanged(self) -> None:
        if self._stamp:
            check_unchanged(self._stored.path, self._stamp)

    def identity(self) -> tuple[Any, ...]:
        return self.file_digest(self._stored.path), self._stored.name

    @property
    def _stored(self) -> StoredTensor:
        if self.tensor is None:
            raise InputError(f"A pass read {self.name}, which a dry run from a config alone does not have.")
        return self.tensor
