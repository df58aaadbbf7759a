"""Lowers attention over a KV cache that the caller keeps."""

from __future__ import annotations

import torch

from llmc.bundle.state import State
from llmc.compiler.ir import Node
from llmc.targets.executorch.lowering import Lowering
from llmc.targets.executorch.quantization import HEADROOM, from_integers, peak, to_integers
from llmc.targets.executorch.values import (
    Value,
    binary,
    concat,
    constant,
    converted,
    matmul,
    narrow,
    permute,
    unary,
    view,
)

_FLOAT_MASK = 1e30
_NEGLIGIBLE = 20.0  # a score this far below another has no weight in 16 bits


def attention(lowering: Lowering, node: Node, query: Value, key: Value, value: Value) -> Value:
    """Lowers attention. Query heads that share a KV head become extra matmul rows, so the cache is not repeated."""
    (tokens, heads, size), states = query.shape, lowering.interface.states_in(node.attrs["slot"])
    cache = states[0].slots(lowering.shape.cache)
    (past_key, key), (past_value, value) = (_cached(lowering, *pair) for pair in zip(states, (key, value), strict=True))
    query = binary("mul", query, node.attrs["scale"])
    if lowering.form.static:
        query = lowering.rounded(query, peak(node.inputs[0]) * abs(node.attrs["scale"]))
    query = view(permute(query, 1, 0, 2), key.shape[0], -1, size)
    if query.shape[1] >= size:  # the scores are larger than the cache, so concatenate the cache instead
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


def _cached(lowering: Lowering, state: State, new: Value) -> tuple[Value, Value]:
    """Declares a state's input and output. Returns its past and new rows, as floats [heads, slots, size]."""
    shape, dtype, new = state.tensor_shape(lowering.shape.cache), getattr(torch, state.dtype), permute(new, 1, 0, 2)
    past = view(lowering.input(lowering.interface.name("state_in", state), shape, dtype), *shape[1:])
    output, stored = lowering.interface.name("state_out", state), view(new, 1, *new.shape)
    if dtype.is_floating_point:
        lowering.outputs.setdefault(output, converted(stored, dtype))
        return converted(past, torch.float32), new
    lowering.outputs.setdefault(output, to_integers(stored, state.scale, dtype))
    if dtype == torch.int8:  # round them like cached rows, so that the reply does not depend on step boundaries
        new = from_integers(to_integers(new, state.scale, dtype), state.scale)
    return from_integers(past, state.scale), new


def _weights(lowering: Lowering, node: Node, scores: Value) -> Value:
    """Returns the attention weights, the masked softmax of `scores` [key heads, rows, slots + tokens]."""
    state = lowering.interface.states_in(node.attrs["slot"])[0]
    largest, depth = 0.0, _FLOAT_MASK
    if lowering.form.static:
        assert node.range is not None and node.range.scores is not None
        largest = HEADROOM * max(map(abs, node.range.scores))
        depth = 2 * largest + _NEGLIGIBLE
    heads, tokens, span = node.shape[0], lowering.shape.tokens, scores.shape[2]
    by_head = lowering.rounded(view(scores, heads, tokens, span), largest)
    if cap := node.attrs["softcap"]:
        by_head = binary("mul", unary("tanh", binary("mul", by_head, 1 / cap)), cap)
    if "slopes" in node.weights:
        distances = lowering.input(lowering.interface.name("distances", state), (tokens, span))
        slopes = view(lowering.constants.floats(node.weights["slopes"]), heads, 1, 1)
        by_head = binary("sub", by_head, binary("mul", view(distances, 1, tokens, span), slopes))
    masked = binary(
        "add", by_head, lowering.once(_mask_bias, lowering, lowering.interface.name("mask", state), span, depth)
    )
    if "sinks" in node.weights:
        sinks = node.weights["sinks"].read()
        masked = concat([masked, constant(sinks.view(heads, 1, 1).expand(heads, tokens, 1))], 2)
        largest = max(largest, float(sinks.max()))
    # Masked scores may clip, as long as they stay well below every unmasked one.
    weights = unary("_softmax", lowering.rounded(masked, largest + _NEGLIGIBLE), -1, False)
    return view(narrow(lowering.rounded(weights, 1.0), 2, 0, span), *scores.shape)


def _mask_bias(lowering: Lowering, name: str, span: int, depth: float) -> Value:
    """Returns the additive mask: 0 where a token may attend, and -depth elsewhere."""
    mask = lowering.input(name, (lowering.shape.tokens, span))
    return binary("mul", binary("sub", view(mask, 1, *mask.shape), 1.0), depth)
