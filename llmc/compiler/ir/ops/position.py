"""The `position` op, which reads each token's row of a table [positions, *shape], and the LongRoPE switch.

With `switch` = S, a table holds S rows for sequences of at most S tokens, then the rows for longer sequences.
"""

from __future__ import annotations

from torch import Tensor

from llmc.compiler.ir.node import Node, Op, Rotation, define
from llmc.compiler.ir.signature import Dims, Signature, Step, expect


def check_switch(given: Signature) -> None:
    switch = given.attrs["switch"]
    expect(isinstance(switch, int) and switch >= 0, f"its switch must be a number of tokens, not {switch!r}")
    for table in given.weights.values():
        expect(
            not switch or table.rows > 2 * switch, f"table {table} lacks rows for sequences past a switch at {switch}"
        )


def table_rows(step: Step, node: Node) -> Tensor:
    """Returns the row of the node's tables that each token reads."""
    switch = node.attrs["switch"]
    return step.positions + switch * (step.sequence_lengths > switch) if switch else step.positions


def switch_features(node: Node) -> frozenset[str]:
    return frozenset({"position_switch"} if node.attrs["switch"] else ())


def _shape(given: Signature) -> Dims:
    check_switch(given)
    return given.weights["weight"].shape[1:]


def _position(step: Step, node: Node) -> Tensor:
    return step.lookup(node.weight, table_rows(step, node))


define(
    "position",
    Op(
        0,
        _shape,
        _position,
        {"switch": 0},
        ("weight",),
        position_tables=("weight",),
        rotation=Rotation(tables=("weight",)),
        features=switch_features,
    ),
)
