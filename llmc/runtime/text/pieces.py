"""Turns new tokens into pieces of text, holding back an incomplete character or a possible start of a stop string."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from llmc.runtime.text.detokenizer import Detokenizer
from llmc.runtime.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from llmc.runtime.text.replies.parser import Parts, ReplyParser


@dataclass(frozen=True)
class Piece:
    """One token. Its text is empty when it ends in the middle of a character, which a later piece then carries."""

    id: int
    text: str
    logprob: float | None = None
    top_logprobs: Mapping[int, float] | None = field(default=None, hash=False)  # by token id, the likeliest first
    # What the token adds to each part of the reply. Text that may begin a marker comes with a later piece.
    content: str = field(default="", compare=False)
    reasoning: str = field(default="", compare=False)
    tool_calls: tuple[dict[str, Any], ...] = field(default=(), compare=False)


class PieceWriter:
    """Emits a reply's pieces up to a stop string, which it looks for both with and without the special tokens."""

    def __init__(
        self,
        tokenizer: Tokenizer | None,
        stop_strings: Sequence[str],
        after: Sequence[int] = (),
        special_tokens: bool = False,
        parser: ReplyParser | None = None,
    ) -> None:
        self._tokenizer = tokenizer
        self._detokenizer = Detokenizer(tokenizer, after, special_tokens) if tokenizer else None
        self._stop_strings = stop_strings
        self._special_tokens = special_tokens
        self._parser = parser
        self._held: list[tuple[Piece, str]] = []  # each with its spelling, if it is a special token that is left out
        self._last_parsed: list[Piece] = []  # held while the parser is undecided, so that `finish` can add to it
        self.stopped = False

    def push(self, token: int | Piece) -> list[Piece]:
        """Adds a token, and returns the pieces that can no longer change."""
        piece = token if isinstance(token, Piece) else Piece(token, "")
        if self._tokenizer is None or self._detokenizer is None:
            return [piece]
        if self._tokenizer.spelling(piece.id) is None and not self._special_tokens:
            flush = self._detokenizer.flush if self._stop_strings else self._detokenizer.flush_if_whole
            text = flush() if self._stop_strings or self._parser else ""
            self._held.append((replace(piece, text=text), self._tokenizer.decode([piece.id], special_tokens=True)))
        else:
            self._held.append((replace(piece, text=self._detokenizer.push(piece.id)), ""))
        if self._cut_at_stop():
            return self._release(len(self._held))
        # While a character is incomplete, hold the last piece, so that `finish` can add the leftover bytes to it.
        ready = len(self._held) - bool(self._detokenizer.waiting)
        return self._release(min(ready, *map(self._before_open_match, self._views())))

    def finish(self, stop_id: int | None = None) -> list[Piece]:
        """Returns the remaining pieces. `stop_id` is the token that ended the reply, which may close a marker."""
        if self._detokenizer and self._held:
            last, spelled = self._held.pop()
            self._held.append((replace(last, text=last.text + self._detokenizer.flush()), spelled))
            self._cut_at_stop()
        pieces = self._release(len(self._held))
        if self._parser and self._tokenizer and self._last_parsed:
            ending = "" if stop_id is None else self._tokenizer.decode([stop_id], special_tokens=True)
            pieces.append(_with_parts(self._last_parsed.pop(), self._parser.finish(ending)))
        return pieces

    def _release(self, count: int) -> list[Piece]:
        ready, self._held = self._held[:count], self._held[count:]
        if self._parser is None:
            return [replace(piece, content=piece.text) for piece, _ in ready]
        pieces = self._last_parsed + [
            _with_parts(piece, self._parser.feed(piece.text, spelled)) for piece, spelled in ready
        ]
        self._last_parsed = [pieces.pop()] if pieces and self._parser.undecided else []
        return pieces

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
                self._held.append((replace(last, text=text), ""))
            while self._held and not (self._held[-1][0].text or self._held[-1][1]):  # the stop string's first bytes
                self._held.pop()
        return self.stopped


def _with_parts(piece: Piece, parts: Parts) -> Piece:
    return replace(
        piece,
        content=piece.content + parts.content,
        reasoning=piece.reasoning + parts.reasoning,
        tool_calls=(*piece.tool_calls, *parts.tool_calls),
    )


def _locate(texts: list[str], position: int) -> tuple[int, int]:
    """Returns which of the texts holds this character of their concatenation, and where."""
    index = 0
    while position >= len(texts[index]):
        position -= len(texts[index])
        index += 1
    return index, position
