"""The row of a table [positions, *shape] at each token's position."""

from __future__ import annotations

from torch import Tensor

from llmc.compiler.ir.node import Node, Op, define
from llmc.compiler.ir.signature import Dims, Signature, Step


def _shape(given: Signature) -> Dims:
    return given.weights["weight"].shape[1:]


def _position(step: Step, node: Node) -> Tensor:
    return step.lookup(node.weight, step.positions)


define("position", Op(0, _shape, _position, weights=("weight",), position_tables=("weight",)))
