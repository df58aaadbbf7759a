"""The arguments that an op's shape rule and its reference evaluation receive."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple, Protocol

from torch import Tensor

from llmc.compiler.weights import Weight

Dims = tuple[int, ...]
DType = Literal["float", "int"]  # the interpreter holds them as float32 and int64
REQUIRED = object()  # in place of an attribute's default


class Signature(NamedTuple):
    inputs: Sequence[Dims]
    attrs: Mapping[str, Any]
    weights: Mapping[str, Weight]
    dtypes: Sequence[DType]  # of the inputs


class Step(Protocol):
    """What an op's evaluation receives: the lengths and positions of the packed sequences, and access to weights."""

    lengths: Sequence[int]
    positions: Tensor

    @property
    def sequence_lengths(self) -> Tensor: ...  # for each token, the length of its whole sequence
    def read(self, weight: Weight) -> Tensor: ...
    def lookup(self, weight: Weight, rows: Tensor) -> Tensor: ...
    def project(self, x: Tensor, weight: Weight) -> Tensor: ...
    def project_rows(self, x: Tensor, weight: Weight, start: int, stop: int) -> Tensor: ...


def expect(condition: bool, problem: str) -> None:
    if not condition:
        raise ValueError(problem)


def resized(shape: Dims, axis: int, size: int) -> Dims:
    expect(0 <= axis < len(shape), f"{shape} has no axis {axis}")
    return (*shape[:axis], size, *shape[axis + 1 :])
