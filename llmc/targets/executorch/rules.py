"""The ATen form of each op."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch

from llmc.compiler.ir import Node
from llmc.targets.executorch import attention, matrices, values
from llmc.targets.executorch.lowering import Lowering
from llmc.targets.executorch.rope import rope
from llmc.targets.executorch.values import Value, binary, constant, permute, unary, view


def _mean(lowering: Lowering, x: Value, axis: int) -> Value:
    shape, last = (*x.shape[:axis], 1, *x.shape[axis + 1 :]), len(x.shape) - 1
    if lowering.form.kernels != "xnnpack":
        return Value("aten.mean.dim", shape, args=(x, [axis], True))
    # XNNPACK's mean is for images only. A product with a constant row keeps the stage in one piece.
    rows = permute(x, *range(axis), *range(axis + 1, last + 1), axis)
    return view(values.linear(rows, lowering.once(_averaging_row, x.shape[axis])), *shape)


def _averaging_row(size: int) -> Value:
    return constant(torch.full((1, size), 1 / size))


def _rms_norm(lowering: Lowering, node: Node, x: Value) -> Value:
    squares = _mean(lowering, binary("mul", x, x), len(node.shape))
    y = binary("mul", x, unary("rsqrt", binary("add", squares, float(node.attrs["eps"]))))
    if node.weights:
        y = lowering.rounded(y, math.sqrt(node.shape[-1]))
    for role, op in (("weight", "mul"), ("bias", "add")):
        if role in node.weights:
            y = binary(op, y, lowering.constants.floats(node.weights[role]))
    return y


def _layer_norm(lowering: Lowering, node: Node, x: Value) -> Value:
    return _rms_norm(lowering, node, binary("sub", x, _mean(lowering, x, len(node.shape))))


def _softplus(_lowering: Lowering, _node: Node, x: Value) -> Value:
    """relu(x) + log(1 + exp(-|x|)), which cannot overflow."""
    tail = unary("log", binary("add", unary("exp", unary("neg", unary("abs", x))), 1.0))
    return binary("add", unary("relu", x), tail)


def _gelu_tanh(_lowering: Lowering, _node: Node, x: Value) -> Value:
    """x * sigmoid(2u) is x * (1 + tanh(u)) / 2. XNNPACK's own gelu is always the exact one."""
    factor = 2 * math.sqrt(2 / math.pi)
    slope = binary("add", binary("mul", binary("mul", x, x), 0.044715 * factor), factor)
    return binary("mul", x, unary("sigmoid", binary("mul", x, slope)))


def _unary(op: str) -> Callable[..., Value]:
    return lambda _lowering, _node, x: unary(op, x)


def _binary(op: str) -> Callable[..., Value]:
    return lambda _lowering, _node, a, b: binary(op, a, b)


RULES: dict[str, Callable[..., Value]] = {
    **{
        op: _unary(op) for op in ("neg", "abs", "exp", "log", "sqrt", "rsqrt", "erf", "tanh", "sigmoid", "relu", "gelu")
    },
    **{op: _binary(op) for op in ("add", "sub", "mul", "div")},
    "pow": _binary("pow.Tensor_Tensor"),
    "maximum": _binary("maximum.default"),
    "minimum": _binary("minimum.default"),
    "softplus": _softplus,
    "gelu_tanh": _gelu_tanh,
    "silu": lambda _lowering, _node, x: binary("mul", x, unary("sigmoid", x)),
    "constant": lambda lowering, node: lowering.constants.floats(node.weight),
    "position": lambda lowering, node: lowering.at_positions(node.weight),
    "embedding": matrices.embedding,
    "linear": matrices.linear,
    "rms_norm": _rms_norm,
    "layer_norm": _layer_norm,
    "rope": rope,
    "attention": attention.attention,
    "reshape": lambda _lowering, node, x: view(x, -1, *node.shape),
    "transpose": lambda _lowering, node, x: permute(x, 0, *(axis + 1 for axis in node.attrs["order"])),
    "slice": lambda _lowering, node, x: values.narrow(
        x, node.attrs["axis"] + 1, node.attrs["start"], node.attrs["stop"]
    ),
    "concat": lambda _lowering, node, *parts: values.concat(parts, node.attrs["axis"] + 1),
    "mean": lambda lowering, node, x: _mean(lowering, x, node.attrs["axis"] + 1),
}
