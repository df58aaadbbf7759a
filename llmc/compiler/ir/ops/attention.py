"""Causal attention, whose state is the KV cache."""

from __future__ import annotations

import math

import torch
from torch import Tensor
from torch.nn import functional

from llmc.compiler.ir.node import Node, Op, StateSpec, define
from llmc.compiler.ir.signature import REQUIRED, Dims, Signature, Step, expect

_SCORES_AT_ONCE = 2**24
_FEATURES = {"sinks": "sinks", "slopes": "alibi"}  # by the role of the weight that needs it


def _attention_shape(given: Signature) -> Dims:
    query, key, value = given.inputs
    fits = all(len(shape) == 2 for shape in given.inputs) and query[1] == key[1] and key[0] == value[0]
    expect(fits and query[0] % key[0] == 0, f"query, key and value must be [heads, size], not {given.inputs}")
    for role, weight in given.weights.items():
        expect(weight.shape == query[:1], f"its {role} need one value for each of {query[0]} query heads, not {weight}")
    return query[0], value[1]


def visible(length: int, window: int, device: torch.device | None = None) -> Tensor:
    """Returns the causal mask [query, key], limited to a sliding window if `window` is not 0."""
    index = torch.arange(length, device=device)
    distance = index[:, None] - index
    return (distance >= 0) & (distance < (window or length))


def attention_scores(node: Node, query: Tensor, key: Tensor) -> Tensor:
    """Returns one sequence's scores [heads, query, key], scaled and capped, with no mask or bias."""
    key = key.repeat_interleave(query.shape[1] // key.shape[1], 1)
    scores = torch.einsum("qhd,khd->hqk", query, key) * node.attrs["scale"]
    cap = node.attrs["softcap"]
    return torch.tanh(scores / cap) * cap if cap else scores


def attention_weights(scores: Tensor, window: int, sinks: Tensor | None = None, slopes: Tensor | None = None) -> Tensor:
    """Returns the masked softmax of scores [heads, query, key], whose queries are at the positions of the last keys.

    `sinks` and `slopes` have a value for each of these heads. With sinks, a row sums to less than 1.
    """
    queries, keys = scores.shape[1:]
    index = torch.arange(keys, device=scores.device)
    distance = index[keys - queries :, None] - index
    if slopes is not None:
        scores = scores - slopes[:, None, None] * distance
    scores = scores.masked_fill((distance < 0) | (distance >= (window or keys)), -math.inf)
    if sinks is None:
        return scores.softmax(-1)
    return torch.cat([scores, sinks[:, None, None].expand(-1, queries, 1)], -1).softmax(-1)[..., :-1]


def _attend(node: Node, query: Tensor, key: Tensor, value: Tensor, **weights: Tensor) -> Tensor:
    length, window = len(query), node.attrs["window"]
    if node.attrs["softcap"] or weights:
        value = value.repeat_interleave(query.shape[1] // value.shape[1], 1)
        rows, blocks = max(1, _SCORES_AT_ONCE // (query.shape[1] * length)), []
        for start in range(0, length, rows):
            scores = attention_scores(node, query[start : start + rows], key[: start + rows])
            shares = attention_weights(scores, window, **weights)
            blocks.append(torch.einsum("hqk,khd->qhd", shares, value[: start + rows]))
        return torch.cat(blocks)
    mask = visible(length, window, query.device) if 0 < window < length else None
    query, key, value = (part.transpose(0, 1)[None] for part in (query, key, value))
    return functional.scaled_dot_product_attention(
        query, key, value, mask, is_causal=mask is None, scale=node.attrs["scale"], enable_gqa=True
    )[0].transpose(0, 1)


def _attention(step: Step, node: Node, *inputs: Tensor) -> Tensor:
    sequences = zip(*(part.split(list(step.lengths)) for part in inputs), strict=True)
    weights = {role: step.read(weight) for role, weight in node.weights.items()}
    return torch.cat([_attend(node, *sequence, **weights) for sequence in sequences])


def _kv_cache(node: Node) -> list[StateSpec]:
    sources = {"key": node.inputs[1], "value": node.inputs[2]}
    return [StateSpec(role, source, source.shape, node.attrs["window"]) for role, source in sources.items()]


def _features(node: Node) -> frozenset[str]:
    return frozenset(_FEATURES[role] for role in node.weights)


# 0 disables `window` and `softcap`. `slot` is the index of the node's keys and values in the KV cache.
# `sinks` [query heads] is an extra logit in each head's softmax, with no value vector.
# `slopes` [query heads] is ALiBi: `slope * (key position - query position)` is added to the scaled and capped scores.
define(
    "attention",
    Op(
        3,
        _attention_shape,
        _attention,
        {"scale": REQUIRED, "window": 0, "softcap": 0.0, "slot": None},
        optional_weights=("sinks", "slopes"),
        state=_kv_cache,
        features=_features,
    ),
)
