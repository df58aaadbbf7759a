"""The ATen form of each op."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch

from llmc.compiler.ir import Node
from llmc.targets.composite import lower_parts
from llmc.targets.executorch import attention, experts, matrices, recurrences, values
from llmc.targets.executorch.lowering import Lowering
from llmc.targets.executorch.rope import rope
from llmc.targets.executorch.values import Value, binary, constant, permute, unary, view


def _mean(lowering: Lowering, x: Value, axis: int) -> Value:
    shape, last = (*x.shape[:axis], 1, *x.shape[axis + 1 :]), len(x.shape) - 1
    if lowering.form.kernels != "xnnpack":
        return Value("aten.mean.dim", shape, args=(x, [axis], True))
    # XNNPACK's mean handles only images. A matmul with a constant row keeps the stage in one delegate call.
    rows = permute(x, *range(axis), *range(axis + 1, last + 1), axis)
    return view(values.linear(rows, lowering.once(_averaging_row, x.shape[axis])), *shape)


def _averaging_row(size: int) -> Value:
    return constant(torch.full((1, size), 1 / size))


def _rms_norm(lowering: Lowering, node: Node, x: Value) -> Value:
    squares = _mean(lowering, binary("mul", x, x), len(node.shape))
    y = binary("mul", x, unary("rsqrt", binary("add", squares, float(node.attrs["eps"]))))
    if not node.weights:
        return y
    return binary("mul", lowering.rounded(y, math.sqrt(node.shape[-1])), lowering.constants.floats(node.weight))


def _top_k(_lowering: Lowering, node: Node, x: Value) -> Value:
    shape = (*x.shape[:-1], node.attrs["k"])
    both = Value(values.TOP_K, shape, args=(x, node.attrs["k"]))
    return Value("getitem", shape, torch.int64, (both, 1))


def _gather(_lowering: Lowering, _node: Node, x: Value, indices: Value) -> Value:
    return Value("aten.gather.default", indices.shape, args=(x, len(x.shape) - 1, indices))


def _max(_lowering: Lowering, node: Node, x: Value) -> Value:
    return Value("aten.amax.default", (x.shape[0], *node.shape), args=(x, [node.attrs["axis"] + 1], True))


def _in_parts(lowering: Lowering, node: Node, *inputs: Value) -> Value:
    return lower_parts(RULES, lowering, node, *inputs)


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
    # These are decomposed late, so that static activations round them only once. XNNPACK's gelu has no tanh variant.
    **dict.fromkeys(("softplus", "silu", "gelu_tanh", "layer_norm"), _in_parts),
    "constant": lambda lowering, node: lowering.constants.floats(node.weight),
    "position": lambda lowering, node: lowering.at_positions(node.weight),
    "embedding": matrices.embedding,
    "linear": matrices.linear,
    "rms_norm": _rms_norm,
    "rope": rope,
    "attention": attention.attention,
    "reshape": lambda _lowering, node, x: view(x, -1, *node.shape),
    "transpose": lambda _lowering, node, x: permute(x, 0, *(axis + 1 for axis in node.attrs["order"])),
    "slice": lambda _lowering, node, x: values.narrow(
        x, node.attrs["axis"] + 1, node.attrs["start"], node.attrs["stop"]
    ),
    "concat": lambda _lowering, node, *parts: values.concat(parts, node.attrs["axis"] + 1),
    "mean": lambda lowering, node, x: _mean(lowering, x, node.attrs["axis"] + 1),
    "max": _max,
    "softmax": lambda _lowering, _node, x: unary("_softmax", x, -1, False),
    "top_k": _top_k,
    "gather": _gather,
    "to_float": lambda _lowering, _node, x: Value(values.CAST, x.shape, torch.float32, (x,)),
    "to_int": lambda _lowering, _node, x: Value(values.CAST, x.shape, torch.int64, (unary("round", x),)),
}
# These have intermediate values with no calibrated range, or a dynamic shape, so they go only with XNNPACK.
LAYER_RULES: dict[str, Callable[..., Value]] = {
    "causal_conv": recurrences.causal_conv,
    "linear_attention": recurrences.linear_attention,
    "expert_linear": experts.expert_linear,
}
