"""Static shapes, written `NtMc`: N tokens per step, with a KV cache of M tokens."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass

from llmc.errors import InputError

MAX_TOKENS = 16_384
MAX_CACHE = 1_048_576
MAX_DRAFT_STEP = 16  # checking a draft in a wider step costs more than the draft can save
DEFAULT_STEP = 256

_SMALLEST_RUNG, _RUNG_RATIO = 1024, 4
_NARROWEST_PREFILL = 32
_MOST_SCORES = 2**21  # attention scores per head and step; this bounds a static graph's working memory


@dataclass(frozen=True, order=True)
class Shape:
    tokens: int
    cache: int

    def __str__(self) -> str:
        return f"{self.tokens}t{self.cache}c"

    @classmethod
    def parse(cls, text: str) -> Shape:
        match = re.fullmatch(r"([0-9]{1,18})t([0-9]{1,18})c", text.strip().lower())
        if not match:
            raise InputError(f"{text!r} is not a shape. Write tokens per step, then cache size: 256t1024c.")
        shape = cls(int(match[1]), int(match[2]))
        if not 1 <= shape.tokens <= shape.cache:
            raise InputError(f"Shape {shape} must take at least 1 token a step, and no more than its cache holds.")
        if shape.tokens > MAX_TOKENS or shape.cache > MAX_CACHE:
            raise InputError(f"Shape {shape} is over the limit of {MAX_TOKENS}t{MAX_CACHE}c. Choose a smaller one.")
        return shape


def largest_cache(shapes: Sequence[Shape]) -> int:
    return max(shape.cache for shape in shapes)


def flexible_step(shapes: Sequence[Shape]) -> int:
    """Returns the most tokens that a graph with a dynamic token count takes in one step."""
    widest = max(shape.tokens for shape in shapes)
    return widest if widest > 1 else DEFAULT_STEP


def flexible_limits(shapes: Sequence[Shape]) -> Shape:
    """Returns the widest step and the KV cache of a model that is written as one graph."""
    context = largest_cache(shapes)
    return Shape(min(flexible_step(shapes), context), context)


def shapes_for_context(context: int, ladder: bool) -> tuple[Shape, ...]:
    """Returns the prefill and decode shapes for a context of `context` tokens.

    `ladder` adds shapes with smaller KV caches, for targets where a step's cost grows with the size of the cache.
    """
    caches = [context]
    rung = _SMALLEST_RUNG
    while ladder and 2 * rung <= context:
        caches.insert(-1, rung)
        rung *= _RUNG_RATIO
    shapes = []
    for cache in caches:
        affordable = 1 << (_MOST_SCORES // cache).bit_length() - 1 if ladder else DEFAULT_STEP
        shapes += [Shape(min(cache, DEFAULT_STEP, max(affordable, _NARROWEST_PREFILL)), cache), Shape(1, cache)]
    return tuple(dict.fromkeys(shapes))
