"""Rotary position embeddings."""

from __future__ import annotations

import torch
from torch import Tensor

from llmc.compiler.ir.building import Builder
from llmc.compiler.ir.node import Node, Op, define
from llmc.compiler.ir.ops.position import check_switch, switch_features, table_rows
from llmc.compiler.ir.signature import Dims, Signature, Step, expect


def _rope_shape(given: Signature) -> Dims:
    shape, cos, sin = given.inputs[0], given.weights["cos"], given.weights["sin"]
    expect(len(shape) == 2 and cos.shape == sin.shape and 2 * cos.shape[1] <= shape[1], f"tables do not fit {shape}")
    check_switch(given)
    return shape


def _rope(step: Step, node: Node, x: Tensor) -> Tensor:
    """Rotates the first P pairs of channels of each head by the tables [positions, P]. The rest pass through."""
    cos, sin = (step.lookup(node.weights[role], table_rows(step, node))[:, None] for role in ("cos", "sin"))
    pairs = cos.shape[-1]
    turned, rest = x[..., : 2 * pairs], x[..., 2 * pairs :]
    if node.attrs["interleaved"]:
        a, b = turned[..., 0::2], turned[..., 1::2]
        return torch.cat([torch.stack([a * cos - b * sin, b * cos + a * sin], -1).flatten(-2), rest], -1)
    a, b = turned[..., :pairs], turned[..., pairs:]
    return torch.cat([a * cos - b * sin, b * cos + a * sin, rest], -1)


def _decomposed(node: Node) -> Node:
    op, [x], (heads, size) = Builder(node), node.inputs, node.shape
    pairs, switch = node.weights["cos"].shape[1], node.attrs["switch"]
    turned, axis, width = x, 1, pairs
    if node.attrs["interleaved"]:
        turned, axis, width = op.reshape(op.slice(x, 1, 0, 2 * pairs), heads, pairs, 2), 2, 1
    tables = (op("position", weights={"weight": node.weights[role]}, switch=switch) for role in ("cos", "sin"))
    cos, sin = (op.reshape(table, *(1, pairs, 1)[: axis + 1]) for table in tables)
    a, b = op.slice(turned, axis, 0, width), op.slice(turned, axis, width, 2 * width)
    parts = [op("sub", op("mul", a, cos), op("mul", b, sin)), op("add", op("mul", b, cos), op("mul", a, sin))]
    if node.attrs["interleaved"]:
        parts = [op.reshape(op("concat", *parts, axis=2), heads, 2 * pairs)]
    if 2 * pairs < size:
        parts.append(op.slice(x, 1, 2 * pairs, size))
    return parts[0] if len(parts) == 1 else op("concat", *parts, axis=1)


define(
    "rope",
    Op(
        1,
        _rope_shape,
        _rope,
        {"interleaved": False, "switch": 0},
        ("cos", "sin"),
        position_tables=("cos", "sin"),
        decompose=_decomposed,
        proportional=True,
        features=switch_features,
    ),
)
