"""Rules that record attention as one node, from the product of queries and keys to the product with the values."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from llmc.compiler.ir import Node
from llmc.compiler.trace.alibi import OTHER_BIAS, Bias, slopes_of
from llmc.compiler.trace.masks import Mask, allowed_by_all, mask_of, window_of
from llmc.compiler.trace.symbols import Activation, Meaning, Recorder, Symbol, means, uniform_value
from llmc.compiler.weights import Weight

# A mask hides a key when it subtracts at least this from the score. Older models subtract exactly this.
_HIDING = 1e4
OWN_MASK = "computes its attention mask from its activations, or changes it"
OTHER_SOFTMAX = "changes attention's softmax by something other than masks, ALiBi or one sink for each head"


@dataclass(frozen=True)
class Scores(Meaning):
    """Attention scores [*heads, query, key]: `scale * q . k`, or `cap * tanh` of that, plus masks and biases."""

    query: Node
    key: Node
    scale: float = 1.0
    cap: float | None = None
    masks: tuple[Mask, ...] = ()
    zeroed: Tensor | None = None  # scores that were multiplied by 0, which a later mask must hide
    normalized: bool = False  # the softmax has been taken
    biases: tuple[Bias, ...] = ()
    shifted: bool = False  # each row's maximum was subtracted, which only the softmax undoes
    sinks: Weight | None = None
    sink_column: int | None = None  # the index of the sinks' column, while it is concatenated to the key axis


def scores(recorder: Recorder, query: Symbol, key: Symbol) -> Symbol:
    """Returns the product of queries [..., tokens, size] and keys [..., size, tokens]."""
    heads, size = query.shape[:-2], query.shape[-1]
    queries = recorder.reshaped(query.activation.node, (math.prod(heads), size))
    meaning = Scores(queries, _shared_heads(recorder, key, heads, size))
    return Symbol(recorder, (*heads, recorder.tokens, recorder.tokens), meaning)


def _shared_heads(recorder: Recorder, part: Symbol, heads: Sequence[int], size: int) -> Node:
    """Returns keys or values as [KV heads, size], without the copies that grouped-query attention makes of them."""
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
    if weights.meaning.sink_column is not None:
        raise recorder.refusal(OTHER_SOFTMAX)
    values = _shared_heads(recorder, value, weights.shape[:-2], value.shape[-1])
    node = attention_node(recorder, weights.meaning, values)
    return recorder.symbol(node, (*weights.shape[:-1], value.shape[-1]), weights.ndim - 2)


def attention_node(recorder: Recorder, found: Scores, values: Node) -> Node:
    """Returns the node that takes the softmax of these scores and multiplies it by `values` [KV heads, size]."""
    if found.masks not in recorder.windows:
        recorder.windows[found.masks] = window_of(recorder, found.masks)
    window, query_heads = recorder.windows[found.masks], found.query.shape[0]
    weights = {"sinks": found.sinks} if found.sinks else {}
    # A constant added to a row of scores would change the sink's share of the softmax.
    slopes = slopes_of(recorder, found.biases, query_heads, window, exact=bool(found.sinks)) if found.biases else None
    if slopes is not None:
        weights["slopes"] = recorder.weight(slopes, (query_heads,))
    heads = math.lcm(found.key.shape[0], values.shape[0])
    return recorder.node(
        "attention",
        found.query,
        *(_repeated(recorder, part, heads) for part in (found.key, values)),
        weights=weights,
        scale=found.scale * (found.cap or 1.0),
        window=window,
        softcap=found.cap or 0.0,
    )


def _changed(recorder: Recorder, x: Symbol, *others: Any, with_sinks: bool = False, **changes: Any) -> Symbol:
    """Returns the scores `x` with `changes`, broadcast with `others`. Refuses sinks unless `with_sinks` is set."""
    if not isinstance(x.meaning, Scores):
        raise recorder.refusal(OWN_MASK)
    if x.meaning.normalized:
        raise recorder.refusal("changes its attention weights after the softmax")
    if x.meaning.sinks and not with_sinks:
        raise recorder.refusal(OTHER_SOFTMAX)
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
        return _changed(recorder, x, other, **change, biases=tuple(Bias(bias.values * factor) for bias in found.biases))
    real = isinstance(other, Tensor) and not isinstance(other, Symbol)
    if real and not found.masks and found.zeroed is None and bool(((other == 0) | (other == 1)).all()):
        return _changed(recorder, x, other, zeroed=other == 0)
    raise recorder.refusal("scales its attention scores by something other than one fixed number")


def tanh(recorder: Recorder, x: Symbol) -> Symbol:
    result = _changed(recorder, x, cap=1.0)
    if x.meaning.masks or x.meaning.biases or x.meaning.shifted or x.meaning.cap is not None:
        raise recorder.refusal("caps its attention scores twice, or after masking them or adding to them")
    return result


def add(recorder: Recorder, a: Any, b: Any, alpha: float = 1) -> Symbol:
    """Adds a mask, a bias or a tensor that holds both to scores, or to a mask."""
    x, other = _scores_first(a, b if alpha == 1 else b * alpha)
    if _is_additive_mask(x) and not isinstance(other, Symbol):
        return _add_to_mask(recorder, x, other)
    result = _changed(recorder, x, other)
    found, heads, zeroed = result.meaning, result.shape[:-2], result.meaning.zeroed
    if _is_additive_mask(other):
        masks = [other.meaning]
        biases = [bias.broadcast(other.shape[:-2], heads) for bias in other.meaning.biases]
    elif isinstance(other, Symbol):
        raise recorder.refusal(OTHER_BIAS)
    else:
        hidden, biases = _hidden_and_biases(other, heads)
        masks = [] if hidden is None else [mask_of(recorder, ~hidden)]
        if hidden is not None and zeroed is not None and not bool((zeroed & ~hidden).any()):
            zeroed = None
    return _changed(recorder, result, masks=(*found.masks, *masks), biases=(*found.biases, *biases), zeroed=zeroed)


def _is_additive_mask(value: Any) -> bool:
    return means(value, Mask) and value.is_floating_point()


def _add_to_mask(recorder: Recorder, x: Symbol, other: Any) -> Symbol:
    shape = np.broadcast_shapes(x.shape, torch.as_tensor(other).shape)
    hidden, added = _hidden_and_biases(other, shape[:-2])
    masks = [x.meaning, *([] if hidden is None else [mask_of(recorder, ~hidden)])]
    biases = [bias.broadcast(x.shape[:-2], shape[:-2]) for bias in x.meaning.biases]
    return Symbol(recorder, shape, Mask(partial(allowed_by_all, masks), (*biases, *added)))


def _hidden_and_biases(addend: Any, heads: Sequence[int]) -> tuple[Tensor | None, list[Bias]]:
    """Splits a real tensor that is added to scores into the keys that it hides, if any, and its bias, if any."""
    values = torch.atleast_2d(unexpanded(torch.as_tensor(addend)))
    hidden = values <= -_HIDING
    if bool((hidden | (values == 0)).all()):
        return hidden if hidden.any() else None, []
    # In a long context a steep ALiBi slope reaches such values too. Only a mask hides a key from every head, and varies
    # with the query.
    hidden = hidden.reshape(-1, *hidden.shape[-2:]).all(0)
    return hidden if len(hidden) > 1 and hidden.any() else None, [Bias.of(values, heads)]


def unexpanded(values: Tensor) -> Tensor:
    """Returns a real tensor with size 1 on the axes that `expand` made."""
    return values[tuple(slice(None) if stride else slice(1) for stride in values.stride())]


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
    """Accepts a clamp that only keeps a sum of masks from overflowing."""
    x, lowest = _scores_first(a, b)
    _check_hiding(recorder, lowest if highest is None else None)
    return _changed(recorder, x, lowest)


def below(recorder: Recorder, mask: Any, threshold: Any) -> Symbol:
    """Returns `mask < threshold`: the keys that an additive mask hides, as booleans."""
    number = uniform_value(threshold)
    plain = means(mask, Mask) and mask.is_floating_point() and not mask.meaning.biases
    if not plain or number is None or not -_HIDING < number <= 0:
        raise recorder.refusal(OTHER_SOFTMAX if means(mask, Scores) else OWN_MASK)
    return Symbol(recorder, mask.shape, mask.meaning, torch.bool)


def _check_hiding(recorder: Recorder, value: Any) -> None:
    number = uniform_value(value)
    if number is None or not number <= -_HIDING:
        raise recorder.refusal("clamps or overwrites its attention scores")


def softmax(recorder: Recorder, x: Symbol, dim: int, *_: Any, **__: Any) -> Symbol:
    result = _changed(recorder, x, with_sinks=True, normalized=True)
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
    "lt": below,
    "masked_fill": masked_fill,
    "where": where,
    "scaled_dot_product_attention": dot_product_attention,
}
