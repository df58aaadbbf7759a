"""Cuts a run of tokens into steps that the static shapes can take."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from llmc.errors import InputError
from llmc.shapes import MAX_CACHE, Shape, largest_cache

# The fixed cost of a step, in tokens' worth of arithmetic: it reads all the weights, however few tokens it takes.
STEP_COST = 8
# The cache size at which a static step's attention costs about as much as the rest of it.
_DOUBLING_CACHE = 4096


@dataclass(frozen=True)
class Window:
    """One step. It feeds the `count` tokens from position `start`, padded to `shape.tokens`.

    The first `skip` of them were fed before, so the new results are rows `skip` to `count`.
    """

    shape: Shape
    start: int
    count: int
    skip: int = 0

    @property
    def end(self) -> int:
        return self.start + self.count

    def take(self, sequence: Sequence[int] | np.ndarray) -> np.ndarray:
        """Returns this window's rows of a whole sequence, padded by repeating the last."""
        rows = np.asarray(sequence[self.start : self.end])
        if self.count == self.shape.tokens:
            return rows
        return rows[np.minimum(np.arange(self.shape.tokens), self.count - 1)]


def plan_windows(shapes: Sequence[Shape], start: int, total: int) -> list[Window]:
    """Returns the steps that feed positions `start` up to `total`, given a KV cache that holds the earlier ones."""
    check_fits(shapes, total)
    windows = []
    while start < total:
        shape = _cheapest_shape(shapes, start, total)
        # Padding must stay inside the cache too, so a late window moves back over tokens already fed.
        first = min(start, shape.cache - shape.tokens)
        windows.append(Window(shape, first, min(shape.tokens, total - first), start - first))
        start = windows[-1].end
    return windows


def cost_per_token(shape: Shape, wanted: int) -> float:
    """Returns the cost per useful token of one step of this shape, when `wanted` tokens remain to be fed."""
    return (STEP_COST + shape.tokens) * (1 + shape.cache / _DOUBLING_CACHE) / min(shape.tokens, wanted)


def check_fits(shapes: Sequence[Shape], tokens: int) -> None:
    """Raises if the prompt exceeds the largest KV cache."""
    context = largest_cache(shapes)
    if tokens <= context:
        return
    needed = 1 << tokens.bit_length()
    steps = sorted({shape.tokens for shape in shapes}, reverse=True)
    larger = ",".join(str(Shape(step, needed)) for step in steps)
    remedy = f"Shorten it, or export with --shapes {larger}." if needed <= MAX_CACHE else "Shorten it."
    raise InputError(f"The prompt has {tokens} tokens, and this bundle's cache holds {context}. {remedy}")


def _cheapest_shape(shapes: Sequence[Shape], start: int, total: int) -> Shape:
    return min(
        (shape for shape in shapes if shape.cache > start),
        key=lambda shape: cost_per_token(shape, min(total, shape.cache) - start),
    )
