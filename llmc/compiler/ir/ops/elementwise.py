"""Elementwise arithmetic and activation functions."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from llmc.compiler.ir.building import Builder
from llmc.compiler.ir.node import Node, Op, Rotation, define
from llmc.compiler.ir.signature import Dims, Signature, expect


def _broadcast_shape(given: Signature) -> Dims:
    a, b = given.inputs
    fits = len(a) == len(b) and all(x == y or 1 in (x, y) for x, y in zip(a, b, strict=True))
    expect(fits, f"operands must have one rank and matching sizes, not {a} and {b}")
    return tuple(map(max, a, b))


def _unary(function: Callable[[Tensor], Tensor], **traits: Any) -> Op:
    return Op(1, lambda given: given.inputs[0], lambda _step, _node, x: function(x), elementwise=True, **traits)


def _binary(function: Callable[[Tensor, Tensor], Tensor], **traits: Any) -> Op:
    return Op(2, _broadcast_shape, lambda _step, _node, a, b: function(a, b), elementwise=True, **traits)


def _rsqrt(node: Node) -> Node:
    op = Builder(node)
    return op("div", 1.0, op("sqrt", *node.inputs))


def _softplus(node: Node) -> Node:
    """Returns relu(x) + log(1 + exp(-|x|)), which cannot overflow."""
    op, [x] = Builder(node), node.inputs
    tail = op("log", op("add", op("exp", op("neg", op("abs", x))), 1.0))
    return op("add", op("relu", x), tail)


def _silu(node: Node) -> Node:
    op, [x] = Builder(node), node.inputs
    return op("mul", x, op("sigmoid", x))


def _gelu(node: Node) -> Node:
    op, [x] = Builder(node), node.inputs
    return op("mul", op("mul", x, 0.5), op("add", op("erf", op("mul", x, math.sqrt(0.5))), 1.0))


def _gelu_tanh(node: Node) -> Node:
    """Returns x * sigmoid(2u), which equals x * (1 + tanh(u)) / 2."""
    op, [x], factor = Builder(node), node.inputs, 2 * math.sqrt(2 / math.pi)
    slope = op("add", op("mul", op("mul", x, x), 0.044715 * factor), factor)
    return op("mul", x, op("sigmoid", op("mul", x, slope)))


define("add", _binary(torch.add, proportional=True, rotation=Rotation(passes=True)))
define("sub", _binary(torch.sub, proportional=True, rotation=Rotation(passes=True)))
define("mul", _binary(torch.mul))
define("div", _binary(torch.div))
define("pow", _binary(torch.pow))
define("maximum", _binary(torch.maximum, proportional=True))
define("minimum", _binary(torch.minimum, proportional=True))
define("neg", _unary(torch.neg, proportional=True))
define("abs", _unary(torch.abs, proportional=True))
define("exp", _unary(torch.exp))
define("log", _unary(torch.log))
define("sqrt", _unary(torch.sqrt))
define("rsqrt", _unary(torch.rsqrt, decompose=_rsqrt))
define("erf", _unary(torch.erf))
define("tanh", _unary(torch.tanh))
define("sigmoid", _unary(torch.sigmoid))
define("softplus", _unary(functional.softplus, decompose=_softplus))
define("relu", _unary(torch.relu, proportional=True))
define("silu", _unary(functional.silu, decompose=_silu))
define("gelu", _unary(functional.gelu, decompose=_gelu))
define("gelu_tanh", _unary(lambda x: functional.gelu(x, approximate="tanh"), decompose=_gelu_tanh))
