"""Log-probabilities in the two forms that OpenAI's API has."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache

from llmc.runtime.text import Tokenizer
from llmc.runtime.text.pieces import Piece
from llmc.server.requests import Object


class LogprobWriter:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._bytes = lru_cache(maxsize=None)(tokenizer.token_bytes)

    def for_chat(self, pieces: Sequence[Piece]) -> Object:
        def entry(token: int, logprob: float | None) -> Object:
            return {"token": self._name(token), "logprob": logprob, "bytes": list(self._bytes(token))}

        listed = [
            entry(piece.id, piece.logprob)
            | {"top_logprobs": [entry(*top) for top in (piece.top_logprobs or {}).items()]}
            for piece in pieces
        ]
        return {"content": listed, "refusal": None}

    def for_completion(self, pieces: Sequence[Piece], offsets: Sequence[int]) -> Object:
        return {
            "tokens": [self._name(piece.id) for piece in pieces],
            "token_logprobs": [piece.logprob for piece in pieces],
            "top_logprobs": [self._by_name(piece) for piece in pieces],
            "text_offset": list(offsets),
        }

    def _by_name(self, piece: Piece) -> dict[str, float] | None:
        """Returns the alternatives and the token itself. Of two tokens with one name, the likelier stays."""
        if piece.logprob is None or piece.top_logprobs is None:
            return None
        named: dict[str, float] = {}
        for token, logprob in [*piece.top_logprobs.items(), (piece.id, piece.logprob)]:
            named.setdefault(self._name(token), logprob)
        return named

    def _name(self, token: int) -> str:
        try:
            return self._bytes(token).decode()
        except UnicodeDecodeError:  # part of a character
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in self._bytes(token))
