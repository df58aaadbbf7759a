"""Lowers rotary positions, and attention over a cache that the caller keeps."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from llmc.compiler.ir import Node
from llmc.compiler.weights import Weight
from llmc.targets.executorch.form import mask_name
from llmc.targets.executorch.quantization import HEADROOM, from_int16, peak, to_int16
from llmc.targets.executorch.values import Value, binary, concat, matmul, narrow, permute, unary, view

if TYPE_CHECKING:
    from llmc.targets.executorch.lowering import Lowering

_FLOAT_MASK = 1e30
_NEGLIGIBLE = 20.0  # a score this far below another has no weight in 16 bits


def rope(lowering: Lowering, node: Node, x: Value) -> Value:
    """x * [cos, cos] + swapped(x) * [-sin, sin]"""
    tokens, heads, size = x.shape
    pairs, interleaved = node.weights["cos"].shape[1], node.attrs["interleaved"]
    cos, sin = lowering.once(_tables, lowering, node.weights["cos"], node.weights["sin"], interleaved)
    turned = view(narrow(x, 2, 0, 2 * pairs), tokens, heads, *cos.shape[2:])
    axis, half = len(cos.shape) - 1, cos.shape[-1] // 2
    swapped = concat([narrow(turned, axis, half, 2 * half), narrow(turned, axis, 0, half)], axis)
    terms = (lowering.rounded_as(node, binary("mul", *factors)) for factors in ((turned, cos), (swapped, sin)))
    turned = view(binary("add", *terms), tokens, heads, 2 * pairs)
    return turned if 2 * pairs == size else concat([turned, narrow(x, 2, 2 * pairs, size)], 2)


def _tables(lowering: Lowering, cos_table: Weight, sin_table: Weight, interleaved: bool) -> list[Value]:
    shape = (lowering.shape.tokens, 1, -1, *([1] if interleaved else []))
    cos, sin = (view(lowering.at_positions(table), *shape) for table in (cos_table, sin_table))
    largest = float(torch.hypot(cos_table.read_rows(0, 1), sin_table.read_rows(0, 1)).max())
    halves = ([cos, cos], [unary("neg", sin), sin])
    return [lowering.rounded(concat(parts, len(shape) - 1), largest) for parts in halves]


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
