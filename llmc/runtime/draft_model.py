"""Speculative decoding with a second, smaller model, for text that copies nothing."""

from __future__ import annotations

import numpy as np

from llmc.runtime.decoders import Decoder
from llmc.runtime.drafting import Drafter

MOST_TOKENS = 6
# A drafted token costs about a third of a plain step: one step of the small model, and one more row for the large one.
LEAST_CONFIDENCE = 0.3


class ModelDrafter(Drafter):
    """Drafts by prompt lookup where that finds a match, and else greedily, for as long as the small model is sure."""

    def __init__(self, decoder: Decoder, vocab_size: int) -> None:
        super().__init__()
        self._decoder, self._vocab_size = decoder, vocab_size
        self._copied = False

    def propose(self, ids: list[int], limit: int) -> list[int]:
        draft = super().propose(ids, limit)
        self._copied = bool(draft)
        manifest, confidence = self._decoder.engine.manifest, 1.0
        if draft or max(ids) >= manifest.model.vocab_size:
            return draft
        while len(draft) < min(limit, MOST_TOKENS, manifest.context + 1 - len(ids)):
            logits = self._decoder.logits(ids + draft, 1)[0, : self._vocab_size]
            token = int(logits.argmax())
            confidence /= float(np.exp(logits - logits[token]).sum())
            if confidence < LEAST_CONFIDENCE:
                break
            draft.append(token)
        return draft

    def record(self, drafted: int, accepted: int) -> None:
        if self._copied:
            super().record(drafted, accepted)
