"""The channels in another order, the same for every token. Its weight holds the source of each, as whole floats."""

from __future__ import annotations

from torch import Tensor

from llmc.compiler.ir.building import Builder
from llmc.compiler.ir.node import Node, Op, define
from llmc.compiler.ir.signature import Dims, Signature, Step, expect


def _shape(given: Signature) -> Dims:
    (x,), order = given.inputs, given.weights["weight"]
    expect(order.shape == x[-1:], f"its order must have the shape {x[-1:]}, not {order.shape}")
    return x


def _evaluate(step: Step, node: Node, x: Tensor) -> Tensor:
    return x.index_select(-1, step.read(node.weight).long())


def _decomposed(node: Node) -> Node:
    op, (x,) = Builder(node), node.inputs
    for_each_token = op("add", op("mul", x, 0.0), node.beside("constant", weights=node.weights))
    return op("gather", x, op("to_int", for_each_token))


define("permute", Op(1, _shape, _evaluate, weights=("weight",), decompose=_decomposed, proportional=True))
