"""Static shapes, spelled `NtMc`: N tokens a step, with a cache of M tokens."""

from __future__ import annotations

import re
from dataclasses import dataclass

from llmc.errors import InputError

MAX_TOKENS = 16_384
MAX_CACHE = 1_048_576
MAX_DRAFT_STEP = 16  # checking a draft in a wider step costs more than the draft can save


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
