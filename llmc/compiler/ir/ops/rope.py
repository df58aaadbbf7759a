"""Rotary position embeddings."""

from __future__ import annotations

import torch
from torch import Tensor

from llmc.compiler.ir.node import Node, Op, define
from llmc.compiler.ir.ops.position import check_switch, switch_features, table_rows
from llmc.compiler.ir.signature import Dims, Signature, Step, expect


def _rope_shape(given: Signature) -> Dims:
    shape, cos, sin = given.inputs[0], given.weights["cos"], given.weights["sin"]
    expect(len(shape) == 2 and cos.shape == sin.shape and 2 * cos.shape[1] <= shape[1], f"tables do not fit {shape}")
    check_switch(given)
    return shape


def _rope(step: Step, node: Node, x: Tensor) -> Tensor:
    """Turns pairs of the first 2 * P channels of each head by tables [positions, P]; the rest pass through."""
    cos, sin = (step.lookup(node.weights[role], table_rows(step, node))[:, None] for role in ("cos", "sin"))
    pairs = cos.shape[-1]
    turned, rest = x[..., : 2 * pairs], x[..., 2 * pairs :]
    if node.attrs["interleaved"]:
        a, b = turned[..., 0::2], turned[..., 1::2]
        return torch.cat([torch.stack([a * cos - b * sin, b * cos + a * sin], -1).flatten(-2), rest], -1)
    a, b = turned[..., :pairs], turned[..., pairs:]
    return torch.cat([a * cos - b * sin, b * cos + a * sin, rest], -1)


define(
    "rope",
    Op(
        1,
        _rope_shape,
        _rope,
        {"interleaved": False, "switch": 0},
        ("cos", "sin"),
        position_tables=("cos", "sin"),
        features=switch_features,
    ),
)
