"""Gets a short greedy reply from a bundle for the report, in no more memory than the closing check takes."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Collection, Sequence
from difflib import SequenceMatcher
from functools import partial
from typing import Any

import torch
from torch import Tensor

from llmc.compiler.heap import release_memory
from llmc.compiler.structure import chain
from llmc.errors import InputError
from llmc.runtime.bundle import Bundle
from llmc.runtime.decoders import FlexibleDecoder, StaticDecoder
from llmc.runtime.engines.base import Engine
from llmc.runtime.session import Session
from llmc.runtime.windows import plan_windows
from llmc.verification.artifact import run_stage
from llmc.verification.comparison import column_ranges
from llmc.verification.interpreted import body_and_head, head_logits, run
from llmc.verification.lowering import Lowered

# The prompt, and a draft of the reply. The draft only saves forward passes: it cannot change the reply.
_CHAT = "What is the capital of France?", "The capital of France is Paris."
_COMPLETION = "The capital of France is", " Paris."
_MOST_TOKENS = 16

Predict = Callable[[list[int], int], list[int]]  # (ids, n) -> the likeliest token after each of the last n


def sample_reply(bundle: Bundle, item: Lowered, engine: Engine, whole: bool, seconds: float) -> dict[str, Any] | None:
    """Returns the report's `sample`, or None if the bundle takes no text or has no room for the prompt.

    Unless `whole` is set, the model runs one stage at a time, and stops after about `seconds`.
    """
    name, checking, devices = item.target.name, item.target.checking(), ["cpu"] * len(engine.target.stages)
    decoder = FlexibleDecoder(engine, lean=True) if whole else StaticDecoder(engine, devices)
    try:
        with Session(bundle, name, "cpu", decoder) as session:
            if session.tokenizer is None or not (asked := _prompt(session)):
                return None
            (prompt, guess), ids = asked
            count = min(_MOST_TOKENS, session.context - len(ids))
            if whole:
                generation = session.generate(ids, count, temperature=0, draft=False)
                reply = "".join(piece.text for piece in generation)
                return {"prompt": prompt, "reply": reply, "finished": generation.stop_reason == "stop", "by": name}
            # A slow engine would double the check's time, so the interpreter runs instead.
            slow, columns = checking.max_tokens is not None, session.tokenizer.vocab_size
            predict = partial(_by_interpreter, item, columns) if slow else partial(_by_stages, engine, columns)
            draft = [token for token in session.tokenizer.encode(guess, False) if token < session.vocab_size]
            tokens, finished = greedy_by_drafts(predict, ids, draft, count, session.stop_ids, seconds)
            by = "the quantized program, in llmc's interpreter" if slow else name
            return {"prompt": prompt, "reply": session.tokenizer.decode(tokens), "finished": finished, "by": by}
    finally:
        release_memory()


def _prompt(session: Session) -> tuple[tuple[str, str], list[int]] | None:
    """Returns the chat question and its ids, or a plain sentence if the chat template fails or is too long."""
    for texts, prompt in ((_CHAT, [{"role": "user", "content": _CHAT[0]}]), (_COMPLETION, _COMPLETION[0])):
        try:
            ids = session.encode(prompt)
        except InputError:
            continue
        if len(ids) < session.context:
            return texts, ids
    return None


def greedy_by_drafts(
    predict: Predict, prompt: list[int], guess: list[int], count: int, stop_ids: Collection[int], seconds: float
) -> tuple[list[int], bool]:
    """Returns up to `count` tokens of the greedy reply, and whether it ended by itself.

    As in speculative decoding, each pass accepts the part of a draft that the model agrees with, and one token more.
    """
    reply: list[int] = []
    began, passes = time.monotonic(), 0
    while not passes or (time.monotonic() - began) * (passes + 1) / passes < seconds:
        draft = _rest_of(guess, reply)[: count - len(reply) - 1]
        for token, drafted in zip(predict([*prompt, *reply, *draft], len(draft) + 1), [*draft, None], strict=True):
            if token in stop_ids:
                return reply, True
            reply.append(token)
            if token != drafted:
                break
        if len(reply) == count:
            break
        passes += 1
    return reply, False


def _rest_of(guess: list[int], reply: list[int]) -> list[int]:
    """Returns the part of `guess` after its last match in `reply`."""
    matches = SequenceMatcher(None, guess, reply).get_matching_blocks()[:-1]
    return guess[matches[-1].a + matches[-1].size :] if matches else guess


def _by_stages(engine: Engine, columns: int, ids: list[int], keep: int) -> list[int]:
    shapes = engine.manifest.static_shapes
    roomy = [shape for shape in shapes if shape.cache >= len(ids)]
    shape = min(roomy, key=lambda shape: (-min(shape.tokens, len(ids)), shape.cache, shape.tokens))
    x, slices = torch.tensor(ids), []
    for stage in engine.target.stages:
        if stage.role == "head":
            [logits] = run_stage(engine, stage, "cpu", [x[-keep:]], plan_windows([shape], 0, keep))
            slices.append(logits)
        else:
            [x] = run_stage(engine, stage, "cpu", [x], plan_windows([shape], 0, len(ids)))
    return _likeliest(slices or [x[-keep:]], columns)  # without head stages, the last chunk gives the logits


def _by_interpreter(item: Lowered, columns: int, ids: list[int], keep: int) -> list[int]:
    body, heads = body_and_head(item.program)
    logits = head_logits(heads, run(chain(body), torch.tensor(ids))[-keep:])
    return _likeliest([logits.block(slice(None), *part) for part in column_ranges(keep, logits.columns)], columns)


def _likeliest(slices: Sequence[Tensor], columns: int) -> list[int]:
    return torch.cat(list(slices), 1)[:, :columns].nan_to_num(-math.inf).argmax(1).tolist()
