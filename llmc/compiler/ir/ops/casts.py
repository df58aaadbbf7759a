"""Conversions between floats and integers. `to_int` is for floats that already hold whole numbers."""

from __future__ import annotations

from llmc.compiler.ir.node import Node, Op, define
from llmc.compiler.ir.signature import Dims, Signature


def _shape(given: Signature) -> Dims:
    return given.inputs[0]


def _as_floats(integers: Node) -> Node | None:
    """Returns these integers as floats, by bypassing the `to_int` that made them. Returns None if there is none."""
    if integers.op == "to_int":
        return integers.inputs[0]
    parts = [_as_floats(item) for item in integers.inputs] if integers.traits.moves_values else [None]
    return None if None in parts else integers.replace(inputs=tuple(parts))


define("to_int", Op(1, _shape, lambda _step, _node, x: x.round().long(), dtype=lambda _: "int"))
define(
    "to_float",
    Op(
        1,
        _shape,
        lambda _step, _node, x: x.float(),
        integer_inputs=(0,),
        decompose=lambda node: _as_floats(*node.inputs),
    ),
)
