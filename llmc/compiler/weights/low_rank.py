"""A low-rank change to a matrix, as LoRA stores it, and the matrix with such changes merged in."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from llmc.compiler.weights.base import Weight
from llmc.compiler.weights.views import TransposedWeight


class Factors(NamedTuple):
    """The change `up @ down` to a matrix [outputs, inputs]. LoRA's scale is part of the factors."""

    down: Weight  # LoRA's A: [rank, inputs]
    up: Weight  # LoRA's B: [outputs, rank]

    @property
    def rank(self) -> int:
        return self.down.rows

    def transposed(self) -> Factors:
        """Returns the same change to the transposed matrix."""
        return Factors(TransposedWeight(self.up), TransposedWeight(self.down))


class AdaptedWeight(Weight):
    """`base` plus low-rank changes, each from a first row on. It is a float weight, even if `base` is quantized."""

    def __init__(self, base: Weight, changes: Sequence[tuple[int, Factors]]) -> None:
        self.base, self.changes = base, tuple(changes)
        self.shape, self.name = base.shape, base.name

    @property
    def tile_rows(self) -> int:
        return self.base.tile_rows

    def read_rows(self, start: int, stop: int) -> Tensor:
        rows = self.base.read_rows(start, stop).clone()
        for first, (down, up) in self.changes:
            low, high = max(start, first), min(stop, first + up.rows)
            if low < high:
                rows[low - start : high - start].addmm_(up.read_rows(low - first, high - first), down.read())
        return rows

    def identity(self) -> tuple[Any, ...]:
        return self.base.key, [(first, down.key, up.key) for first, (down, up) in self.changes]
