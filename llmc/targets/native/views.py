"""Strided views of one token's values. With them, slices, transposes and most reshapes cost no op."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product

from llmc.targets.native.format import LANES, Space, round_up

Dims = tuple[int, ...]

_LOOPS = 3  # that an elementwise op runs


@dataclass(eq=False)
class Buffer:
    """Floats for each token of a step, or a constant in the file."""

    size: int
    space: Space = Space.STEP
    base: int = 0  # floats for each token from the start of the step's buffer, or bytes from the first weight

    @property
    def stride(self) -> int:
        """Rows that are a multiple of 1 KiB apart would all compete for a few sets of the processor's cache."""
        padded = round_up(self.size, LANES)
        return padded if padded % 256 else padded + LANES


@dataclass(frozen=True)
class View:
    buffer: Buffer
    shape: Dims
    steps: Dims
    offset: int = 0

    @classmethod
    def whole(cls, buffer: Buffer, shape: Dims) -> View:
        return cls(buffer, shape, _dense_steps(shape))

    @property
    def extent(self) -> int:
        return 1 + sum((size - 1) * step for size, step in zip(self.shape, self.steps, strict=True))

    @property
    def is_dense(self) -> bool:
        axes = zip(self.shape, self.steps, _dense_steps(self.shape), strict=True)
        return all(size == 1 or step == dense for size, step, dense in axes)

    @property
    def is_whole(self) -> bool:
        return self.is_dense and self.extent == self.buffer.size

    @property
    def has_dense_rows(self) -> bool:
        return next((step for size, step in zip(self.shape[::-1], self.steps[::-1], strict=True) if size > 1), 1) == 1

    def reshaped(self, shape: Dims) -> View:
        """Only a dense view can be reshaped."""
        return replace(self, shape=shape, steps=_dense_steps(shape))

    def sliced(self, axis: int, start: int, stop: int) -> View:
        shape = (*self.shape[:axis], stop - start, *self.shape[axis + 1 :])
        return replace(self, shape=shape, offset=self.offset + start * self.steps[axis])

    def transposed(self, order: Sequence[int]) -> View:
        return replace(self, shape=tuple(self.shape[x] for x in order), steps=tuple(self.steps[x] for x in order))

    def broadcast(self, shape: Dims) -> View:
        steps = tuple(step if size > 1 else 0 for size, step in zip(self.shape, self.steps, strict=True))
        return replace(self, shape=shape, steps=steps)


def _dense_steps(shape: Dims) -> Dims:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def in_three_loops(views: Sequence[View]) -> Iterator[list[View]]:
    """Yields parts of these views of one shape, each with three axes. It merges neighbouring axes where it can."""
    axes: list[tuple[int, Dims]] = []
    for size, steps in zip(views[0].shape, zip(*(view.steps for view in views), strict=True), strict=True):
        if size > 1 and axes and all(outer == size * inner for outer, inner in zip(axes[-1][1], steps, strict=True)):
            axes[-1] = (axes[-1][0] * size, steps)
        elif size > 1:
            axes.append((size, steps))
    axes = [(1, (1,) * len(views))] * max(_LOOPS - len(axes), 0) + axes
    unrolled, looped = axes[:-_LOOPS], axes[-_LOOPS:]
    shape = tuple(size for size, _ in looped)
    for place in product(*(range(size) for size, _ in unrolled)):
        yield [
            View(
                view.buffer,
                shape,
                tuple(steps[number] for _, steps in looped),
                view.offset + sum(index * steps[number] for index, (_, steps) in zip(place, unrolled, strict=True)),
            )
            for number, view in enumerate(views)
        ]
