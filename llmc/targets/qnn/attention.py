"""Lowers attention. The KV cache comes in as 8-bit integers, and the step's own part goes out."""

from __future__ import annotations

import math

import numpy as np

from llmc.bundle.state import State
from llmc.compiler.ir import Node
from llmc.targets.qnn.builder import Value
from llmc.targets.qnn.grids import HEADROOM, PROBABILITY, SIGNED_UNIT, Affine, activation_grid
from llmc.targets.qnn.lowering import Lowering

# How far a hidden score lies below the lowest visible one: e**-24 is nothing, even summed over a long cache.
_HIDDEN_GAP = 24.0


def attention(lowering: Lowering, node: Node, query: Value, key: Value, value: Value) -> Value:
    builder, tokens, states = lowering.builder, lowering.shape.tokens, lowering.interface.states_in(node.attrs["slot"])
    (heads, size), shared = node.inputs[0].shape, node.inputs[1].shape[0]
    span = states[0].slots(lowering.shape.cache) + tokens
    keys, values = (_cached(lowering, *pair) for pair in zip(states, (key, value), strict=True))

    # The heads that share a key head become more rows of one product, so the cache is never repeated.
    stacked = (1, shared, heads // shared * tokens)
    query = builder.times(query, node.attrs["scale"] / (node.attrs["softcap"] or 1))
    query = builder.reshape(builder.transpose(query, 0, 2, 1, 3), *stacked, size)
    scores = builder.reshape(_scores(lowering, node, query, keys), 1, heads, tokens, span)
    weights = _softmax(lowering, node, _masked(lowering, node, states[0], scores), span)
    mixed = builder.op("MatMul", activation_grid(node), builder.reshape(weights, *stacked, span), values)
    return builder.transpose(builder.reshape(mixed, 1, heads, tokens, node.shape[1]), 0, 2, 1, 3)


def _cached(lowering: Lowering, state: State, x: Value) -> Value:
    """Declares the state's input and output, and returns them joined: [1, heads, slots + tokens, size]."""
    builder, interface = lowering.builder, lowering.interface
    grid, (heads, size) = Affine(state.scale, state.zero_point, np.uint8), state.shape
    past = builder.onnx.input(interface.name("state_in", state), grid.dtype, state.tensor_shape(lowering.shape.cache))
    output = interface.name("state_out", state)
    if any(item.name == output for item in builder.onnx.graph.output):  # an earlier layer shares the state
        new = Value(output, grid)
    else:
        builder.onnx.output(output, grid.dtype, (1, heads, lowering.shape.tokens, size))
        new = builder.convert(builder.transpose(x, 0, 2, 1, 3), grid, output)
    return builder.op("Concat", grid, Value(past, grid), new, axis=2)


def _scores(lowering: Lowering, node: Node, query: Value, keys: Value) -> Value:
    assert node.range and node.range.scores
    builder, cap = lowering.builder, node.attrs["softcap"]
    grid = Affine.covering(*(HEADROOM * edge / (cap or 1) for edge in node.range.scores))
    scores = builder.op("MatMul", grid, query, builder.transpose(keys, 0, 1, 3, 2))
    return builder.times(builder.op("Tanh", SIGNED_UNIT, scores), cap) if cap else scores


def _masked(lowering: Lowering, node: Node, state: State, scores: Value) -> Value:
    """Adds the mask and ALiBi. Each is no larger than it must be, and the sums saturate, so they cost no precision."""
    builder, tokens, grid = lowering.builder, lowering.shape.tokens, scores.grid
    shape = (tokens, state.slots(lowering.shape.cache) + tokens)
    sinks = builder.stored(node.weights["sinks"]).grid if "sinks" in node.weights else grid
    total = Affine.covering(grid.low - _HIDDEN_GAP, max(grid.high, sinks.high))
    reach = grid.high - grid.low + _HIDDEN_GAP
    name = builder.onnx.input(lowering.interface.name("mask", state), np.uint8, shape)
    hidden = builder.convert(Value(name, Affine(1.0, 1, np.uint8)), Affine.covering(-1, 0))
    scores = builder.op("Add", total, scores, builder.times(hidden, 2 ** math.ceil(math.log2(reach))))
    if "slopes" not in node.weights:
        return scores
    distances = Value(builder.onnx.input(lowering.interface.name("distances", state), np.uint16, shape), Affine(1.0, 0))
    slopes = builder.reshape(builder.stored(node.weights["slopes"]), 1, node.shape[0], 1, 1)
    return builder.op("Sub", total, scores, builder.op("Mul", Affine.covering(0, reach), distances, slopes))


def _softmax(lowering: Lowering, node: Node, scores: Value, span: int) -> Value:
    builder = lowering.builder
    if "sinks" not in node.weights:
        return builder.op("Softmax", PROBABILITY, scores, axis=3)
    sinks = builder.reshape(builder.stored(node.weights["sinks"]), 1, node.shape[0], 1, 1)
    column = builder.op(
        "Mul", scores.grid, sinks, builder.reshape(builder.filled(1.0, lowering.shape.tokens), 1, 1, -1, 1)
    )
    shares = builder.op("Softmax", PROBABILITY, builder.op("Concat", scores.grid, scores, column, axis=3), axis=3)
    return builder.slice(shares, 3, 0, span)
