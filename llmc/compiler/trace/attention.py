"""Follows attention as the model spells it, from the product of queries and keys to the product with the values."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from llmc.compiler.ir import Node
from llmc.compiler.trace.masks import Mask, mask_of, window_of
from llmc.compiler.trace.symbols import Activation, Meaning, Recorder, Symbol, means, uniform_value

# What a mask must take off a score to hide it. Older models use exactly this.
_HIDING = 1e4
OWN_MASK = "computes its attention mask from its activations, or changes it"
OTHER_SOFTMAX = "has attention sinks, or another change to attention's softmax"
_BIAS = "adds a bias to its attention scores (as ALiBi and relative positions do)"


@dataclass(frozen=True)
class Scores(Meaning):
    """[..., query, key], the leading axes being the heads: `scale * q . k`, or with a cap `cap * tanh` of that."""

    query: Node
    key: Node
    scale: float = 1.0
    cap: float | None = None
    masks: tuple[Mask, ...] = ()
    zeroed: Tensor | None = None  # scores that a product set to 0, which the next mask has to hide
    normalized: bool = False


def scores(recorder: Recorder, query: Symbol, key: Symbol) -> Symbol:
    """From [..., tokens, size] and [..., size, tokens]."""
    heads, size = query.shape[:-2], query.shape[-1]
    queries = recorder.reshaped(query.activation.node, (math.prod(heads), size))
    meaning = Scores(queries, _shared_heads(recorder, key, heads, size))
    return Symbol(recorder, (*heads, recorder.tokens, recorder.tokens), meaning)


def _shared_heads(recorder: Recorder, part: Symbol, heads: Sequence[int], size: int) -> Node:
    """Keys or values as [heads, size], without the copies that line them up with the queries' `heads`."""
    own = [1] * (len(heads) + 2 - part.ndim) + list(part.shape[:-2])
    if not any(own == [*heads[:split], *[1] * (len(heads) - split)] for split in range(len(heads) + 1)):
        raise recorder.refusal("shares keys or values among heads that are not neighbours")
    node = part.activation.node
    source = node.inputs[0] if node.op == "reshape" else node
    if source.op == "concat" and len(set(source.inputs)) == 1:
        copied = source.inputs[0]
        if math.prod(copied.shape[source.attrs["axis"] :]) == size:
            node = copied
    return recorder.reshaped(node, (node.size // size, size))


def _repeated(recorder: Recorder, part: Node, heads: int) -> Node:
    own, size = part.shape
    if own == heads:
        return part
    copies = [recorder.reshaped(part, (own, 1, size))] * (heads // own)
    return recorder.reshaped(recorder.node("concat", *copies, axis=1), (heads, size))


def attend(recorder: Recorder, weights: Any, value: Any) -> Symbol:
    if not means(weights, Scores) or not weights.meaning.normalized:
        raise recorder.refusal("has attention without a softmax")
    if not means(value, Activation) or value.activation.axis != value.ndim - 2:
        raise recorder.refusal("attends to something other than the sequence's own tokens")
    found: Scores = weights.meaning
    values = _shared_heads(recorder, value, weights.shape[:-2], value.shape[-1])
    heads = math.lcm(found.key.shape[0], values.shape[0])
    if found.masks not in recorder.windows:
        recorder.windows[found.masks] = window_of(recorder, found.masks)
    node = recorder.node(
        "attention",
        found.query,
        *(_repeated(recorder, part, heads) for part in (found.key, values)),
        scale=found.scale * (found.cap or 1.0),
        window=recorder.windows[found.masks],
        softcap=found.cap or 0.0,
    )
    return recorder.symbol(node, (*weights.shape[:-1], value.shape[-1]), weights.ndim - 2)


def _changed(recorder: Recorder, x: Symbol, *others: Any, **changes: Any) -> Symbol:
    """`others` are the operands that `x` is broadcast with."""
    if not isinstance(x.meaning, Scores):
        raise recorder.refusal(OWN_MASK)
    if x.meaning.normalized:
        raise recorder.refusal("changes its attention weights after the softmax")
    shape = np.broadcast_shapes(x.shape, *(other.shape for other in others if isinstance(other, Tensor)))
    if math.prod(shape) != x.numel():
        raise recorder.refusal("uses one head's attention scores for several")
    return Symbol(recorder, shape, replace(x.meaning, **changes))


def _scores_first(a: Any, b: Any) -> tuple[Any, Any]:
    return (b, a) if means(b, Scores) or not isinstance(a, Symbol) else (a, b)


def mul(recorder: Recorder, a: Any, b: Any) -> Symbol:
    x, other = _scores_first(a, b)
    found, factor = _changed(recorder, x).meaning, uniform_value(other)
    if factor is not None and factor > 0 and (factor >= 1 or not found.masks):
        change = {"scale": found.scale * factor} if found.cap is None else {"cap": found.cap * factor}
        return _changed(recorder, x, other, **change)
    real = isinstance(other, Tensor) and not isinstance(other, Symbol)
    if real and not found.masks and found.zeroed is None and bool(((other == 0) | (other == 1)).all()):
        return _changed(recorder, x, other, zeroed=other == 0)
    raise recorder.refusal("scales its attention scores by something other than one fixed number")


def tanh(recorder: Recorder, x: Symbol) -> Symbol:
    result = _changed(recorder, x, cap=1.0)
    if x.meaning.masks or x.meaning.cap is not None:
        raise recorder.refusal("caps its attention scores twice, or after masking them")
    return result


def add(recorder: Recorder, a: Any, b: Any, alpha: float = 1) -> Symbol:
    x, other = _scores_first(a, b if alpha == 1 else b * alpha)
    found = _changed(recorder, x).meaning
    if means(other, Mask) and other.is_floating_point():
        return _changed(recorder, x, other, masks=(*found.masks, other.meaning))
    if isinstance(other, Symbol):
        raise recorder.refusal(_BIAS)
    if uniform_value(other) == 0:
        return _changed(recorder, x, other)
    other = torch.as_tensor(other)
    hidden = other <= -_HIDING
    if not bool((hidden | (other == 0)).all()):
        raise recorder.refusal(_BIAS)
    covered = found.zeroed is None or not bool((found.zeroed & ~hidden).any())
    masks = (*found.masks, mask_of(recorder, ~hidden))
    return _changed(recorder, x, other, masks=masks, zeroed=None if covered else found.zeroed)


def masked_fill(recorder: Recorder, x: Any, hidden: Any, fill: Any) -> Symbol:
    _check_hiding(recorder, fill)
    if means(hidden, Mask):
        return add(recorder, x, Symbol(recorder, hidden.shape, hidden.meaning))
    if isinstance(hidden, Symbol):
        raise recorder.refusal(OWN_MASK)
    return add(recorder, x, torch.where(hidden, -math.inf, 0.0))


def where(recorder: Recorder, condition: Tensor, a: Any, b: Any) -> Symbol:
    if means(a, Scores):
        return masked_fill(recorder, a, ~condition, b)
    return masked_fill(recorder, b, condition, a)


def floor(recorder: Recorder, a: Any, b: Any = None, highest: Any = None) -> Symbol:
    """A clamp that only keeps a sum of masks from overflowing."""
    x, lowest = _scores_first(a, b)
    _check_hiding(recorder, lowest if highest is None else None)
    return _changed(recorder, x, lowest)


def _check_hiding(recorder: Recorder, value: Any) -> None:
    number = uniform_value(value)
    if number is None or not number <= -_HIDING:
        raise recorder.refusal("clamps or overwrites its attention scores")


def softmax(recorder: Recorder, x: Symbol, dim: int, *_: Any, **__: Any) -> Symbol:
    result = _changed(recorder, x, normalized=True)
    if dim % x.ndim != x.ndim - 1 or x.meaning.zeroed is not None:
        raise recorder.refusal("takes its attention's softmax over something other than the masked keys")
    return result


def view(recorder: Recorder, x: Symbol, shape: Sequence[int], *_: Any) -> Symbol:
    shape = torch.empty(x.shape, device="meta").view(shape).shape
    if shape[-2:] != x.shape[-2:]:
        raise recorder.refusal("rearranges its attention scores")
    return Symbol(recorder, shape, x.meaning)


def slice_(recorder: Recorder, x: Symbol, dim: int = 0, start: Any = None, end: Any = None, step: int = 1) -> Symbol:
    if len(range(x.shape[dim])[start:end:step]) != x.shape[dim]:
        raise recorder.refusal("rearranges its attention scores")
    return Symbol(recorder, x.shape, x.meaning)


def dot_product_attention(
    recorder: Recorder,
    query: Symbol,
    key: Symbol,
    value: Symbol,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    keys, values = (
        part.repeat_interleave(query.shape[-3] // part.shape[-3], -3) if enable_gqa else part for part in (key, value)
    )
    x = query @ keys.transpose(-1, -2) * (query.shape[-1] ** -0.5 if scale is None else scale)
    if attn_mask is not None:
        x = torch.where(attn_mask, x, -math.inf) if attn_mask.dtype == torch.bool else x + attn_mask
    if is_causal:
        x = x + Symbol(recorder, (recorder.tokens, recorder.tokens), Mask(torch.ge))
    return x.softmax(-1) @ values


# For calls on scores or masks.
RULES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("matmul", "bmm", "mm"), attend),
    **dict.fromkeys(("view", "reshape", "_unsafe_view"), view),
    **dict.fromkeys(("maximum", "clamp", "clamp_min"), floor),
    **dict.fromkeys(("softmax", "_softmax"), softmax),
    "unsqueeze": lambda recorder, x, dim: view(recorder, x, torch.empty(x.shape, device="meta").unsqueeze(dim).shape),
    "slice": slice_,
    "mul": mul,
    "div": lambda recorder, a, b: mul(recorder, a, 1 / b),
    "add": add,
    "sub": lambda recorder, a, b: add(recorder, a, -b),
    "tanh": tanh,
    "masked_fill": masked_fill,
    "where": where,
    "scaled_dot_product_attention": dot_product_attention,
}
