"""Causal attention, whose state is the KV cache."""

from __future__ import annotations

import math

import torch
from torch import Tensor
from torch.nn import functional

from llmc.compiler.ir.node import Node, Op, StateSpec, define
from llmc.compiler.ir.signature import REQUIRED, Dims, Signature, Step, expect


def _attention_shape(given: Signature) -> Dims:
    query, key, value = given.inputs
    fits = all(len(shape) == 2 for shape in given.inputs) and query[1] == key[1] and key[0] == value[0]
    expect(fits and query[0] % key[0] == 0, f"query, key and value must be [heads, size], not {given.inputs}")
    return query[0], value[1]


def visible(length: int, window: int, device: torch.device | None = None) -> Tensor:
    """[query, key]: causal, and within `window` positions if that is not 0."""
    index = torch.arange(length, device=device)
    distance = index[:, None] - index
    return (distance >= 0) & (distance < (window or length))


def attention_scores(node: Node, query: Tensor, key: Tensor) -> Tensor:
    """[heads, query, key] for one sequence, scaled and capped but not masked."""
    key = key.repeat_interleave(query.shape[1] // key.shape[1], 1)
    scores = torch.einsum("qhd,khd->hqk", query, key) * node.attrs["scale"]
    cap = node.attrs["softcap"]
    return torch.tanh(scores / cap) * cap if cap else scores


def _attend(node: Node, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    length, window = len(query), node.attrs["window"]
    if node.attrs["softcap"]:
        scores = attention_scores(node, query, key).masked_fill(~visible(length, window, query.device), -math.inf)
        value = value.repeat_interleave(query.shape[1] // value.shape[1], 1)
        return torch.einsum("hqk,khd->qhd", scores.softmax(-1), value)
    mask = visible(length, window, query.device) if 0 < window < length else None
    query, key, value = (part.transpose(0, 1)[None] for part in (query, key, value))
    return functional.scaled_dot_product_attention(
        query, key, value, mask, is_causal=mask is None, scale=node.attrs["scale"], enable_gqa=True
    )[0].transpose(0, 1)


def _attention(step: Step, node: Node, *inputs: Tensor) -> Tensor:
    sequences = zip(*(part.split(list(step.lengths)) for part in inputs), strict=True)
    return torch.cat([_attend(node, *sequence) for sequence in sequences])


def _kv_cache(node: Node) -> list[StateSpec]:
    sources = {"key": node.inputs[1], "value": node.inputs[2]}
    return [StateSpec(role, source, source.shape, node.attrs["window"]) for role, source in sources.items()]


# `window` and `softcap` are off at 0. `slot` numbers its keys and values in the cache.
define(
    "attention",
    Op(
        3, _attention_shape, _attention, {"scale": REQUIRED, "window": 0, "softcap": 0.0, "slot": None}, state=_kv_cache
    ),
)
