"""The tokens and steps of the closing check."""

from __future__ import annotations

import random
from collections.abc import Sequence
from itertools import cycle, groupby, islice
from pathlib import Path

from llmc.runtime.bundle import Bundle
from llmc.runtime.text import Tokenizer
from llmc.runtime.windows import Window, plan_windows
from llmc.shapes import Shape

SAMPLE = Path(__file__).with_name("sample.txt")

MOST_TOKENS = 320
_FEWEST_PROMPT_TOKENS = 48
_PAST_THE_EDGE = 16
_OTHER_SHAPE_TOKENS = 4


def sample_ids(bundle: Bundle, count: int) -> list[int]:
    """Returns the first `count` ids of the shipped text, or seeded random ids if the bundle cannot encode it."""
    vocabulary = bundle.manifest.model.vocab_size
    if Tokenizer.exists(bundle.path):
        ids = [token for token in Tokenizer(bundle.path).encode(SAMPLE.read_text("utf-8")) if token < vocabulary]
        if ids:
            return list(islice(cycle(ids), count))
    return random.Random(0).choices(range(vocabulary), k=count)


def plan_probe(shapes: Sequence[Shape], max_tokens: int | None = None) -> list[Window]:
    """Returns the probe's steps: at least two in the widest shape, and a few tokens in every other that has room.

    Each shape's steps are consecutive, so that its graph is loaded once.
    """
    most = max(2, min(max_tokens or MOST_TOKENS, MOST_TOKENS))
    ordered = sorted(shapes, key=lambda shape: (shape.cache, -shape.tokens))
    widest = max(ordered, key=lambda shape: shape.tokens)
    windows: list[Window] = []
    start = 0
    for index, shape in enumerate(ordered):
        later = ordered[index + 1 :]
        rivals = sum(other.cache == shape.cache for other in later)
        room = min(most, shape.cache) - start
        fair = min(_fair_share(most - start, len(later)), _fair_share(shape.cache - start, rivals))
        wanted = max(shape.tokens + _PAST_THE_EDGE, _FEWEST_PROMPT_TOKENS) if shape == widest else _OTHER_SHAPE_TOKENS
        count = min(wanted, max(fair, 1), room)
        # If the prompt would fit in one step, split it, so that a second step reads the KV cache.
        step = count - count // 4 if shape == widest and count <= shape.tokens else shape.tokens
        end = start + count
        while start < end:
            first, stop = min(start, shape.cache - shape.tokens), min(start + step, end)
            windows.append(Window(shape, first, stop - first, start - first))
            start = stop
    return windows


def _fair_share(tokens: int, others: int) -> int:
    """Returns how many of `tokens` one shape may take, leaving some for the `others` shapes after it."""
    return max(tokens - _OTHER_SHAPE_TOKENS * others, tokens // (others + 1))


def plan_late_probe(windows: Sequence[Window], tokens: int) -> tuple[list[Window], int]:
    """Returns steps for about `tokens` more tokens, and how many positions to skip so that they end the KV cache.

    They use the shape of the last of `windows`, which has the largest cache and is still loaded.
    """
    shape, start = windows[-1].shape, windows[-1].end
    end = min(start + -(-tokens // shape.tokens) * shape.tokens, shape.cache)
    return plan_windows([shape], start, min(end, start + MOST_TOKENS)), shape.cache - end


def new_tokens(windows: Sequence[Window]) -> list[tuple[int, int]]:
    return [(window.start + window.skip, window.end) for window in windows]


def phases(windows: Sequence[Window]) -> dict[str, slice]:
    """Returns the token range of each phase, which is judged separately: the first window, then each shape."""
    found = {}
    for (shape, cached), steps in groupby(windows, lambda window: (window.shape, window.start + window.skip > 0)):
        ranges = new_tokens(list(steps))
        found[f"{shape}, {'reading the cache' if cached else 'first window'}"] = slice(ranges[0][0], ranges[-1][1])
    return found
