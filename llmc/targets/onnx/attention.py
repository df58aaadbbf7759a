"""Lowers attention to `GroupQueryAttention`, which updates a fixed-size KV cache in place and reads its live part."""

from __future__ import annotations

from typing import Any

import numpy as np

from llmc.bundle.state import State
from llmc.compiler.ir import Node
from llmc.targets.onnx.builder import MICROSOFT
from llmc.targets.onnx.lowering import Lowering


def head_size(node: Node) -> int:
    """The stored size of a head. The kernel takes one for keys and values, a multiple of 8, so others are padded."""
    return -(-max(item.shape[1] for item in node.inputs) // 8) * 8


def flat_attention(lowering: Lowering, node: Node) -> str:
    """Returns attention's result as [batch, tokens, heads * size]."""
    builder, size, states = lowering.builder, head_size(node), lowering.cache.interface.states_in(node.attrs["slot"])
    query, key, value = node.inputs
    attrs: dict[str, Any] = {"num_heads": query.shape[0], "kv_num_heads": key.shape[0], "scale": node.attrs["scale"]}
    if node.attrs["window"]:
        attrs["local_window_size"] = node.attrs["window"]
    if node.attrs["softcap"]:
        attrs["softcap"] = node.attrs["softcap"]
    tables = ["", ""]
    half = states[0].dtype == "float16" and not lowering.in_half  # the kernel takes all its floats in the cache's type
    if _kernel_can_rotate(query, key, size) and lowering.cache.slots_are_positions and not half:
        attrs |= {"do_rotary": 1, "rotary_interleaved": int(query.attrs["interleaved"])}
        tables = [lowering.floats(query.weights[role]) for role in ("cos", "sin")]
        query, key = query.inputs[0], key.inputs[0]

    parts = (query, key, value)
    packed = _packed_source(parts) if all(part.shape[1] == size for part in parts) else None
    operands = [lowering.value(packed), "", ""] if packed else [_padded(lowering, part, size) for part in parts]
    extras = [
        _alibi(lowering, node, states[0]) if "slopes" in node.weights else "",
        lowering.floats(node.weights["sinks"]) if "sinks" in node.weights else "",
    ]
    if half:
        operands, extras = ([x and builder.cast(x, np.float16) for x in group] for group in (operands, extras))
    if states[0].dtype == "int8":
        attrs |= {"k_quant_type": "PER_TENSOR", "v_quant_type": "PER_TENSOR", "kv_cache_bit_width": 8}
        extras += [builder.constant([state.scale], np.float32) for state in states]
    past, present = zip(*map(lowering.cache.ports, states), strict=True)
    output = builder.fresh_name()
    inputs = [*operands, *past, *lowering.cache.lengths(states[0]), *tables, "", *extras]
    while not inputs[-1]:
        inputs.pop()
    builder.node("GroupQueryAttention", inputs, [output, *present], MICROSOFT, **attrs)
    output = builder.cast(output, np.float32) if half else output
    if node.shape[1] == size:
        return output
    unpadded = builder.slice(lowering.shaped(output, (node.shape[0], size)), 3, 0, node.shape[1])
    return lowering.shaped(unpadded, (node.size,))


def _alibi(lowering: Lowering, node: Node, state: State) -> str:
    """The bias of the scores: [batch, heads, tokens, live slots]."""
    builder = lowering.builder
    zero, one = (builder.constant(number, np.int32) for number in (0, 1))
    slots = builder.op("Range", zero, lowering.cache.lengths(state)[1], one)
    distances = builder.op("Sub", slots, builder.op("Unsqueeze", lowering.cache.slots(state), builder.constant([1, 3])))
    slopes = builder.reshape(lowering.floats(node.weights["slopes"]), -1, 1, 1)
    return builder.op("Mul", builder.cast(distances, np.float32), slopes)


def _kernel_can_rotate(query: Node, key: Node, size: int) -> bool:
    same = query.op == key.op == "rope" and query.weights == key.weights and query.attrs == key.attrs
    return same and size % 16 == 0 and query.weights["cos"].shape[1] % 8 == 0


def _packed_source(parts: tuple[Node, ...]) -> Node | None:
    """The vector that holds query, key and value in that order and nothing else, if there is one."""
    slices = [part.inputs[0] if part.op == "reshape" else part for part in parts]
    if not all(item.op == "slice" and len(item.shape) == 1 and item.inputs == slices[0].inputs for item in slices):
        return None
    source = slices[0].inputs[0]
    starts, stops = ([item.attrs[edge] for item in slices] for edge in ("start", "stop"))
    return source if [*starts, source.size] == [0, *stops] else None


def _padded(lowering: Lowering, part: Node, size: int) -> str:
    if part.shape[1] == size:
        return lowering.flat(part)
    amounts = lowering.builder.constant([0] * 7 + [size - part.shape[1]])
    return lowering.shaped(lowering.builder.op("Pad", lowering.value(part), amounts), (part.shape[0] * size,))
