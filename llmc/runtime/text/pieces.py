"""Turns new tokens into pieces of text, holding back an incomplete character or a possible start of a stop string."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from llmc.runtime.text.detokenizer import Detokenizer
from llmc.runtime.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class Piece:
    """One new token. Its text is empty when it ends in the middle of a character, which a later piece then carries."""

    id: int
    text: str


class PieceWriter:
    """Emits a reply's pieces up to a stop string, which it looks for both with and without the special tokens."""

    def __init__(self, tokenizer: Tokenizer | None, stop_strings: Sequence[str], after: Sequence[int] = ()) -> None:
        self._tokenizer = tokenizer
        self._detokenizer = Detokenizer(tokenizer, after) if tokenizer else None
        self._stop_strings = stop_strings
        self._held: list[tuple[Piece, str]] = []  # each with its spelling, if it is a special token
        self.stopped = False

    def push(self, token_id: int) -> list[Piece]:
        """Adds a token, and returns the pieces that can no longer change."""
        if self._tokenizer is None or self._detokenizer is None:
            return [Piece(token_id, "")]
        if self._stop_strings and self._tokenizer.spelling(token_id) is None:
            spelled = self._tokenizer.decode([token_id], special_tokens=True)
            self._held.append((Piece(token_id, self._detokenizer.flush()), spelled))
        else:
            self._held.append((Piece(token_id, self._detokenizer.push(token_id)), ""))
        if self._cut_at_stop():
            return self._release(len(self._held))
        # While a character is incomplete, hold the last piece, so that `finish` can add the leftover bytes to it.
        ready = len(self._held) - bool(self._detokenizer.waiting)
        return self._release(min(ready, *map(self._before_open_match, self._views())))

    def finish(self) -> list[Piece]:
        if self._detokenizer and self._held:
            last, spelled = self._held.pop()
            self._held.append((Piece(last.id, last.text + self._detokenizer.flush()), spelled))
            self._cut_at_stop()
        return self._release(len(self._held))

    def _release(self, count: int) -> list[Piece]:
        ready, self._held = self._held[:count], self._held[count:]
        return [piece for piece, _ in ready]

    def _views(self) -> tuple[list[str], list[str]]:
        """Returns the held pieces' texts, without and with the special tokens."""
        return [piece.text for piece, _ in self._held], [piece.text + spelled for piece, spelled in self._held]

    def _before_open_match(self, texts: list[str]) -> int:
        """Returns how many pieces come entirely before a suffix of the text that could begin a stop string."""
        text = "".join(texts)
        for start in range(len(text) if self._stop_strings else 0):
            if any(stop.startswith(text[start:]) for stop in self._stop_strings):
                return _locate(texts, start)[0]
        return len(texts)

    def _cut_at_stop(self) -> bool:
        found = [
            _locate(texts, start)
            for texts in self._views()
            for stop in self._stop_strings
            if (start := "".join(texts).find(stop)) >= 0
        ]
        if found:
            self.stopped = True
            index, offset = min(found)
            last = self._held[index][0]
            self._held = self._held[:index]
            if text := last.text[:offset]:
                self._held.append((Piece(last.id, text), ""))
            while self._held and not (self._held[-1][0].text or self._held[-1][1]):  # the stop string's first bytes
                self._held.pop()
        return self.stopped


def _locate(texts: list[str], position: int) -> tuple[int, int]:
    """Returns which of the texts holds this character of their concatenation, and where."""
    index = 0
    while position >= len(texts[index]):
        position -= len(texts[index])
        index += 1
    return index, position
