"""Lowers attention. The KV cache comes in as 8-bit integers, and the step's own part goes out."""

from __future__ import annotations

import math

import numpy as np

from llmc.compiler.ir import Node
from llmc.targets.qnn.builder import Value
from llmc.targets.qnn.grids import HEADROOM, PROBABILITY, SIGNED_UNIT, Affine, activation_grid, cache_grid
from llmc.targets.qnn.lowering import Lowering

# How far a hidden score lies below the lowest visible one: e**-24 is nothing, even summed over a long cache.
_HIDDEN_GAP = 24.0


def attention(lowering: Lowering, node: Node, query: Value, key: Value, value: Value) -> Value:
    builder, tokens = lowering.builder, lowering.shape.tokens
    (heads, size), shared, span = node.inputs[0].shape, node.inputs[1].shape[0], lowering.shape.cache + tokens
    keys, values = _cached(lowering, node, "key", key), _cached(lowering, node, "value", value)

    # The heads that share a key head become more rows of one product, so the cache is never repeated.
    stacked = (1, shared, heads // shared * tokens)
    query = builder.times(query, node.attrs["scale"] / (node.attrs["softcap"] or 1))
    query = builder.reshape(builder.transpose(query, 0, 2, 1, 3), *stacked, size)
    scores = builder.reshape(_scores(lowering, node, query, keys), 1, heads, tokens, span)
    weights = builder.op("Softmax", PROBABILITY, _masked(lowering, scores, node.attrs["window"]), axis=3)
    mixed = builder.op("MatMul", activation_grid(node), builder.reshape(weights, *stacked, span), values)
    return builder.transpose(builder.reshape(mixed, 1, heads, tokens, node.shape[1]), 0, 2, 1, 3)


def _cached(lowering: Lowering, node: Node, role: str, x: Value) -> Value:
    """[1, heads, cache + tokens, size]"""
    builder, source = lowering.builder, node.inputs[1 if role == "key" else 2]
    grid, (heads, size), name = cache_grid(source), source.shape, f"{role}_{node.attrs['slot']}"
    past = Value(builder.onnx.input(f"past_{name}", grid.dtype, (1, heads, lowering.shape.cache, size)), grid)
    output = builder.onnx.output(f"new_{name}", grid.dtype, (1, heads, lowering.shape.tokens, size))
    return builder.op("Concat", grid, past, builder.convert(builder.transpose(x, 0, 2, 1, 3), grid, output), axis=2)


def _scores(lowering: Lowering, node: Node, query: Value, keys: Value) -> Value:
    assert node.range and node.range.scores
    builder, cap = lowering.builder, node.attrs["softcap"]
    grid = Affine.covering(*(HEADROOM * edge / (cap or 1) for edge in node.range.scores))
    scores = builder.op("MatMul", grid, query, builder.transpose(keys, 0, 1, 3, 2))
    return builder.times(builder.op("Tanh", SIGNED_UNIT, scores), cap) if cap else scores


def _masked(lowering: Lowering, scores: Value, window: int) -> Value:
    """The penalty is no larger than it must be, and the sum saturates, so that masking costs no precision."""
    builder, shape, grid = lowering.builder, lowering.shape, scores.grid
    name = builder.onnx.input(
        f"mask_{window}" if window else "mask", np.uint8, (shape.tokens, shape.cache + shape.tokens)
    )
    hidden = builder.convert(Value(name, Affine(1.0, 1, np.uint8)), Affine.covering(-1, 0))
    penalty = builder.times(hidden, 2 ** math.ceil(math.log2(grid.high - grid.low + _HIDDEN_GAP)))
    return builder.op("Add", Affine.covering(grid.low - _HIDDEN_GAP, grid.high), scores, penalty)
