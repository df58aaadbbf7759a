"""Softmax along the last axis."""

from __future__ import annotations

from llmc.compiler.ir.building import Builder
from llmc.compiler.ir.node import Node, Op, define


def _decomposed(node: Node) -> Node:
    op, [x], axis = Builder(node), node.inputs, len(node.shape) - 1
    powers = op("exp", op("sub", x, op("max", x, axis=axis)))
    return op("div", powers, op("sum", powers, axis=axis))


define("softmax", Op(1, lambda given: given.inputs[0], lambda _step, _node, x: x.softmax(-1), decompose=_decomposed))
