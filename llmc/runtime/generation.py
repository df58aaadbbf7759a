"""The one generation loop, for every target."""

from __future__ import annotations

import time
from collections.abc import Generator, Iterator, Sequence, Set
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from llmc.runtime.constraints import Constraint
from llmc.runtime.decoders import Decoder
from llmc.runtime.drafting import Drafter
from llmc.runtime.sampling import Sampler
from llmc.runtime.scoring import scored_piece
from llmc.runtime.text.pieces import Piece, PieceWriter

StopReason = Literal["stop", "length", "context"]


@dataclass
class Stats:
    """A reply's token counts and times. Times exclude graph loading and the caller's work between pieces."""

    prompt_tokens: int
    reused_tokens: int = 0  # prompt tokens found in the KV cache
    new_tokens: int = 0  # chosen by the model, a stop token included
    drafted_tokens: int = 0
    accepted_tokens: int = 0  # drafted tokens that the model confirmed
    prefill_seconds: float = 0.0  # up to the first new token
    decode_seconds: float = 0.0  # from then on

    @property
    def prefill_tokens_per_second(self) -> float:
        return (self.prompt_tokens - self.reused_tokens) / self.prefill_seconds if self.prefill_seconds else 0.0

    @property
    def decode_tokens_per_second(self) -> float:
        return (self.new_tokens - 1) / self.decode_seconds if self.decode_seconds else 0.0


@dataclass(frozen=True)
class Request:
    prompt: list[int]
    max_new_tokens: int | None
    stop_ids: Set[int]
    vocab_size: int  # rows beyond the tokenizer's are never chosen
    sampler: Sampler
    drafter: Drafter | None
    next_prompt: Sequence[int] = ()  # a guess at a chat's next turn, whose template may rewrite this one's end
    adapter: str | None = None
    logprobs: int | None = None  # how many alternatives each piece lists
    constraint: Constraint | None = None  # its mask is among the sampler's bans
    repeatable: bool = False


class Generation(Iterator[Piece]):
    """A streamed reply. `stop_reason` is None while it runs, and stays None if it is closed early."""

    def __init__(self, decoder: Decoder, request: Request, writer: PieceWriter) -> None:
        self.prompt_ids = request.prompt
        self.stats = Stats(len(request.prompt))
        self.stop_reason: StopReason | None = None
        self.stop_token: Piece | None = None  # the token that ended the reply, if one did
        self._read: list[Piece] = []
        self._pieces = _write_reply(decoder, request, writer, self.stats)

    @property
    def text(self) -> str:
        """Returns the text of the pieces yielded so far."""
        return "".join(piece.text for piece in self._read)

    @property
    def message(self) -> dict[str, Any]:
        """Returns those pieces as a chat message, with `reasoning_content` and `tool_calls` if there are any."""
        message: dict[str, Any] = {"role": "assistant", "content": "".join(piece.content for piece in self._read)}
        others = {
            "reasoning_content": "".join(piece.reasoning for piece in self._read),
            "tool_calls": [call for piece in self._read for call in piece.tool_calls],
        }
        return message | {name: value for name, value in others.items() if value}

    def __next__(self) -> Piece:
        try:
            piece = next(self._pieces)
        except StopIteration as end:
            if end.value:
                self.stop_reason, self.stop_token = end.value
            raise StopIteration from None
        self._read.append(piece)
        return piece

    def close(self) -> None:
        """Ends the reply here. Simply dropping it is safe too."""
        self._pieces.close()


def _write_reply(
    decoder: Decoder, request: Request, writer: PieceWriter, stats: Stats
) -> Generator[Piece, None, tuple[StopReason, Piece | None]]:
    # A prompt that fills the cache still gives one token, which need not be fed.
    limit = max(decoder.engine.manifest.context - len(request.prompt), 1)
    reason: StopReason = "context"
    if request.max_new_tokens is not None and request.max_new_tokens <= limit:
        limit, reason = request.max_new_tokens, "length"
    stop_token = None
    for piece in _choose_tokens(decoder, request, limit, stats):
        stats.new_tokens += 1
        if piece.id in request.stop_ids:
            stop_token = piece
            break
        yield from writer.push(piece)
        if writer.stopped:
            break
    yield from writer.finish(stop_token.id if stop_token else None)
    return "stop" if stop_token or writer.stopped or _is_complete(request) else reason, stop_token


def _choose_tokens(decoder: Decoder, request: Request, limit: int, stats: Stats) -> Iterator[Piece]:
    ids = list(request.prompt)
    end = len(ids) + limit
    drafter = request.drafter
    while len(ids) < end and not _is_complete(request):
        began, known = time.perf_counter() - decoder.load_seconds, len(ids)
        prefill, draft = known == len(request.prompt), []
        if prefill and request.repeatable:
            logits, stats.reused_tokens = decoder.prefill_repeatably(ids, request.adapter)
        elif prefill:
            logits, stats.reused_tokens = decoder.prefill(ids, request.next_prompt, request.adapter)
        else:
            draft = drafter.propose(ids, min(decoder.longest_draft(known), end - known - 1)) if drafter else []
            logits = decoder.logits(ids + draft, len(draft) + 1, request.adapter)
        pieces = _extend(ids, logits, draft, request)
        if drafter and draft:
            accepted = len(ids) - known - 1
            drafter.record(len(draft), accepted)
            stats.drafted_tokens += len(draft)
            stats.accepted_tokens += accepted
        seconds = time.perf_counter() - decoder.load_seconds - began
        if prefill:
            stats.prefill_seconds = seconds
        else:
            stats.decode_seconds += seconds
        yield from pieces


def _extend(ids: list[int], logits: np.ndarray, draft: list[int], request: Request) -> list[Piece]:
    """Appends a token sampled from each row of `logits`, stopping after the first that differs from the draft."""
    pieces = []
    for row, guess in zip(logits, [*draft, None], strict=True):
        ids.append(token := request.sampler(row[: request.vocab_size], ids))
        if request.logprobs is None:
            pieces.append(Piece(token, ""))
        else:
            pieces.append(scored_piece(token, row, request.logprobs, request.vocab_size))
        if request.constraint:
            request.constraint.follow(token)
        if token != guess or _is_complete(request):
            break
    return pieces


def _is_complete(request: Request) -> bool:
    return request.constraint is not None and request.constraint.finished
