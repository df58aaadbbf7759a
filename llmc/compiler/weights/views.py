"""Lazy transforms of other weights."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from llmc.compiler.code_identity import code_identity
from llmc.compiler.weights.base import Weight
from llmc.compiler.weights.quantized import QuantizedTile, QuantizedWeight
from llmc.errors import UnsupportedError

Span = tuple[Weight, int, int]


class _Spans(Weight):
    """Row ranges of other weights, one after another."""

    def __init__(self, spans: Sequence[Span]) -> None:
        first = spans[0][0]
        self.spans = tuple(spans)
        self.shape = (sum(stop - start for _, start, stop in spans), *first.shape[1:])
        self.name = first.name
        self.bits = first.bits
        if isinstance(first, QuantizedWeight):
            self.grid = first.grid

    @property
    def tile_rows(self) -> int:
        return max(source.tile_rows for source, _, _ in self.spans)

    def within(self, start: int, stop: int) -> Iterator[Span]:
        offset = 0
        for source, first, last in self.spans:
            low, high = max(start - offset, 0), min(stop - offset, last - first)
            if low < high:
                yield source, first + low, first + high
            offset += last - first

    def read_rows(self, start: int, stop: int) -> Tensor:
        return _joined([source.read_rows(low, high) for source, low, high in self.within(start, stop)])

    def identity(self) -> tuple[Any, ...]:
        return tuple((source.key, start, stop) for source, start, stop in self.spans)


class _QuantizedSpans(_Spans, QuantizedWeight):
    def read_quantized(self, start: int, stop: int) -> QuantizedTile:
        tiles = [source.read_quantized(low, high) for source, low, high in self._quantized_within(start, stop)]
        return QuantizedTile(_joined([tile.integers for tile in tiles]), _joined([tile.scales for tile in tiles]))

    def read_zero_points(self, start: int, stop: int) -> Tensor:
        return _joined(
            [source.read_zero_points(low, high) for source, low, high in self._quantized_within(start, stop)]
        )

    def _quantized_within(self, start: int, stop: int) -> list[tuple[QuantizedWeight, int, int]]:
        return [
            (source, low, high) for source, low, high in self.within(start, stop) if isinstance(source, QuantizedWeight)
        ]


def _joined(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)


def _from_spans(spans: Sequence[Span]) -> Weight:
    return _QuantizedSpans(spans) if isinstance(spans[0][0], QuantizedWeight) else _Spans(spans)


def slice_rows(weight: Weight, start: int, stop: int) -> Weight:
    """Returns a lazy slice of a weight's rows. A quantized weight stays quantized."""
    if (start, stop) == (0, weight.rows):
        return weight
    return _from_spans(list(weight.within(start, stop)) if isinstance(weight, _Spans) else [(weight, start, stop)])


def concat_rows(weights: Sequence[Weight]) -> Weight:
    """Returns the lazy row-wise concatenation of weights that have the same width and storage format."""
    if len({(weight.shape[1:], weight.storage) for weight in weights}) != 1:
        raise ValueError(f"cannot stack {list(weights)}: their widths or storage differ")
    return _from_spans([(weight, 0, weight.rows) for weight in weights])


def is_view(weight: Weight) -> bool:
    """Returns whether the weight is only a slice or concatenation of other weights' rows."""
    return isinstance(weight, _Spans)


def origin(weight: Weight) -> tuple[Weight, int]:
    """Returns the weight that this one is a slice of, and its first row there. Targets use it to find a tied head."""
    if isinstance(weight, _Spans) and len(weight.spans) == 1:
        return weight.spans[0][:2]
    return weight, 0


class HalfWeight(Weight):
    """Another weight, to be stored as float16."""

    bits = 16

    def __init__(self, source: Weight) -> None:
        self.source, self.shape, self.name = source, source.shape, source.name

    @property
    def tile_rows(self) -> int:
        return self.source.tile_rows

    def read_rows(self, start: int, stop: int) -> Tensor:
        rows = self.source.read_rows(start, stop).half().float()
        if not rows.sum().isfinite():
            raise UnsupportedError(f"{self.name} holds values beyond float16's range. Export with -p FP32.")
        return rows

    def identity(self) -> tuple[Any, ...]:
        return (self.source.key,)


class TransposedWeight(Weight):
    def __init__(self, source: Weight) -> None:
        self.source, self.shape, self.name = source, source.shape[::-1], source.name

    @property
    def tile_rows(self) -> int:
        return self.rows  # any tile costs a pass over the whole source

    def read_rows(self, start: int, stop: int) -> Tensor:
        rows = torch.empty(stop - start, self.shape[1])
        for first, last in self.source.tiles():
            rows[:, first:last] = self.source.read_rows(first, last)[:, start:stop].T
        return rows

    def identity(self) -> tuple[Any, ...]:
        return (self.source.key,)


class MappedWeight(Weight):
    """Applies `function(rows, *whole)` lazily to each row tile of `sources[0]`, so that a table of any size streams.

    The other `sources` are tiled alongside, and must have as many rows. The weights in `whole` are read entirely.
    """

    def __init__(
        self,
        function: Callable[..., Tensor],
        *sources: Weight,
        whole: Sequence[Weight] = (),
        shape: tuple[int, ...] | None = None,
    ) -> None:
        if len({source.rows for source in sources}) != 1:
            raise ValueError(f"weights mapped together need the same number of rows, not {list(sources)}")
        self.function, self.sources, self.whole = function, sources, tuple(whole)
        self.shape = shape or sources[0].shape
        self.name = sources[0].name

    @property
    def tile_rows(self) -> int:
        # A narrow source, such as a low-rank factor, would ask for far too many rows of a wide one.
        return max((source.size, source.tile_rows) for source in self.sources)[1]

    def read_rows(self, start: int, stop: int) -> Tensor:
        tiles = [source.read_rows(start, stop) for source in self.sources]
        rows = self.function(*tiles, *(weight.read() for weight in self.whole))
        return rows.float().reshape(stop - start, *self.shape[1:])

    def identity(self) -> tuple[Any, ...]:
        return code_identity(self.function), [weight.key for weight in (*self.sources, *self.whole)]


class ComputedWeight(Weight):
    """Applies `function(*sources)` lazily to whole weights, for transforms that mix rows."""

    def __init__(self, function: Callable[..., Tensor], *sources: Weight, shape: tuple[int, ...] | None = None) -> None:
        self.function, self.sources = function, sources
        self.shape = shape or sources[0].shape
        self.name = sources[0].name

    @property
    def tile_rows(self) -> int:
        return self.rows

    def read_rows(self, start: int, stop: int) -> Tensor:
        return self.function(*(source.read() for source in self.sources)).float().reshape(self.shape)[start:stop]

    def identity(self) -> tuple[Any, ...]:
        return code_identity(self.function), [source.key for source in self.sources]
