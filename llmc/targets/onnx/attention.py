"""Lowers attention to `GroupQueryAttention`, which updates a fixed-size cache in place and reads only its live part."""

from __future__ import annotations

from typing import Any

from llmc.compiler.ir import Node
from llmc.targets.onnx.builder import MICROSOFT
from llmc.targets.onnx.lowering import Lowering


def head_size(node: Node) -> int:
    """The kernel takes one size for keys and values, a multiple of 8. Others are padded with zeros."""
    return -(-max(item.shape[1] for item in node.inputs) // 8) * 8


def flat_attention(lowering: Lowering, node: Node) -> str:
    """[batch, tokens, heads * size]"""
    builder, size = lowering.builder, head_size(node)
    query, key, value = node.inputs
    attrs: dict[str, Any] = {"num_heads": query.shape[0], "kv_num_heads": key.shape[0], "scale": node.attrs["scale"]}
    if node.attrs["window"]:
        attrs["local_window_size"] = node.attrs["window"]
    if node.attrs["softcap"]:
        attrs["softcap"] = node.attrs["softcap"]
    tables = []
    if _kernel_can_rotate(query, key, size):
        attrs |= {"do_rotary": 1, "rotary_interleaved": int(query.attrs["interleaved"])}
        tables = [lowering.floats(query.weights[role]) for role in ("cos", "sin")]
        query, key = query.inputs[0], key.inputs[0]

    parts = (query, key, value)
    packed = _packed_source(parts) if all(part.shape[1] == size for part in parts) else None
    inputs = [lowering.value(packed), "", ""] if packed else [_padded(lowering, part, size) for part in parts]
    past, present = zip(*(lowering.cache(node.attrs["slot"], role, key.shape[0], size) for role in _ROLES), strict=True)
    output = builder.fresh_name()
    inputs += [*past, *lowering.lengths(), *tables]
    builder.node("GroupQueryAttention", inputs, [output, *present], MICROSOFT, **attrs)
    if node.shape[1] == size:
        return output
    unpadded = builder.slice(lowering.shaped(output, (node.shape[0], size)), 3, 0, node.shape[1])
    return lowering.shaped(unpadded, (node.size,))


_ROLES = ("key", "value")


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
