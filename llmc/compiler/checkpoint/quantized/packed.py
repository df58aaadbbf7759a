"""A matrix that a checkpoint stores as several tensors, such as integers and their scales."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from llmc.compiler.checkpoint.stored_tensor import StoredTensor
from llmc.errors import InputError, UnsupportedError

FLOATS = (torch.float16, torch.bfloat16, torch.float32)


@dataclass(frozen=True, kw_only=True)
class PackedTensor(StoredTensor, ABC):
    """`read` decodes it to float32. A matrix is always [outputs, inputs]."""

    parts: Mapping[str, StoredTensor]  # by role; "codes" holds a code for each element

    @classmethod
    def of(cls, name: str, shape: tuple[int, ...], parts: Mapping[str, StoredTensor | None], **details: Any) -> Self:
        present = {role: part for role, part in parts.items() if part is not None}
        return cls(name, present["codes"].path, shape, torch.float32, 0, parts=present, **details)

    def read(self, start: int = 0, stop: int | None = None) -> Tensor:
        rows = range(self.shape[0])[start:stop]
        return self.decode(rows.start, rows.stop)

    @abstractmethod
    def decode(self, start: int, stop: int) -> Tensor: ...


@dataclass(frozen=True, kw_only=True)
class IntegerTensor(PackedTensor):
    """Each value is (integer - zero point) * scale. The parts are "codes", "scales", "zero_points" and "groups"."""

    bits: int
    group_size: int | None  # None means one scale per row
    symmetric: bool  # every zero point is 0
    signed_scales: bool = False
    reordered: bool = False  # activation order: a group's columns are not adjacent

    @abstractmethod
    def integers(self, start: int, stop: int) -> Tensor:
        """Returns signed int8 [rows, columns]."""

    @abstractmethod
    def zero_points(self, start: int, stop: int) -> Tensor:
        """Returns signed int8 [rows, groups]. Call it only if the tensor has that part."""

    def scales(self, start: int, stop: int) -> Tensor:
        return self.parts["scales"].read(start, stop).float()

    def groups(self) -> Tensor:
        """Returns the group of each column."""
        adjacent = torch.arange(self.shape[1]) // (self.group_size or self.shape[1])
        if "groups" not in self.parts:
            return adjacent
        groups = self.parts["groups"].read().long()
        if not torch.equal(groups.sort().values if self.reordered else groups, adjacent):
            raise self.contradiction(f"{self.parts['groups'].name} does not give the groups that config.json declares")
        return groups

    def decode(self, start: int, stop: int) -> Tensor:
        groups, values = self.groups(), self.integers(start, stop).float()
        if "zero_points" in self.parts:
            values -= self.checked_zero_points(start, stop).index_select(1, groups)
        return values.mul_(self.scales(start, stop).index_select(1, groups))

    def checked_zero_points(self, start: int, stop: int) -> Tensor:
        points = self.zero_points(start, stop)
        if self.symmetric and points.any():
            raise self.contradiction(
                f"config.json declares symmetric weights, and {self.parts['zero_points'].name} is not the grid's middle"
            )
        return points

    def contradiction(self, what: str) -> InputError:
        return InputError(f"{self.path.name}: {what}. Use the config that these weights were saved with.")


def nibbles(packed: Tensor) -> Tensor:
    """Returns each 4-bit field of the last axis as a uint8, the lowest first."""
    data = packed.flatten().view(torch.uint8).view(*packed.shape[:-1], -1)
    return torch.stack([data & 0x0F, data >> 4], -1).flatten(-2)


def signed_fields(words: Tensor, bits: int) -> Tensor:
    """Unpacks the last axis of unsigned fields, and centres them on zero."""
    fields = nibbles(words) if bits == 4 else words.flatten().view(torch.uint8).view(*words.shape[:-1], -1)
    return (fields - 2 ** (bits - 1)).view(torch.int8)


def transposed(tensor: StoredTensor) -> StoredTensor:
    return replace(tensor, shape=tensor.shape[::-1], strides=(tensor.strides or (tensor.shape[1], 1))[::-1])


class NotDownloaded(Exception):
    """A matrix's layout depends on values in a file that is still on the hub."""


class Parts:
    """Finds a matrix's tensors, whose names all start with `stem`."""

    def __init__(self, tensors: Mapping[str, StoredTensor], stem: str) -> None:
        self._tensors, self.stem = tensors, stem

    def __contains__(self, suffix: str) -> bool:
        return self.stem + suffix in self._tensors

    def optional(self, suffix: str, dtypes: Collection[torch.dtype], *shape: int | None) -> StoredTensor | None:
        return self.take(suffix, dtypes, *shape) if suffix in self else None

    def take(self, suffix: str, dtypes: Collection[torch.dtype], *shape: int | None) -> StoredTensor:
        """Returns a tensor after checking its type, and its shape if one is given. None allows any size."""
        if suffix not in self:
            raise InputError(f"The quantized tensor {self.stem}{suffix} is missing. Check that the download is whole.")
        tensor = self._tensors[self.stem + suffix]
        fits = len(shape) == len(tensor.shape) and all(a in (None, b) for a, b in zip(shape, tensor.shape, strict=True))
        if tensor.dtype not in dtypes or 0 in tensor.shape or (shape and not fits):
            raise self.misfit(tensor)
        return tensor

    def misfit(self, tensor: StoredTensor) -> UnsupportedError:
        return UnsupportedError(
            f"Tensor {tensor.name} is {tensor.dtype} {list(tensor.shape)}, which does not fit the quantization that "
            "the config declares. Use the config that these weights were saved with, or export the float model."
        )

    def read(self, tensor: StoredTensor) -> Tensor:
        if not tensor.path.exists():
            raise NotDownloaded
        return tensor.read()


@dataclass(frozen=True)
class Scheme:
    """How a checkpoint is quantized."""

    name: str
    has_integers: bool  # else its values are small floats or table entries, which no target holds
    # Returns the packed matrix whose codes are this tensor, or None for any other tensor.
    assemble: Callable[[StoredTensor, Mapping[str, StoredTensor]], PackedTensor | None]
    rounds_activations: bool = False


def refusal(what: str) -> UnsupportedError:
    return UnsupportedError(
        f"llmc cannot read {what}. docs/quantized-checkpoints.md lists the schemes that it reads. "
        "Export one of those, or the float model that this one was made from."
    )


def setting(settings: Mapping[str, Any], key: str, known: Collection[Any], default: Any, scheme: str) -> Any:
    """Returns a setting of the quantization config, and refuses a value that is not `known`."""
    value = default if settings.get(key) is None else settings[key]
    value = value.lower() if isinstance(value, str) else value
    if value not in list(known):
        raise refusal(f"{scheme} weights with {key} {value!r:.60}")
    return value


def group_size_of(columns: int, groups: int, declared: Collection[Any]) -> int | None:
    """Returns the declared size that gives this many groups, or else the size that divides evenly, or else 0."""
    if groups == 1:
        return None
    sizes = [size for size in declared if type(size) is int and size > 0 and -(-columns // size) == groups]
    return sizes[0] if sizes else 0 if columns % groups else columns // groups
