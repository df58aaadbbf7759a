"""Attention masks, kept as predicates on positions so that a long context needs no [queries, keys] tensor."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache, reduce
from typing import Any

import torch
from torch import Tensor

from llmc.compiler.trace.alibi import Bias
from llmc.compiler.trace.symbols import Meaning, Recorder, Symbol, uniform_value

_ROWS_AT_ONCE = 64
_ROWS_CHECKED = 2048
_tracing: ContextVar[Recorder | None] = ContextVar("tracing", default=None)


@dataclass(frozen=True, eq=False)
class Mask(Meaning):
    """An additive mask: 0 where a query may see a key, and the lowest float elsewhere. As booleans, True is hidden."""

    allows: Callable[[Tensor, Tensor], Tensor]  # (queries [n, 1], keys [1, m]) -> booleans
    biases: tuple[Bias, ...] = ()  # some models fold ALiBi into their mask


@contextmanager
def captured_masks(recorder: Recorder) -> Iterator[None]:
    """Makes transformers give this thread a symbol for each mask that it would build."""
    _wrap_eager_masks()
    token = _tracing.set(recorder)
    try:
        yield
    finally:
        _tracing.reset(token)


@cache
def _wrap_eager_masks() -> None:
    from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS

    build = ALL_MASK_ATTENTION_FUNCTIONS["eager"]

    def capture(*args: Any, **given: Any) -> Any:
        recorder = _tracing.get()
        if recorder is None or args or not _is_plain(recorder, **given):
            return build(*args, **given)
        zero = torch.zeros((), dtype=torch.int64)
        mask = Mask(lambda queries, keys: given["mask_function"](zero, zero, queries, keys))
        return Symbol(recorder, (1, 1, recorder.tokens, recorder.tokens), mask)

    ALL_MASK_ATTENTION_FUNCTIONS["eager"] = capture


def _is_plain(recorder: Recorder, attention_mask: Any = None, **given: Any) -> bool:
    """Returns whether the mask function alone describes the mask: one sequence, with no padding or cache."""
    sizes = [given.get(name) for name in ("batch_size", "q_length", "kv_length", "q_offset", "kv_offset")]
    unpadded = attention_mask is None or uniform_value(attention_mask) == 1
    return unpadded and "mask_function" in given and sizes == [1, recorder.tokens, recorder.tokens, 0, 0]


def mask_of(recorder: Recorder, allowed: Tensor) -> Mask:
    """Returns the mask for a real boolean tensor that broadcasts to [..., queries, keys]."""
    allowed = torch.atleast_2d(allowed)
    heads = allowed.reshape(-1, *allowed.shape[-2:])
    if not bool((heads == heads[:1]).all()):
        raise recorder.refusal("masks each attention head in its own way")
    square = heads[0].clone().expand(recorder.tokens, recorder.tokens)
    return Mask(lambda queries, keys: square[queries, keys])


def allowed_by_all(masks: Sequence[Mask], queries: Tensor, keys: Tensor) -> Tensor:
    """Returns booleans [n, m] for queries [n, 1] and keys [1, m]: True where none of the masks hides the key."""
    everything = torch.ones(len(queries), keys.shape[1], dtype=torch.bool)
    return reduce(torch.logical_and, (mask.allows(queries, keys) for mask in masks), everything)


def window_of(recorder: Recorder, masks: Sequence[Mask]) -> int:
    """Returns the sliding window that these masks make together, or 0 if they are causal. Refuses any other pattern."""
    tokens = recorder.tokens
    keys = torch.arange(tokens)[None]
    window = int(allowed_by_all(masks, keys[:, -1:], keys).sum())
    checked = torch.linspace(0, tokens - 1, min(tokens, _ROWS_CHECKED)).round().long()
    for queries in checked[:, None].split(_ROWS_AT_ONCE):
        found = allowed_by_all(masks, queries, keys)
        if window and torch.equal(found, (keys <= queries) & (keys > queries - window)):
            continue
        if bool((found & (keys > queries)).any()):
            raise recorder.refusal("lets tokens attend to later ones, so it is not a causal decoder")
        raise recorder.refusal("has an attention mask that is neither causal nor a sliding window")
    return window if window < tokens else 0
