"""Turns any kind of prompt into validated token ids, and rejects an overlong one before encoding all of it."""

from __future__ import annotations

import reprlib
from collections.abc import Iterable, Mapping, Sequence, Sized
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, TypeGuard

import numpy as np

from llmc.errors import InputError
from llmc.runtime.text import ChatOptions, Messages, Tokenizer
from llmc.runtime.text.messages import PromptTooLongError
from llmc.runtime.windows import check_fits
from llmc.shapes import Shape, largest_cache

TokenIds = Sequence[int] | np.ndarray
Prompt = str | TokenIds | Messages

# A template may omit messages, so their count alone rejects a chat only far beyond any real conversation's length.
MANY_MESSAGES = 10_000


class Encoded(NamedTuple):
    ids: list[int]
    text: str  # empty for a prompt that was given as ids


def is_chat(prompt: Prompt) -> TypeGuard[Messages]:
    return isinstance(prompt, list | tuple) and bool(prompt) and isinstance(prompt[0], Mapping)


class PromptEncoder:
    def __init__(self, folder: Path, vocab_size: int) -> None:
        self._folder = folder
        self._vocab_size = vocab_size
        self.tokenizer = Tokenizer(folder) if Tokenizer.exists(folder) else None

    def encode(
        self, prompt: Prompt, chat: ChatOptions, shapes: Sequence[Shape] | None = None, opens_reply: bool = True
    ) -> Encoded:
        """With `shapes`, it raises if the prompt exceeds their largest KV cache."""
        if chat.given and not is_chat(prompt):
            raise InputError(f"The chat template applies {chat.given[0]}. Give the prompt as a list of messages.")
        if isinstance(prompt, str):
            self._check_text_length(prompt, shapes)
            return Encoded(self.check_ids(self.require_tokenizer().encode_prompt(prompt), shapes), prompt)
        if is_chat(prompt):
            if shapes and len(prompt) > max(largest_cache(shapes), MANY_MESSAGES):
                raise _too_long(f"{len(prompt):,} messages", shapes)
            text = self.require_tokenizer().template_for(chat).render(prompt, opens_reply, chat)
            self._check_text_length(text, shapes)
            return Encoded(self.check_ids(self.require_tokenizer().encode(text, special_tokens=False), shapes), text)
        return Encoded(self.check_ids(prompt, shapes), "")

    def next_turn(self, messages: Messages, chat: ChatOptions, answered: bool = False) -> list[int]:
        """Returns the ids of the chat up to the user's next message, or none if its template refuses that."""
        reply = [] if answered or chat.continued_field else [{"role": "assistant", "content": "."}]
        try:
            following = [*messages, *reply, {"role": "user", "content": "?"}]
            return self.encode(following, replace(chat, continue_final_message=False)).ids
        except InputError:
            return []

    def check_ids(self, given: Any, shapes: Sequence[Shape] | None = None, may_be_empty: bool = False) -> list[int]:
        dimensions = getattr(given, "ndim", 1)
        if isinstance(given, str | bytes | Mapping) or not isinstance(given, Iterable) or dimensions != 1:
            kind = type(given).__name__ if dimensions == 1 else f"an array of {dimensions} dimensions"
            raise InputError(f"Expected a flat list of token ids, not {kind}.")
        if shapes and isinstance(given, Sized):
            _check_count(len(given), shapes)
        ids = (
            given.tolist()
            if hasattr(given, "tolist")
            else list(islice(given, largest_cache(shapes) + 1 if shapes else None))
        )
        if shapes and len(ids) > largest_cache(shapes):  # an iterator, which may never end
            raise _too_long(f"more than {largest_cache(shapes)} tokens", shapes)
        if not ids and not may_be_empty:
            raise InputError("The prompt is empty. Give at least one token.")
        for token in ids:
            if not isinstance(token, int | np.integer) or isinstance(token, bool) or not 0 <= token < self._vocab_size:
                raise InputError(
                    f"{reprlib.repr(token):.60} is not a token id of this model. "
                    f"Give a flat list of whole numbers from 0 to {self._vocab_size - 1}."
                )
        return [int(token) for token in ids]

    def require_tokenizer(self) -> Tokenizer:
        if self.tokenizer is None:
            raise InputError(
                f"{self._folder} has no tokenizer, so it takes no text. "
                "Give token ids from Python, or export from a folder that holds the tokenizer's files."
            )
        return self.tokenizer

    def _check_text_length(self, text: str, shapes: Sequence[Shape] | None) -> None:
        if shapes and self.require_tokenizer().surely_exceeds(text, largest_cache(shapes)):
            raise _too_long(f"more than {largest_cache(shapes)} tokens ({len(text):,} characters)", shapes)


def _check_count(tokens: int, shapes: Sequence[Shape]) -> None:
    try:
        check_fits(shapes, tokens)
    except InputError as error:
        raise PromptTooLongError(str(error)) from None


def _too_long(size: str, shapes: Sequence[Shape]) -> PromptTooLongError:
    return PromptTooLongError(
        f"The prompt has {size}, and this bundle's cache holds {largest_cache(shapes)} tokens. "
        "Shorten it, or export with a larger cache (--shapes)."
    )
