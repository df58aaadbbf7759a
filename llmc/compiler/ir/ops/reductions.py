"""Reductions along one axis, which stays with size 1."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from llmc.compiler.ir.building import Builder
from llmc.compiler.ir.node import Node, Op, define
from llmc.compiler.ir.signature import REQUIRED, Dims, Signature, Step, resized


def _reduction(function: Callable[..., Tensor], **traits: Any) -> Op:
    def shape(given: Signature) -> Dims:
        return resized(given.inputs[0], given.attrs["axis"], 1)

    def evaluate(_: Step, node: Node, x: Tensor) -> Tensor:
        return function(x, node.attrs["axis"] + 1, keepdim=True)

    return Op(1, shape, evaluate, {"axis": REQUIRED}, proportional=True, **traits)


def _sum(node: Node) -> Node:
    op, [x], axis = Builder(node), node.inputs, node.attrs["axis"]
    return op("mul", op("mean", x, axis=axis), x.shape[axis])


def _max(node: Node) -> Node:
    """Returns the maximum as a tree of elementwise maxima of two halves. The halves of an odd size overlap."""
    op, [x], axis = Builder(node), node.inputs, node.attrs["axis"]
    while (size := x.shape[axis]) > 1:
        half = math.ceil(size / 2)
        x = op("maximum", op.slice(x, axis, 0, half), op.slice(x, axis, size - half, size))
    return x


define("mean", _reduction(torch.mean))
define("sum", _reduction(torch.sum, decompose=_sum))
define("max", _reduction(torch.amax, decompose=_max))
