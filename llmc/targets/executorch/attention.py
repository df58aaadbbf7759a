"""Lowers attention over a KV cache that the caller keeps."""

from __future__ import annotations

import torch

from llmc.compiler.ir import Node
from llmc.targets.executorch.form import mask_name
from llmc.targets.executorch.lowering import Lowering
from llmc.targets.executorch.quantization import HEADROOM, from_int16, peak, to_int16
from llmc.targets.executorch.values import Value, binary, concat, matmul, narrow, permute, unary, view

_FLOAT_MASK = 1e30
_NEGLIGIBLE = 20.0  # a score this far below another has no weight in 16 bits


def attention(lowering: Lowering, node: Node, query: Value, key: Value, value: Value) -> Value:
    """Query heads that share a key head become more rows of one product, so the cache is never repeated."""
    (tokens, heads, size), cache = query.shape, lowering.shape.cache
    past_key, key = _cached(lowering, node, "key", node.inputs[1], key)
    past_value, value = _cached(lowering, node, "value", node.inputs[2], value)
    query = binary("mul", query, node.attrs["scale"])
    if lowering.form.static:
        query = lowering.rounded(query, peak(node.inputs[0]) * abs(node.attrs["scale"]))
    query = view(permute(query, 1, 0, 2), key.shape[0], -1, size)
    if query.shape[1] >= size:  # the scores outweigh the cache, so it is the cache that gets copied
        scores = matmul(query, permute(concat([past_key, key], 1), 0, 2, 1))
        mixed = matmul(_weights(lowering, node, scores), concat([past_value, value], 1))
    else:
        columns = permute(query, 0, 2, 1)
        scores = permute(concat([matmul(past_key, columns), matmul(key, columns)], 1), 0, 2, 1)
        weights = _weights(lowering, node, scores)
        past = matmul(narrow(weights, 2, 0, cache), past_value)
        own = matmul(narrow(weights, 2, cache, cache + tokens), value)
        mixed = binary("add", *(lowering.rounded_as(node.inputs[2], part) for part in (past, own)))
    return permute(view(mixed, heads, tokens, -1), 1, 0, 2)


def _cached(lowering: Lowering, node: Node, role: str, source: Node, new: Value) -> tuple[Value, Value]:
    """The cache's part and this step's, as floats [heads, positions, size]. Declares the input and the output."""
    static, slot, new = lowering.form.static, node.attrs["slot"], permute(new, 1, 0, 2)
    shape = (new.shape[0], lowering.shape.cache, new.shape[2])
    past = view(lowering.input(f"past_{role}_{slot}", (1, *shape), torch.int16 if static else torch.float32), *shape)
    lowering.outputs[f"new_{role}_{slot}"] = view(to_int16(new, peak(source)) if static else new, 1, *new.shape)
    return from_int16(past, peak(source)) if static else past, new


def _weights(lowering: Lowering, node: Node, scores: Value) -> Value:
    largest, depth = 0.0, _FLOAT_MASK
    if lowering.form.static:
        assert node.range is not None and node.range.scores is not None
        largest = HEADROOM * max(map(abs, node.range.scores))
        depth = 2 * largest + _NEGLIGIBLE
    by_head = lowering.rounded(view(scores, node.shape[0], lowering.shape.tokens, -1), largest)
    if cap := node.attrs["softcap"]:
        by_head = binary("mul", unary("tanh", binary("mul", by_head, 1 / cap)), cap)
    masked = binary("add", by_head, lowering.once(_mask_bias, lowering, node.attrs["window"], depth))
    # Hidden scores may clip, as long as they stay well below every visible one.
    weights = unary("_softmax", lowering.rounded(masked, largest + _NEGLIGIBLE), -1, False)
    return view(lowering.rounded(weights, 1.0), *scores.shape)


def _mask_bias(lowering: Lowering, window: int, depth: float) -> Value:
    """0 where a token may look, and -depth elsewhere."""
    shape = lowering.shape
    mask = lowering.input(mask_name(window), (shape.tokens, shape.cache + shape.tokens))
    return binary("mul", binary("sub", view(mask, 1, *mask.shape), 1.0), depth)
