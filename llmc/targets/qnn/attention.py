"""Lowers attention, one head at a time. The KV cache comes in as 8-bit integers, and the step's own part goes out.

One head's scores fit in the NPU's on-chip memory, where those of all heads at once would go through DDR.
No Transpose comes before a Split: ONNX Runtime would move it past the Split, into a form that the NPU refuses.
"""

from __future__ import annotations

import math

import numpy as np

from llmc.bundle.ports import Role
from llmc.bundle.state import State
from llmc.compiler.ir import Node
from llmc.targets.qnn.builder import Value
from llmc.targets.qnn.grids import HEADROOM, PROBABILITY, SIGNED_UNIT, Affine, activation_grid
from llmc.targets.qnn.lowering import Lowering

# How far a masked score lies below the lowest visible one: e**-24 is negligible, even summed over a long cache.
_MASK_GAP = 24.0


def attention(lowering: Lowering, node: Node, query: Value, key: Value, value: Value) -> Value:
    builder, states = lowering.builder, lowering.interface.states_in(node.attrs["slot"])
    heads, kv_heads = node.shape[0], node.inputs[1].shape[0]
    keys, values = (_cached_heads(lowering, *pair) for pair in zip(states, (key, value), strict=True))

    # With one token, the query heads that share keys are the rows of one product, so those keys are read once.
    parts = kv_heads if lowering.shape.tokens == 1 else heads
    query = builder.times(query, node.attrs["scale"] / (node.attrs["softcap"] or 1))
    softmax, results = _MaskedSoftmax(lowering, node, states[0], parts), []
    for part, rows in enumerate(_split_heads(lowering, query, parts)):
        kv_head = part * kv_heads // parts
        weights = softmax(_scores(lowering, node, rows, keys[kv_head]), part)
        results.append(builder.op("MatMul", activation_grid(node), weights, values[kv_head]))
    return lowering.shaped(builder.concat(results, 2 if lowering.shape.tokens == 1 else 3), node.shape)


def _split_heads(lowering: Lowering, x: Value, parts: int) -> list[Value]:
    """Returns [1, tokens, heads, size] as `parts` tensors of [1, 1, rows, size]."""
    builder, tokens = lowering.builder, lowering.shape.tokens
    return builder.split(x, 2, parts) if tokens == 1 else builder.split(builder.reshape(x, 1, 1, tokens, -1), 3, parts)


def _cached_heads(lowering: Lowering, state: State, x: Value) -> list[Value]:
    """Declares the state's input and output, and returns each head's cached tokens joined with the step's own.

    Transposed keys are [1, 1, size, slots + tokens], and values [1, 1, slots + tokens, size].
    """
    builder, interface, tokens = lowering.builder, lowering.interface, lowering.shape.tokens
    grid, (heads, size) = Affine(state.scale, state.zero_point, np.uint8), state.shape
    output = interface.name("state_out", state)
    if output not in lowering.new_states:  # otherwise an earlier layer shares the state
        new = _split_heads(lowering, builder.convert(x, grid), heads)
        shape = (1, heads, size, tokens) if state.transposed else (1, heads, tokens, size)
        if state.transposed:
            new = [builder.transpose(head, 0, 1, 3, 2) for head in new]
        builder.concat(new, 1, builder.onnx.output(output, grid.dtype, shape))
        lowering.new_states[output] = new
    past = lowering.state_input(state, grid)
    pairs = zip(builder.split(past, 1, heads), lowering.new_states[output], strict=True)
    return [builder.concat(pair, 3 if state.transposed else 2) for pair in pairs]


def _scores(lowering: Lowering, node: Node, query: Value, keys: Value) -> Value:
    builder, cap = lowering.builder, node.attrs["softcap"]
    scores = builder.op("MatMul", _product_grid(node), query, keys)
    return builder.times(builder.op("Tanh", SIGNED_UNIT, scores), cap) if cap else scores


def _product_grid(node: Node) -> Affine:
    assert node.range and node.range.scores
    return Affine.covering(*(HEADROOM * edge / (node.attrs["softcap"] or 1) for edge in node.range.scores))


class _MaskedSoftmax:
    """Turns the scores of each of a layer's `parts` into attention weights, with the mask, ALiBi and sinks.

    The mask and ALiBi subtract no more than they must, and the sums saturate, so they cost no precision.
    """

    def __init__(self, lowering: Lowering, node: Node, state: State, parts: int) -> None:
        self._builder = builder = lowering.builder
        tokens, cap = lowering.shape.tokens, node.attrs["softcap"]
        self._span = state.slots(lowering.shape.cache) + tokens

        def port(role: Role, grid: Affine) -> Value:
            name = lowering.interface.name(role, state)
            return Value(builder.onnx.input(name, grid.dtype, (tokens, self._span)), grid)

        def by_part(role: str) -> list[Value]:
            if role not in node.weights:
                return []
            return builder.split(builder.reshape(builder.stored(node.weights[role]), 1, 1, -1, 1), 2, parts)

        self._slopes, sinks = by_part("slopes"), by_part("sinks")
        scores = SIGNED_UNIT.times(cap) if cap else _product_grid(node)
        self._grid = Affine.covering(scores.low - _MASK_GAP, max(scores.high, sinks[0].grid.high if sinks else 0))
        self._reach = scores.high - scores.low + _MASK_GAP
        masked = builder.convert(port("mask", Affine(1.0, 1, np.uint8)), Affine.covering(-1, 0))
        self._penalty = builder.times(masked, 2 ** math.ceil(math.log2(self._reach)))
        if self._slopes:
            self._distances = port("distances", Affine(1.0, 0))
        self._sinks = [
            builder.op("Mul", self._grid, sink, builder.reshape(builder.filled(1.0, tokens), 1, 1, -1, 1))
            for sink in sinks
        ]

    def __call__(self, scores: Value, part: int) -> Value:
        builder = self._builder
        scores = builder.op("Add", self._grid, scores, self._penalty)
        if self._slopes:
            bias = builder.op("Mul", Affine.covering(0, self._reach), self._distances, self._slopes[part])
            scores = builder.op("Sub", self._grid, scores, bias)
        if not self._sinks:
            return builder.op("Softmax", PROBABILITY, scores, axis=3)
        weights = builder.op("Softmax", PROBABILITY, builder.concat([scores, self._sinks[part]], 3), axis=3)
        return builder.slice(weights, 3, 0, self._span)
