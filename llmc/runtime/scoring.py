"""Log-probabilities, as the model gives them: before any bias, penalty, temperature or constraint."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from llmc.runtime.decoders import Decoder
from llmc.runtime.text.pieces import Piece


def scored_piece(token: int, logits: np.ndarray, alternatives: int, vocab_size: int) -> Piece:
    """Returns the token's piece, without text. Its alternatives come from the first `vocab_size` tokens."""
    peak = float(logits.max())
    total = peak + float(np.log(np.exp(logits - peak).sum(dtype=np.float64)))
    choosable = logits[:vocab_size]
    if alternatives <= 1:
        best = [int(choosable.argmax())][:alternatives]
    else:
        count = min(alternatives, len(choosable))
        best = sorted(np.argpartition(choosable, -count)[-count:].tolist(), key=lambda other: (-logits[other], other))
    return Piece(token, "", float(logits[token]) - total, {other: float(logits[other]) - total for other in best})


@dataclass(frozen=True)
class _Scored:
    conditions: object  # all that the scores depend on, besides the tokens
    pieces: list[Piece]


class PromptScorer:
    """Scores a prompt's own tokens. It keeps the last prompt's scores, since the KV cache alone cannot give them."""

    def __init__(self, decoder: Decoder, vocab_size: int) -> None:
        self._decoder = decoder
        self._vocab_size = vocab_size
        self._last = _Scored(None, [])

    def score(self, ids: list[int], alternatives: int, adapter: str | None) -> list[Piece]:
        conditions = (alternatives, adapter, self._decoder.engine.manifest.position_offset(len(ids)))
        last = self._last
        pieces = [Piece(ids[0], "")]
        if last.conditions == conditions and last.pieces[0].id == ids[0]:
            for piece, token in zip(last.pieces[1:], ids[1:], strict=False):
                if piece.id != token:
                    break
                pieces.append(piece)

        def add(rows: np.ndarray) -> None:
            for token, row in zip(ids[len(pieces) :], rows, strict=False):
                pieces.append(scored_piece(token, row, alternatives, self._vocab_size))

        self._decoder.scan(ids, len(pieces) - 1, add, adapter)
        self._last = _Scored(conditions, pieces)
        return pieces

    def forget(self) -> None:
        self._last = _Scored(None, [])
