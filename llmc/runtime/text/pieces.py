"""Turns new tokens into pieces of text, holding back what may yet become a stop string or a whole character."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from llmc.runtime.text.tokenizer import Detokenizer, Tokenizer


@dataclass(frozen=True)
class Piece:
    """One new token. Its text is empty when it ends in the middle of a character, which a later piece then carries."""

    id: int
    text: str


class PieceWriter:
    def __init__(self, tokenizer: Tokenizer | None, stop_strings: Sequence[str]) -> None:
        self._detokenizer = Detokenizer(tokenizer) if tokenizer else None
        self._stop_strings = stop_strings
        self._held: list[Piece] = []
        self.stopped = False

    def push(self, token_id: int) -> list[Piece]:
        """The pieces that are settled, now that this token is known."""
        if self._detokenizer is None:
            return [Piece(token_id, "")]
        self._held.append(Piece(token_id, self._detokenizer.push(token_id)))
        # The last piece stays while a character is open, to carry the remains if the reply ends here.
        ready = len(self._held) - bool(self._detokenizer.waiting)
        if self._stop_strings:
            text = "".join(piece.text for piece in self._held)
            if self._cut_at_stop(text):
                return self._release(len(self._held))
            ready = min(ready, self._pieces_within(len(text) - self._open_match(text)))
        return self._release(ready)

    def finish(self) -> list[Piece]:
        if self._detokenizer and self._held:
            last = self._held.pop()
            self._held.append(Piece(last.id, last.text + self._detokenizer.flush()))
            self._cut_at_stop("".join(piece.text for piece in self._held))
        return self._release(len(self._held))

    def _release(self, count: int) -> list[Piece]:
        ready, self._held = self._held[:count], self._held[count:]
        return ready

    def _pieces_within(self, characters: int) -> int:
        for index, piece in enumerate(self._held):
            characters -= len(piece.text)
            if characters < 0:
                return index
        return len(self._held)

    def _open_match(self, text: str) -> int:
        """The length of the longest end of `text` that begins a stop string."""
        for start in range(len(text)):
            if any(stop.startswith(text[start:]) for stop in self._stop_strings):
                return len(text) - start
        return 0

    def _cut_at_stop(self, text: str) -> bool:
        found = [index for stop in self._stop_strings if (index := text.find(stop)) >= 0]
        if found:
            self.stopped = True
            left, kept = min(found), []
            for piece in self._held:
                if left > 0:
                    kept.append(Piece(piece.id, piece.text[:left]))
                left -= len(piece.text)
            self._held = kept
        return self.stopped
