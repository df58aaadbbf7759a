"""The values at integer indices along the last axis, as `torch.gather` picks them."""

from __future__ import annotations

import torch

from llmc.compiler.ir.building import Builder
from llmc.compiler.ir.node import Node, Op, define
from llmc.compiler.ir.signature import Dims, Signature, expect


def _shape(given: Signature) -> Dims:
    values, indices = given.inputs
    fits = bool(values) and len(values) == len(indices) and values[:-1] == indices[:-1]
    expect(fits, f"values and indices must differ only in their last axis, not as {values} and {indices} do")
    return indices


def _decomposed(node: Node) -> Node:
    """Returns the gather as a sum over one-hot rows. An index may be off by 0.25, as quantization can leave it."""
    op, (x, indices) = Builder(node), node.inputs
    size = x.shape[-1]
    rows = x.size // size
    wanted = op.reshape(op("to_float", indices), rows, node.shape[-1], 1)
    distance = op("abs", op("sub", wanted, torch.arange(size)))
    one_hot = op.clamp(op("sub", 2.5, op("mul", distance, 4.0)))
    return op.reshape(op("sum", op("mul", one_hot, op.reshape(x, rows, 1, size)), axis=2), *node.shape)


define(
    "gather", Op(2, _shape, lambda _step, _node, x, at: x.gather(-1, at), integer_inputs=(1,), decompose=_decomposed)
)
