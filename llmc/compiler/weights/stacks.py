"""Lazy views of a stack of experts' matrices, which read a few experts at a time."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from llmc.compiler.code_identity import code_identity
from llmc.compiler.weights.base import TILE_ELEMENTS, Weight
from llmc.compiler.weights.quantized import QuantizedTile, QuantizedWeight


class StackedWeight(Weight):
    """Weights of one shape, stacked along a new first axis."""

    def __init__(self, *sources: Weight) -> None:
        self.sources, self.shape, self.name = sources, (len(sources), *sources[0].shape), sources[0].name

    def read_rows(self, start: int, stop: int) -> Tensor:
        return torch.stack([source.read() for source in self.sources[start:stop]])

    def identity(self) -> tuple[Any, ...]:
        return tuple(source.key for source in self.sources)


class _ByExpert(Weight):
    """A weight whose rows come in one block for each expert, made from the same expert's block of `source`."""

    source: Weight
    experts: int

    @property
    def tile_rows(self) -> int:
        return self.rows // self.experts * max(1, TILE_ELEMENTS * self.experts // self.source.size)

    def _covering(self, start: int, stop: int) -> tuple[int, int, slice]:
        """Returns the source's rows for the experts that these rows touch, and where these rows lie in the result."""
        block, source_block = self.rows // self.experts, self.source.rows // self.experts
        first, last = start // block, -(-stop // block)
        return first * source_block, last * source_block, slice(start - first * block, stop - first * block)


class ExpertwiseWeight(_ByExpert):
    """Applies `function` lazily to each expert's rows of `source`, for transforms that mix rows."""

    def __init__(
        self, function: Callable[[Tensor], Tensor], source: Weight, experts: int, shape: tuple[int, ...] | None = None
    ) -> None:
        self.function, self.source, self.experts = function, source, experts
        self.shape, self.name = shape or source.shape, source.name

    def read_rows(self, start: int, stop: int) -> Tensor:
        first, last, wanted = self._covering(start, stop)
        blocks = self.source.read_rows(first, last).split(self.source.rows // self.experts)
        parts = [self.function(block).reshape(-1, *self.shape[1:]) for block in blocks]
        return (parts[0] if len(parts) == 1 else torch.cat(parts))[wanted].contiguous()

    def identity(self) -> tuple[Any, ...]:
        return code_identity(self.function), self.source.key, self.experts


class _Picked(_ByExpert):
    def __init__(self, source: Weight, experts: int, picks: Sequence[int]) -> None:
        self.source, self.experts, self.picks = source, experts, tuple(picks)
        self.shape, self.name, self.bits = (experts * len(picks), *source.shape[1:]), source.name, source.bits
        if isinstance(source, QuantizedWeight):
            self.grid = source.grid

    def _pick(self, rows: Tensor, wanted: slice) -> Tensor:
        blocks = rows.unflatten(0, (-1, self.source.rows // self.experts))
        return blocks[:, torch.tensor(self.picks)].flatten(0, 1)[wanted]

    def read_rows(self, start: int, stop: int) -> Tensor:
        first, last, wanted = self._covering(start, stop)
        return self._pick(self.source.read_rows(first, last), wanted)

    def identity(self) -> tuple[Any, ...]:
        return self.source.key, self.experts, self.picks


class _PickedQuantized(_Picked, QuantizedWeight):
    source: QuantizedWeight

    def read_quantized(self, start: int, stop: int) -> QuantizedTile:
        first, last, wanted = self._covering(start, stop)
        return QuantizedTile(*(self._pick(part, wanted) for part in self.source.read_quantized(first, last)))

    def read_zero_points(self, start: int, stop: int) -> Tensor:
        first, last, wanted = self._covering(start, stop)
        return self._pick(self.source.read_zero_points(first, last), wanted)


def pick_expert_rows(stack: Weight, experts: int, picks: Sequence[int]) -> Weight:
    """Returns the stack with these rows of each expert, in this order. A quantized weight stays quantized."""
    if tuple(picks) == tuple(range(stack.rows // experts)):
        return stack
    return (_PickedQuantized if isinstance(stack, QuantizedWeight) else _Picked)(stack, experts, picks)
