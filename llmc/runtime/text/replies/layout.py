"""Describes how a model marks the parts of its replies."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import regex

from llmc.errors import InputError

Part = Literal["content", "reasoning", "tool_calls", "ignored"]
Pattern: TypeAlias = "regex.Pattern[str]"
Match: TypeAlias = "regex.Match[str]"

# Takes a region's text and its markers' named groups. Returns a call or a list of calls, or raises ValueError.
CallReader = Callable[[str, Mapping[str, str]], Any]

MATCH_SECONDS = 2.0  # a model's own patterns are untrusted, and could backtrack for ever


@dataclass(frozen=True)
class Region:
    """The text between two markers. Without `close`, it lasts until the reply ends."""

    part: Part
    open: Pattern | None = None
    close: Pattern | None = None
    read: CallReader | None = None
    leading: bool = False  # it opens only where the answer has not begun
    strip: bool = False
    joiner: str = ""  # goes between its text and that of an earlier region of the same part
    closing_text: str | None = None  # one text that `close` matches, for a grammar to wait for


@dataclass(frozen=True)
class Layout:
    regions: tuple[Region, ...] = ()
    outside: Region = Region("content")  # what the text between the regions is


def compile_pattern(source: str) -> Pattern:
    return regex.compile(source, regex.DOTALL)


def too_slow() -> InputError:
    return InputError(
        f"A pattern in the model's response_template ran for more than {MATCH_SECONDS:.0f} seconds. "
        "Correct it in tokenizer_config.json, and export again."
    )
