"""Decodes a reply a token at a time."""

from __future__ import annotations

import re
from collections.abc import Sequence

from llmc.runtime.text.tokenizer import Tokenizer

_BYTE_TOKEN = re.compile(r"<0x[0-9A-Fa-f]{2}>")
_BROKEN = "\N{REPLACEMENT CHARACTER}"


class Detokenizer:
    """Decodes tokens incrementally. Its results, joined, equal the decoding of all the tokens at once.

    `after` holds the tokens that the reply continues. SentencePiece decoders drop the space before a text's first word,
    and a continuation must keep it.
    """

    def __init__(self, tokenizer: Tokenizer, after: Sequence[int] = ()) -> None:
        self._tokenizer = tokenizer
        self._context = self._stand_in(after)  # the tokens last written
        self.waiting: list[int] = []  # tokens whose text is not settled yet

    def push(self, token_id: int) -> str:
        spelling = self._tokenizer.spelling(token_id)
        if spelling is None:
            return ""
        self.waiting.append(token_id)
        # A run of byte tokens decodes as a whole: one bad byte at its end changes all of it.
        if _BYTE_TOKEN.fullmatch(spelling):
            return ""
        text = self._tokenizer.decode(self._context + self.waiting)
        return "" if text.endswith(_BROKEN) else self._settle(text)

    def flush(self) -> str:
        return self._settle(self._tokenizer.decode(self._context + self.waiting)) if self.waiting else ""

    def _settle(self, text: str) -> str:
        written = len(self._tokenizer.decode(self._context))
        self._context, self.waiting = self.waiting, []
        return text[written:]

    def _stand_in(self, prompt: Sequence[int]) -> list[int]:
        """Returns one token as decoding context for the reply: the prompt's last that decodes to whole characters."""
        if all(self._tokenizer.spelling(token) is None for token in prompt):
            return []
        for token in reversed([*self._tokenizer.encode("a", special_tokens=False), *prompt]):
            spelling = self._tokenizer.spelling(token)
            if spelling and not _BYTE_TOKEN.fullmatch(spelling) and _BROKEN not in self._tokenizer.decode([token]):
                return [token]
        return []
