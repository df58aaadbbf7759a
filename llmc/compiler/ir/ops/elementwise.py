"""Arithmetic and activation functions, value by value."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from llmc.compiler.ir.node import Op, define
from llmc.compiler.ir.signature import Dims, Signature, expect


def _broadcast_shape(given: Signature) -> Dims:
    a, b = given.inputs
    fits = len(a) == len(b) and all(x == y or 1 in (x, y) for x, y in zip(a, b, strict=True))
    expect(fits, f"operands must have one rank and matching sizes, not {a} and {b}")
    return tuple(map(max, a, b))


def _unary(function: Callable[[Tensor], Tensor]) -> Op:
    return Op(1, lambda given: given.inputs[0], lambda _step, _node, x: function(x), elementwise=True)


def _binary(function: Callable[[Tensor, Tensor], Tensor]) -> Op:
    return Op(2, _broadcast_shape, lambda _step, _node, a, b: function(a, b), elementwise=True)


define("add", _binary(torch.add))
define("sub", _binary(torch.sub))
define("mul", _binary(torch.mul))
define("div", _binary(torch.div))
define("pow", _binary(torch.pow))
define("maximum", _binary(torch.maximum))
define("minimum", _binary(torch.minimum))
define("neg", _unary(torch.neg))
define("abs", _unary(torch.abs))
define("exp", _unary(torch.exp))
define("log", _unary(torch.log))
define("sqrt", _unary(torch.sqrt))
define("rsqrt", _unary(torch.rsqrt))
define("erf", _unary(torch.erf))
define("tanh", _unary(torch.tanh))
define("sigmoid", _unary(torch.sigmoid))
define("softplus", _unary(functional.softplus))
define("relu", _unary(torch.relu))
define("silu", _unary(functional.silu))
define("gelu", _unary(functional.gelu))
define("gelu_tanh", _unary(lambda x: functional.gelu(x, approximate="tanh")))
