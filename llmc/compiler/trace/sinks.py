"""Rules for attention sinks, in both common forms, and for the row maximum that models subtract before a softmax.

softmax(cat([scores, sinks], -1))[..., :-1] @ values
softmax(scores) @ values * sigmoid(logsumexp(scores, -1) - sinks)
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor

from llmc.compiler.ir import Node
from llmc.compiler.trace import attention, layout
from llmc.compiler.trace.attention import OTHER_SOFTMAX, Scores, unexpanded
from llmc.compiler.trace.symbols import Activation, Meaning, Parameter, Recorder, Symbol, Unusable, means
from llmc.compiler.weights import Weight


@dataclass(frozen=True)
class RowValue(Meaning):
    """One number for each head and query: the largest of its scores, their logsumexp, or the sigmoid of that."""

    kind: Literal["max", "logsumexp", "sigmoid"]
    scores: Scores
    axis: int  # the query axis of the torch shape
    sinks: Weight | None = None  # what was subtracted from the logsumexp


def _sinks(recorder: Recorder, value: Any, shape: Sequence[int], query_axis: int) -> Weight:
    """Returns `value`, which broadcasts to `shape`, as a weight [heads]."""
    if isinstance(value, Symbol) and not means(value, Parameter):
        raise recorder.refusal("computes its attention sinks from its activations")
    while means(value, Parameter) and value.meaning.unexpanded is not None:
        value = value.meaning.unexpanded
    per_head = [1 if axis == query_axis else size for axis, size in enumerate(shape)]
    if not isinstance(value, Symbol):
        value = unexpanded(torch.as_tensor(value, dtype=torch.float32))
        if value.ndim >= len(shape) - query_axis:
            first = value.narrow(query_axis - len(shape), 0, 1)
            value = first if bool((value == first).all()) else value
    if list(torch.broadcast_shapes(value.shape, per_head)) != per_head:
        raise recorder.refusal("has attention sinks that differ from one position to the next")
    return recorder.weight(value.expand(per_head), (math.prod(per_head),))


def _unnormalized(recorder: Recorder, x: Any) -> Scores:
    """Returns the `Scores` of `x`. Refuses them if they are already normalized, shifted, zeroed or joined to sinks."""
    if not means(x, Scores):
        raise recorder.refusal(attention.OWN_MASK)
    if x.meaning.normalized or x.meaning.shifted or x.meaning.sinks or x.meaning.zeroed is not None:
        raise recorder.refusal(OTHER_SOFTMAX)
    return x.meaning


def cat(recorder: Recorder, tensors: Sequence[Any], dim: int = 0) -> Symbol:
    """Joins one column of sinks to the scores, before or after the keys."""
    first = not means(tensors[0], Scores)
    x, column = tensors[-1 if first else 0], tensors[0 if first else -1]
    found = _unnormalized(recorder, x)
    if len(tensors) != 2 or dim % x.ndim != x.ndim - 1 or column.shape != (*x.shape[:-1], 1):
        raise recorder.refusal(OTHER_SOFTMAX)
    sinks = _sinks(recorder, column, column.shape, x.ndim - 2)
    joined = replace(found, sinks=sinks, sink_column=0 if first else recorder.tokens)
    return Symbol(recorder, (*x.shape[:-1], recorder.tokens + 1), joined)


def pad(recorder: Recorder, x: Symbol, sizes: Sequence[int], value: float = 0) -> Symbol:
    if sorted(sizes[:2]) != [0, 1] or any(sizes[2:]):
        raise recorder.refusal(OTHER_SOFTMAX if means(x, Scores) else attention.OWN_MASK)
    column = torch.tensor(float(value)).expand(*x.shape[:-1], 1)
    return cat(recorder, [column, x] if sizes[0] else [x, column], -1)


def slice_(recorder: Recorder, x: Symbol, dim: int = 0, start: Any = None, end: Any = None, step: int = 1) -> Symbol:
    """Drops the column of sinks after the softmax. No other slice may leave anything out."""
    if means(x, Scores) and x.meaning.normalized and x.meaning.sink_column is not None and dim % x.ndim == x.ndim - 1:
        first_key = int(x.meaning.sink_column == 0)
        if range(x.shape[dim])[start:end:step] == range(first_key, first_key + recorder.tokens):
            return Symbol(recorder, (*x.shape[:-1], recorder.tokens), replace(x.meaning, sink_column=None))
    return attention.slice_(recorder, x, dim, start, end, step)


def _reduced(
    kind: Literal["max", "logsumexp"], recorder: Recorder, x: Symbol, dims: Sequence[int] = (), keepdim: bool = False
) -> Symbol:
    found = x.meaning if kind == "max" and means(x, Scores) else _unnormalized(recorder, x)
    if found.normalized or [dim % x.ndim for dim in dims] != [x.ndim - 1]:
        raise recorder.refusal(OTHER_SOFTMAX)
    return Symbol(recorder, (*x.shape[:-1], *[1] * keepdim), RowValue(kind, found, x.ndim - 2))


def max_(recorder: Recorder, x: Any, dim: Any = None, keepdim: bool = False) -> Any:
    if isinstance(dim, Tensor):  # the elementwise overload
        return attention.floor(recorder, x, dim)
    values = _reduced("max", recorder, x, [] if dim is None else [dim], keepdim)
    indices = Unusable(recorder.refusal("picks keys by their attention scores (as sparse attention does)"))
    return values, Symbol(recorder, values.shape, indices, torch.int64)


def _is_row_value(value: Any, kind: str) -> bool:
    return means(value, RowValue) and value.meaning.kind == kind


def _lines_up(row: Symbol, x: Symbol, query_axis: int) -> bool:
    return row.shape == (*x.shape[:-1], 1) and row.meaning.axis == query_axis


def sub(recorder: Recorder, a: Any, b: Any, alpha: float = 1) -> Symbol:
    if alpha == 1 and _is_row_value(a, "logsumexp") and a.meaning.sinks is None:
        return Symbol(recorder, a.shape, replace(a.meaning, sinks=_sinks(recorder, b, a.shape, a.meaning.axis)))
    if _is_row_value(b, "max") and means(a, Scores) and not a.meaning.normalized and _lines_up(b, a, a.ndim - 2):
        return Symbol(recorder, a.shape, replace(a.meaning, shifted=True))
    raise recorder.refusal(OTHER_SOFTMAX)


def sigmoid(recorder: Recorder, x: Symbol) -> Symbol:
    if not _is_row_value(x, "logsumexp"):
        raise recorder.refusal(OTHER_SOFTMAX)
    sinks = x.meaning.sinks or _sinks(recorder, 0.0, x.shape, x.meaning.axis)
    return Symbol(recorder, x.shape, replace(x.meaning, kind="sigmoid", sinks=sinks))


def mul(recorder: Recorder, a: Any, b: Any) -> Symbol:
    """Records the product of attention's weights or result with the sigmoid gate, as attention with sinks."""
    gate, x = (a, b) if means(a, RowValue) else (b, a)
    if _is_row_value(gate, "sigmoid"):
        plain, with_sinks = gate.meaning.scores, replace(gate.meaning.scores, sinks=gate.meaning.sinks)
        if means(x, Scores) and x.meaning == replace(plain, normalized=True) and _lines_up(gate, x, x.ndim - 2):
            return Symbol(recorder, x.shape, replace(with_sinks, normalized=True))
        if means(x, Activation) and x.activation.node.op == "attention" and _lines_up(gate, x, x.activation.axis):
            values = x.activation.node.inputs[2]
            # The recorder gives equal computations one node, so this tells whether `x` came from the same scores.
            if attention.attention_node(recorder, plain, values) is x.activation.node:
                node = attention.attention_node(recorder, with_sinks, values)
                return recorder.symbol(node, x.shape, x.activation.axis)
    raise recorder.refusal(OTHER_SOFTMAX)


def _moved(rule: Callable[..., Symbol], recorder: Recorder, x: Symbol, *args: Any) -> Symbol:
    """Applies a layout rule to a row value. The heads must stay in their order."""
    heads = Node("input", attrs={"shape": (x.numel() // recorder.tokens,)})
    result = rule(recorder, recorder.symbol(heads, x.shape, x.meaning.axis), *args)
    if result.activation.node is not heads:
        raise recorder.refusal(OTHER_SOFTMAX)
    return Symbol(recorder, result.shape, replace(x.meaning, axis=result.activation.axis))


_MOVES = ("view", "reshape", "_unsafe_view", "unsqueeze", "squeeze", "permute", "transpose", "slice")

# For calls on scores or masks. They take precedence over those of `attention`.
SCORE_RULES: dict[str, Callable[..., Any]] = {
    "cat": cat,
    "constant_pad_nd": pad,
    "slice": slice_,
    "max": max_,
    "amax": partial(_reduced, "max"),
    "logsumexp": partial(_reduced, "logsumexp"),
}

# For calls on row values.
ROW_RULES: dict[str, Callable[..., Any]] = {
    **{name: partial(_moved, layout.RULES[name]) for name in _MOVES},
    "sub": sub,
    "sigmoid": sigmoid,
    "mul": mul,
}
