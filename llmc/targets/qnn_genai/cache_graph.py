"""The CPU graph that stores a step's keys and values in the buffers that onnxruntime-genai allocates.

Every buffer is declared as [1, heads, slots, size]. The bytes of a key buffer are those of [1, heads, size, slots].
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from llmc.bundle.ports import Interface
from llmc.bundle.state import State
from llmc.targets.onnx.builder import OnnxBuilder
from llmc.targets.qnn_genai.host_graphs import PAST_KEYS, PRESENT_KEYS, PRESENT_VALUES, SLOTS, counter_slot


def cache_update(interfaces: Sequence[Interface], context: int, for_prompt: bool) -> OnnxBuilder:
    """Builds the graph. The runtime binds a `past` and its `present` to one buffer, so ScatterND writes in place."""
    builder = OnnxBuilder("cache")
    op, constant = builder.op, builder.constant
    slots = builder.input(SLOTS, np.int64, ["real_tokens"])
    count, slot_column = op("Shape", slots), builder.reshape(slots, -1, 1)

    for interface, state in {state.name: (item, state) for item in interfaces for state in item.states}.values():
        heads, size = state.shape
        shape = [1, heads, context, size]
        past = builder.input(interface.name("state_in", state), np.uint8, shape)
        new_shape: list[int | str] = [1, heads, size, "tokens"] if state.transposed else [1, heads, "tokens", size]
        new = builder.input(interface.name("state_out", state), np.uint8, new_shape)
        real = op("Slice", new, constant([0]), count, constant([new_shape.index("tokens")]))
        if not state.transposed:
            update = _indices(builder, heads, [slot_column], rank=4), real
        elif for_prompt and context % size == 0:
            update = _key_rows(builder, state, context, past, real, slots)
        else:
            update = _key_elements(builder, state, context, slot_column), real
        present = PRESENT_KEYS if state.transposed else PRESENT_VALUES
        builder.node("ScatterND", [past, *update], [builder.output(present % state.slot, np.uint8, shape)])

    slot, shape = counter_slot(interfaces), [1, 1, context, 1]
    marks = builder.reshape(op("Expand", constant(1, np.uint8), count), 1, 1, -1, 1)
    inputs = [builder.input(PAST_KEYS % slot, np.uint8, shape), _indices(builder, 1, [slot_column], rank=4), marks]
    builder.node("ScatterND", inputs, [builder.output(PRESENT_KEYS % slot, np.uint8, shape)])
    return builder


def _key_elements(builder: OnnxBuilder, state: State, context: int, slot_column: str) -> str:
    """Returns ScatterND's index for each element of the new keys."""
    op, constant, (heads, size) = builder.op, builder.constant, state.shape
    offsets = op("Add", _channel_starts(builder, size, context), slot_column)
    return _indices(builder, heads, [op("Div", offsets, constant(size)), op("Mod", offsets, constant(size))], rank=5)


def _key_rows(builder: OnnxBuilder, state: State, context: int, past: str, new: str, slots: str) -> tuple[str, str]:
    """Returns ScatterND's indices and updates for whole rows, which is much faster than by element for many tokens.

    The cache's length must be a multiple of the head size. Each declared row is then a run of one channel's slots.
    """
    op, constant, (heads, size) = builder.op, builder.constant, state.shape
    first, last = (op("Div", op("Gather", slots, constant(index)), constant(size)) for index in (0, -1))
    runs = builder.reshape(op("Range", first, op("Add", last, constant(1)), constant(1)), -1, 1)
    indices = _indices(builder, heads, [op("Add", _channel_starts(builder, size, context // size), runs)], rank=5)
    old = builder.reshape(op("GatherND", past, indices), 1, heads, size, -1)
    begin = op("Mod", op("Gather", slots, constant([0])), constant(size))
    before = op("Slice", old, constant([0]), begin, constant([3]))
    after = op("Slice", old, op("Add", begin, op("Shape", slots)), constant([context]), constant([3]))
    return indices, builder.reshape(op("Concat", before, new, after, axis=3), 1, heads, size, -1, size)


def _channel_starts(builder: OnnxBuilder, size: int, stride: int) -> str:
    return builder.constant(stride * np.arange(size).reshape(-1, 1, 1))


def _indices(builder: OnnxBuilder, heads: int, inner: Sequence[str], rank: int) -> str:
    """Returns the indices (0, head, *inner) of every head, in `rank` axes. Each of `inner` has a last axis of 1."""
    op, constant = builder.op, builder.constant
    head = constant(np.arange(heads).reshape(1, heads, *[1] * (rank - 2)))
    shape = op("Shape", op("Add", head, inner[0]))
    return op("Concat", *(op("Expand", part, shape) for part in (constant(0), head, *inner)), axis=-1)
