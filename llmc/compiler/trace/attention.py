"""Captures attention as one op, through transformers' attention and mask interfaces."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from llmc.compiler.trace.symbols import Activation, Mask, Recorder, Symbol

IMPLEMENTATION = "llmc"

# Arguments that do not change eager attention's result. The sliding window counts only as the mask has it.
_IGNORED = {
    "cache_position",
    "deterministic",
    "dropout",
    "is_causal",
    "logits_to_keep",
    "output_attentions",
    "output_hidden_states",
    "output_router_logits",
    "position_ids",
    "return_dict",
    "sliding_window",
    "use_cache",
}
_MASK_ROWS_AT_ONCE = 64
_MASK_ROWS_CHECKED = 2048


def register(recorder: Callable[[], Recorder]) -> None:
    from transformers import AttentionInterface, AttentionMaskInterface

    def capture_mask(*, mask_function: Callable[..., Tensor], **_: Any) -> Symbol:
        return Symbol(recorder(), (1, 1, recorder().tokens, recorder().tokens), Mask(mask_function))

    AttentionInterface.register(IMPLEMENTATION, _capture_attention)
    AttentionMaskInterface.register(IMPLEMENTATION, capture_mask)


def _capture_attention(
    _module: nn.Module,
    query: Symbol,
    key: Symbol,
    value: Symbol,
    attention_mask: Any = None,
    scaling: float | None = None,
    softcap: float | None = None,
    **others: Any,
) -> tuple[Symbol, None]:
    recorder = query.recorder
    if unknown := [name for name, item in others.items() if item is not None and name not in _IGNORED]:
        raise recorder.refusal(f"passes attention an argument that llmc does not implement ({', '.join(unknown)})")
    if not isinstance(attention_mask, Symbol) or not isinstance(attention_mask.meaning, Mask):
        raise recorder.refusal("builds its own attention mask, or has none")
    for part in (query, key, value):
        per_token = isinstance(part, Symbol) and isinstance(part.meaning, Activation)
        if not per_token or part.ndim != 4 or part.shape[0] != 1 or part.activation.axis != 2:
            raise recorder.refusal("attends to something other than the sequence's own tokens")
        if part.version != part.shared.version:
            raise recorder.refusal("writes into a view of a tensor")
    mask = attention_mask.meaning
    if mask not in recorder.windows:
        recorder.windows[mask] = _window_of(recorder, mask)
    node = recorder.node(
        "attention",
        *(recorder.shaped(part, (1, 3)) for part in (query, key, value)),
        scale=float(query.shape[-1] ** -0.5 if scaling is None else scaling),
        window=recorder.windows[mask],
        softcap=float(softcap or 0),
    )
    return recorder.symbol(node, (1, recorder.tokens, *node.shape), 1), None


def _window_of(recorder: Recorder, mask: Mask) -> int:
    """The sliding window that the mask's predicate describes, or 0. Anything else is refused."""
    tokens, zero = recorder.tokens, torch.zeros((), dtype=torch.int64)
    keys = torch.arange(tokens)[None]

    def allowed(queries: Tensor) -> Tensor:
        return mask.predicate(zero, zero, queries, keys).expand(len(queries), tokens)

    window = int(allowed(keys[:, -1:]).sum())
    checked = torch.linspace(0, tokens - 1, min(tokens, _MASK_ROWS_CHECKED)).round().long()
    for queries in checked[:, None].split(_MASK_ROWS_AT_ONCE):
        found = allowed(queries)
        if bool((found & (keys > queries)).any()):
            raise recorder.refusal("lets tokens attend to later ones, so it is no decoder")
        if not torch.equal(found, (keys <= queries) & (keys > queries - window)):
            raise recorder.refusal("has an attention mask that is neither causal nor a sliding window")
    return window if window < tokens else 0
