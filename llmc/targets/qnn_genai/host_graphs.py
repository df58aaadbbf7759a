"""The small CPU graphs that do for onnxruntime-genai what llmc's runtime does around the stages. They hold no weights.

The stock runtime pads each step on the right, and gives each generator a zeroed buffer for every key and value. These
graphs count the cached tokens themselves, in one more such buffer. The runtime's own count includes the padding if two
prompts follow each other.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from llmc.bundle.ports import Interface
from llmc.targets.onnx.builder import OnnxBuilder

IDS, LOGITS, LAST_HIDDEN = "input_ids", "logits", "last_hidden"
PAST_KEYS, PAST_VALUES = "past_key_%d", "past_value_%d"
PRESENT_KEYS, PRESENT_VALUES = "present_key_%d", "present_value_%d"
SLOTS = "written_slots"  # the KV cache slot of each of the step's real tokens
_LONGEST_DISTANCE = np.iinfo(np.uint16).max


def counter_slot(interfaces: Sequence[Interface]) -> int:
    """Returns the index of the buffer that holds a 1 for each filled slot. It follows those of the layers."""
    return 1 + max(state.slot for interface in interfaces for state in interface.states)


def step_inputs(interfaces: Sequence[Interface], context: int, pad_id: int) -> OnnxBuilder:
    """Builds the graph that makes the stages' ids, positions, masks and ALiBi distances, for any token count."""
    builder = OnnxBuilder("inputs")
    op, constant = builder.op, builder.constant
    ids = builder.reshape(builder.input(IDS, np.int32, [1, "tokens"]), -1)
    filled = builder.input(PAST_KEYS % counter_slot(interfaces), np.uint8, [1, 1, context, 1])
    start = op("ReduceSum", builder.cast(filled, np.int32), keepdims=0)

    def number(value: int) -> str:
        return constant(value, np.int32)

    real = op("Less", ids, number(pad_id))
    positions = op("Range", start, op("Add", start, builder.cast(op("Size", ids), np.int32)), number(1))
    slots = op("Range", number(0), number(context), number(1))
    # A mask's columns are the cache's slots, then the step's tokens. An empty slot counts as a token in the future.
    columns = op("Concat", op("Where", op("Less", slots, start), slots, number(2 * context)), positions, axis=0)
    distances = op("Sub", builder.reshape(positions, -1, 1), columns)
    visible = op("GreaterOrEqual", distances, number(0))

    def give(name: str, value: str, dtype: type, shape: Sequence[str]) -> None:
        builder.node("Identity", [builder.cast(value, dtype)], [builder.output(name, dtype, shape)])

    give(SLOTS, op("Compress", positions, real), np.int64, ["real_tokens"])
    for port, interface in {port.name: (port, item) for item in interfaces for port in item.inputs}.values():
        if port.role == "ids":
            give(port.name, op("Where", real, ids, number(0)), np.int32, ["tokens"])  # the pad id has no embedding
        elif port.role == "positions":
            give(port.name, op("Min", positions, number(context - 1)), np.int32, ["tokens"])
        elif port.role == "mask":
            window = interface.state(port.state).window
            mask = op("And", visible, op("Less", distances, number(window))) if window else visible
            give(port.name, mask, np.uint8, ["tokens", "span"])
        elif port.role == "distances":
            give(port.name, op("Clip", distances, number(0), number(_LONGEST_DISTANCE)), np.uint16, ["tokens", "span"])
    return builder


def last_token(hidden: str, width: int) -> OnnxBuilder:
    """Builds the graph that keeps the last real row of the input `hidden`, so that the head runs on one token."""
    builder = OnnxBuilder("last_token")
    rows, slots = builder.input(hidden, np.float32, ["tokens", width]), builder.input(SLOTS, np.int64, ["real_tokens"])
    last = builder.op("Sub", builder.op("Shape", slots), builder.constant(1))
    builder.node("Gather", [rows, last], [builder.output(LAST_HIDDEN, np.float32, [1, width])])
    return builder


def joined_logits(sizes: Mapping[str, int]) -> OnnxBuilder:
    """Builds the graph that joins the head's slices, and adds a logit for the pad id, which must never be sampled."""
    builder = OnnxBuilder("logits")
    slices = [builder.input(name, np.float32, [1, size]) for name, size in sizes.items()]
    joined = builder.op("Concat", *slices, builder.constant([[-1e30]], np.float32), axis=1)
    output = builder.output(LOGITS, np.float32, [1, 1, sum(sizes.values()) + 1])
    builder.node("Unsqueeze", [joined, builder.constant([0])], [output])
    return builder
