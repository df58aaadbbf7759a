"""Rules for ATen ops that compute."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from llmc.compiler.ir import Node
from llmc.compiler.trace.symbols import Activation, Parameter, Recorder, Symbol
from llmc.compiler.weights import TransposedWeight, Weight, slice_rows
from llmc.errors import UnsupportedError


class PositionLimitError(UnsupportedError):
    """The trace asked for more positions than a learned table has."""


def _is_activation(value: Any) -> bool:
    return isinstance(value, Symbol) and isinstance(value.meaning, Activation)


def binary(op: str, recorder: Recorder, a: Any, b: Any, alpha: float = 1, rounding_mode: str | None = None) -> Symbol:
    if rounding_mode:
        raise recorder.refusal("divides with rounding")
    if alpha != 1:
        b = b * alpha
    shape = np.broadcast_shapes(*(tuple(getattr(operand, "shape", ())) for operand in (a, b)))
    token_axes = {x.activation.axis + len(shape) - x.ndim for x in (a, b) if _is_activation(x)}
    if len(token_axes) != 1:
        raise recorder.mixes_tokens("an outer product over tokens")
    axis = token_axes.pop()
    kept = [index for index, size in enumerate(shape) if size != 1 and index != axis]
    node = recorder.node(op, *(_operand(recorder, operand, len(shape), axis, kept) for operand in (a, b)))
    return recorder.symbol(node, shape, axis)


def _operand(recorder: Recorder, value: Any, rank: int, axis: int, kept: Sequence[int]) -> Node:
    """Anything but an activation is a constant, or, if it varies along the token axis, a table by position."""
    own = tuple(getattr(value, "shape", ()))
    aligned = (1,) * (rank - len(own)) + own
    shape = tuple(aligned[index] for index in kept) or (1,)
    if _is_activation(value):
        return recorder.reshaped(value.activation.node, shape)
    if aligned[axis] == 1:
        return recorder.node("constant", weights={"weight": recorder.weight(value, shape)})
    table = value.reshape(aligned).movedim(axis, 0)
    if not isinstance(table, Symbol) and bool((table == table[:1]).all()):
        return recorder.node("constant", weights={"weight": recorder.weight(table[0], shape)})
    return recorder.node("position", weights={"weight": recorder.weight(table, (recorder.tokens, *shape))})


def unary(op: str, recorder: Recorder, x: Symbol) -> Symbol:
    return recorder.symbol(recorder.node(op, recorder.shaped(x, x.kept_axes)), x.shape, x.activation.axis)


def clamp(recorder: Recorder, x: Symbol, min: Any = None, max: Any = None) -> Symbol:
    if min is not None:
        x = binary("maximum", recorder, x, min)
    return x if max is None else binary("minimum", recorder, x, max)


def mean(
    recorder: Recorder, x: Symbol, dim: Sequence[int] | None = None, keepdim: bool = False, dtype: Any = None
) -> Symbol:
    dims = {index % x.ndim for index in dim or range(x.ndim)}
    if x.activation.axis in dims:
        raise recorder.mixes_tokens("a reduction over tokens")
    node = recorder.shaped(x, x.kept_axes)
    for axis, index in enumerate(x.kept_axes):
        if index in dims:
            node = recorder.node("mean", node, axis=axis)
    shape = [1 if index in dims else size for index, size in enumerate(x.shape) if keepdim or index not in dims]
    dropped = 0 if keepdim else sum(index < x.activation.axis for index in dims)
    return recorder.symbol(node, shape, x.activation.axis - dropped)


def sum_(recorder: Recorder, x: Symbol, *args: Any, **kwargs: Any) -> Tensor:
    average = mean(recorder, x, *args, **kwargs)
    return average * (x.numel() // average.numel())


def vector_norm(recorder: Recorder, x: Symbol, order: float = 2, *args: Any, **kwargs: Any) -> Tensor:
    if order != 2:
        raise recorder.refusal(f"takes a norm of order {order}")
    return sum_(recorder, binary("mul", recorder, x, x), *args, **kwargs).sqrt()


def _along_last_axis(recorder: Recorder, x: Symbol, count: int = 1) -> Node:
    """The node, with the last `count` torch axes as its last one."""
    if x.activation.axis >= x.ndim - count:
        raise recorder.mixes_tokens("a product or norm over tokens")
    outer = [x.shape[axis] for axis in x.kept_axes if axis < x.ndim - count]
    return recorder.reshaped(x.activation.node, (*outer, math.prod(x.shape[-count:])))


def _norm(op: str, recorder: Recorder, x: Symbol, dims: Sequence[int], eps: float, **given: Any) -> Symbol:
    size = (math.prod(dims),)
    weights = {role: recorder.weight(value, size) for role, value in given.items() if value is not None}
    node = recorder.node(op, _along_last_axis(recorder, x, len(dims)), weights=weights, eps=float(eps))
    return recorder.symbol(node, x.shape, x.activation.axis)


def layer_norm(
    recorder: Recorder, x: Symbol, dims: Sequence[int], weight: Any = None, bias: Any = None, eps: float = 1e-5, *_: Any
) -> Symbol:
    return _norm("layer_norm", recorder, x, dims, eps, weight=weight, bias=bias)


def rms_norm(recorder: Recorder, x: Symbol, dims: Sequence[int], weight: Any = None, eps: Any = None) -> Symbol:
    return _norm("rms_norm", recorder, x, dims, torch.finfo(torch.float32).eps if eps is None else eps, weight=weight)


def _project(recorder: Recorder, x: Symbol, weight: Weight, bias: Any) -> Symbol:
    weights = {"weight": weight}
    if bias is not None:
        weights["bias"] = recorder.weight(bias, (weight.rows,))
    node = recorder.node("linear", _along_last_axis(recorder, x), weights=weights)
    return recorder.symbol(node, (*x.shape[:-1], weight.rows), x.activation.axis)


def linear(recorder: Recorder, x: Symbol, weight: Tensor, bias: Any = None) -> Symbol:
    return _project(recorder, x, recorder.weight(weight, (math.prod(weight.shape[:-1]), weight.shape[-1])), bias)


def matmul(recorder: Recorder, x: Symbol, matrix: Tensor, bias: Any = None) -> Symbol:
    if not _is_activation(x) or _is_activation(matrix):
        raise recorder.mixes_tokens("a matrix product of activations")
    if matrix.ndim != 2:
        raise recorder.refusal("multiplies by a stack of matrices (as a mixture of experts does)")
    weight = recorder.weight(matrix, tuple(matrix.shape))
    return _project(
        recorder, x, weight.source if isinstance(weight, TransposedWeight) else TransposedWeight(weight), bias
    )


def addmm(recorder: Recorder, bias: Tensor, x: Symbol, matrix: Tensor, beta: float = 1, alpha: float = 1) -> Tensor:
    if beta == alpha == 1 and bias.ndim == 1:
        return matmul(recorder, x, matrix, bias)
    return matmul(recorder, x, matrix) * alpha + bias * beta


def embedding(recorder: Recorder, table: Tensor, indices: Tensor, *_: Any) -> Symbol:
    weight = recorder.weight(table, tuple(table.shape))
    shape = (*indices.shape, weight.shape[1])
    if isinstance(indices, Symbol):
        node = recorder.node("embedding", indices.activation.node, weights={"weight": weight})
        return recorder.symbol(node, shape, indices.activation.axis)

    # Indices that do not depend on the tokens: positions, or a token type that is always the same.
    rows = indices.flatten()
    first = int(rows[0])
    if bool((rows == first).all()):
        row = slice_rows(weight, first, first + 1)
        return Symbol(recorder, (*[1] * indices.ndim, weight.shape[1]), Parameter(row))
    if not torch.equal(rows, torch.arange(first, first + recorder.tokens)):
        raise recorder.refusal("looks up a table by something other than the position (as relative attention does)")
    if first + recorder.tokens > weight.rows:
        raise PositionLimitError(f"{weight.name} has {weight.rows} rows")
    node = recorder.node("position", weights={"weight": slice_rows(weight, first, first + recorder.tokens)})
    return recorder.symbol(node, shape, list(indices.shape).index(recorder.tokens))


def softplus(recorder: Recorder, x: Symbol, beta: float = 1, threshold: float = 20) -> Tensor:
    return unary("softplus", recorder, x) if beta == 1 else torch.nn.functional.softplus(x * beta) / beta


_PLAIN_UNARY = ("neg", "abs", "exp", "log", "sqrt", "rsqrt", "erf", "tanh", "sigmoid", "relu", "silu")

RULES: dict[str, Callable[..., Any]] = {
    **{op: partial(binary, op) for op in ("add", "sub", "mul", "div", "pow", "maximum", "minimum")},
    **{op: partial(unary, op) for op in _PLAIN_UNARY},
    "rsub": lambda recorder, a, b, alpha=1: binary("sub", recorder, b, a, alpha),
    "reciprocal": lambda recorder, x: binary("div", recorder, 1.0, x),
    "expm1": lambda _, x: x.exp() - 1,
    "log1p": lambda _, x: (x + 1).log(),
    "gelu": lambda recorder, x, approximate="none": unary(
        "gelu" if approximate == "none" else "gelu_tanh", recorder, x
    ),
    "mish": lambda recorder, x: x * softplus(recorder, x).tanh(),
    "leaky_relu": lambda _, x, slope=0.01: x.relu() - (-x).relu() * slope,
    "hardtanh": lambda recorder, x, low=-1, high=1: clamp(recorder, x, low, high),
    "softplus": softplus,
    "clamp": clamp,
    "clamp_min": clamp,
    "clamp_max": lambda recorder, x, high: clamp(recorder, x, None, high),
    "mean": mean,
    "sum": sum_,
    "linalg_vector_norm": vector_norm,
    "layer_norm": layer_norm,
    "rms_norm": rms_norm,
    "linear": linear,
    "matmul": matmul,
    "mm": matmul,
    "bmm": matmul,
    "addmm": addmm,
    "embedding": embedding,
}
