"""Decodes a reply a token at a time."""

from __future__ import annotations

from collections.abc import Sequence

from llmc.runtime.text.tokenizer import BROKEN, BYTE_TOKEN, Tokenizer


class Detokenizer:
    """Decodes tokens incrementally. Its results, joined, equal the decoding of all the tokens at once.

    `after` holds the tokens that the reply continues. SentencePiece decoders drop the space before a text's first word,
    and a continuation must keep it.
    """

    def __init__(self, tokenizer: Tokenizer, after: Sequence[int] = (), special_tokens: bool = False) -> None:
        self._tokenizer = tokenizer
        self._special_tokens = special_tokens
        self._context = self._stand_in(after)  # the tokens last written
        self.waiting: list[int] = []  # tokens whose text is not settled yet

    def push(self, token_id: int) -> str:
        spelling = self._spelling(token_id)
        if spelling is None:
            return ""
        self.waiting.append(token_id)
        # A run of byte tokens decodes as a whole: one bad byte at its end changes all of it.
        if BYTE_TOKEN.fullmatch(spelling):
            return ""
        text = self._decode(self._context + self.waiting)
        return "" if text.endswith(BROKEN) else self._settle(text)

    def flush(self) -> str:
        return self._settle(self._decode(self._context + self.waiting)) if self.waiting else ""

    def flush_if_whole(self) -> str:
        """Returns the waiting text, unless it ends inside a character."""
        return "" if self._decode(self._context + self.waiting).endswith(BROKEN) else self.flush()

    def _decode(self, ids: Sequence[int]) -> str:
        return self._tokenizer.decode(ids, self._special_tokens)

    def _spelling(self, token_id: int) -> str | None:
        """Returns None for a token that decoding skips."""
        spelling = self._tokenizer.spelling(token_id)
        return (self._decode([token_id]) or None) if spelling is None and self._special_tokens else spelling

    def _settle(self, text: str) -> str:
        written = len(self._decode(self._context))
        self._context, self.waiting = self.waiting, []
        return text[written:]

    def _stand_in(self, prompt: Sequence[int]) -> list[int]:
        """Returns one token as decoding context for the reply: the prompt's last that decodes to whole characters."""
        if all(self._spelling(token) is None for token in prompt):
            return []
        for token in reversed([*self._tokenizer.encode("a", special_tokens=False), *prompt]):
            spelling = self._spelling(token)
            if spelling and not BYTE_TOKEN.fullmatch(spelling) and BROKEN not in self._decode([token]):
                return [token]
        return []
