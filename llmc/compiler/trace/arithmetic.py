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
from llmc.compiler.trace import attention, layout, masked_experts, routing
from llmc.compiler.trace.symbols import Activation, Parameter, Recorder, Symbol, means
from llmc.compiler.weights import TransposedWeight, Weight, slice_rows

_STEP_GAIN = 2.0**14  # a power of two that fits in float16


def _is_activation(value: Any) -> bool:
    return means(value, Activation)


def binary(op: str, recorder: Recorder, a: Any, b: Any, alpha: float = 1, rounding_mode: str | None = None) -> Symbol:
    if rounding_mode:
        raise recorder.refusal("divides with rounding")
    if op in ("add", "sub") and all(getattr(operand, "dtype", None) == torch.bool for operand in (a, b)):
        raise recorder.refusal("adds truth values")
    if alpha != 1:
        b = b * alpha
    shape = np.broadcast_shapes(*(tuple(getattr(operand, "shape", ())) for operand in (a, b)))
    token_axes = {x.activation.axis + len(shape) - x.ndim for x in (a, b) if _is_activation(x)}
    if len(token_axes) != 1:
        raise recorder.mixes_tokens("an outer product over tokens")
    axis = token_axes.pop()
    kept = [index for index, size in enumerate(shape) if size != 1 and index != axis]
    node = recorder.node(op, *(_operand(recorder, operand, len(shape), axis, kept) for operand in (a, b)))
    sizes = dict(zip(kept, node.shape, strict=False))
    result = recorder.symbol(node, [sizes.get(index, size) for index, size in enumerate(shape)], axis)
    return layout.expand(recorder, result, shape) if result.shape != shape else result  # a weight was expanded


def _operand(recorder: Recorder, value: Any, rank: int, axis: int, kept: Sequence[int]) -> Node:
    """Returns an operand's node: an activation's own, a position table if it varies by token, else a constant."""
    while means(value, Parameter) and value.meaning.unexpanded is not None:
        value = value.meaning.unexpanded
    own = tuple(getattr(value, "shape", ()))
    aligned = (1,) * (rank - len(own)) + own
    shape = tuple(aligned[index] for index in kept) or (1,)
    if _is_activation(value):
        return recorder.reshaped(value.activation.node, shape)
    if aligned[axis] == 1:
        return recorder.node("constant", weights={"weight": recorder.weight(value, shape)})
    table = value.reshape(aligned).movedim(axis, 0)
    if not isinstance(table, Symbol) and torch.equal(table, table[:1].expand_as(table)):
        return recorder.node("constant", weights={"weight": recorder.weight(table[0], shape)})
    return recorder.node("position", weights={"weight": recorder.table(table, (recorder.tokens, *shape))})


def unary(op: str, recorder: Recorder, x: Symbol) -> Symbol:
    return recorder.symbol(recorder.node(op, recorder.shaped(x, x.kept_axes)), x.shape, x.activation.axis)


def clamp(recorder: Recorder, x: Symbol, min: Any = None, max: Any = None) -> Symbol:
    if min is not None:
        x = binary("maximum", recorder, x, min)
    return x if max is None else binary("minimum", recorder, x, max)


def reduction(
    op: str, recorder: Recorder, x: Symbol, dim: Sequence[int] | None = None, keepdim: bool = False, dtype: Any = None
) -> Symbol:
    dims = {index % x.ndim for index in dim or range(x.ndim)}
    if x.activation.axis in dims:
        raise recorder.mixes_tokens("a reduction over tokens")
    node = recorder.shaped(x, x.kept_axes)
    for axis, index in enumerate(x.kept_axes):
        if index in dims:
            node = recorder.node(op, node, axis=axis)
    shape = [1 if index in dims else size for index, size in enumerate(x.shape) if keepdim or index not in dims]
    dropped = 0 if keepdim else sum(index < x.activation.axis for index in dims)
    return recorder.symbol(node, shape, x.activation.axis - dropped)


mean = partial(reduction, "mean")


def sum_(recorder: Recorder, x: Symbol, *args: Any, **kwargs: Any) -> Tensor:
    average = mean(recorder, x, *args, **kwargs)
    return average * (x.numel() // average.numel())


def vector_norm(recorder: Recorder, x: Symbol, order: float = 2, *args: Any, **kwargs: Any) -> Tensor:
    if order == 1:
        return sum_(recorder, unary("abs", recorder, x), *args, **kwargs)
    if order != 2:
        raise recorder.refusal(f"takes a norm of order {order}")
    return sum_(recorder, binary("mul", recorder, x, x), *args, **kwargs).sqrt()


def _along_last_axis(recorder: Recorder, x: Symbol, count: int = 1) -> Node:
    """Returns the node, with the last `count` torch axes as its last one."""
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


def matmul(recorder: Recorder, x: Symbol, matrix: Any, bias: Any = None) -> Tensor:
    if not _is_activation(x):
        if x.ndim < 2 or matrix.ndim < 2:
            raise recorder.refusal("multiplies a vector of weights by an activation from the left")
        product = matmul(recorder, matrix.mT, x.mT).mT
        return product if bias is None else product + bias
    if _is_activation(matrix):
        product = _product_of_activations(recorder, x, matrix)
        return product if bias is None else product + bias
    if matrix.ndim != 2:
        chosen = masked_experts.chosen_product(recorder, x, matrix) if means(matrix, Parameter) else None
        product = _product_by_head(recorder, x, matrix) if chosen is None else chosen
        return product if bias is None else product + bias
    weight = recorder.weight(matrix, tuple(matrix.shape))
    rows = weight.source if isinstance(weight, TransposedWeight) else recorder.derive(TransposedWeight, weight)
    return _project(recorder, x, rows, bias)


def _product_by_head(recorder: Recorder, x: Symbol, matrices: Tensor) -> Tensor:
    """Records a block-diagonal product, in which each of a few heads has a matrix of its own."""
    axis, heads = -matrices.ndim, len(matrices)
    by_head = 3 <= matrices.ndim <= x.ndim and x.shape[axis] == heads and x.activation.axis != x.ndim + axis
    if not by_head or math.prod(matrices.shape[1:-2]) != 1:
        raise recorder.refusal("multiplies by a stack of matrices, outside transformers' interface for experts")
    stack = matrices.reshape(heads, *matrices.shape[-2:])
    return torch.stack([x.select(axis, head) @ stack[head] for head in range(heads)], axis)


def _product_of_activations(recorder: Recorder, a: Symbol, b: Symbol) -> Any:
    token_axes = (a.activation.axis - a.ndim, b.activation.axis - b.ndim)
    if token_axes == (-2, -1):
        return attention.scores(recorder, a, b)
    if max(token_axes) < -2:  # each token has two small matrices of its own
        return (a.unsqueeze(-1) * b.unsqueeze(-3)).sum(-2)
    raise recorder.mixes_tokens("a matrix product over tokens")


def addmm(recorder: Recorder, bias: Tensor, x: Symbol, matrix: Tensor, beta: float = 1, alpha: float = 1) -> Tensor:
    if beta == alpha == 1 and bias.shape == matrix.shape[-1:] and not _is_activation(bias):
        return matmul(recorder, x, matrix, bias)
    product = matmul(recorder, x, matrix) * alpha
    return product + bias * beta if beta else product


def embedding(recorder: Recorder, table: Tensor, indices: Tensor, *_: Any) -> Tensor:
    """Records a lookup by position, or by an index that is the same for every token, such as a token type."""
    weight = recorder.weight(table, tuple(table.shape))
    shape = (*indices.shape, weight.shape[1])
    if isinstance(indices, Symbol):
        raise recorder.refusal("looks up a table by its activations")
    rows = indices.flatten()
    first = int(rows[0])
    if bool((rows == first).all()):
        row = recorder.derive(slice_rows, weight, first, first + 1)
        return Symbol(recorder, (*[1] * indices.ndim, weight.shape[1]), Parameter(row)).expand(shape)
    if not torch.equal(rows, torch.arange(first, first + recorder.tokens)):
        raise recorder.refusal("looks up a table by something other than the position (as relative attention does)")
    if first + recorder.tokens > weight.rows:
        raise recorder.refusal(f"has only {weight.rows - first} positions")
    node = recorder.node("position", weights={"weight": slice_rows(weight, first, first + recorder.tokens)})
    return recorder.symbol(node, shape, list(indices.shape).index(recorder.tokens))


def variance(
    recorder: Recorder, x: Symbol, dim: Any = None, unbiased: bool = True, keepdim: bool = False, correction: Any = None
) -> Tensor:
    if isinstance(dim, bool):
        raise recorder.mixes_tokens("a reduction over tokens")
    centered = x - mean(recorder, x, dim, True)
    spread = mean(recorder, binary("mul", recorder, centered, centered), dim, keepdim)
    size = x.numel() // spread.numel()
    lost = int(unbiased) if correction is None else correction
    return spread * (size / (size - lost)) if lost else spread


def greater(recorder: Recorder, a: Any, b: Any) -> Symbol:
    """Returns `a > b` as 0 or 1. The IR has no comparison, so this is a ramp that is 2**-42 wide."""
    step = clamp(recorder, unary("relu", recorder, binary("sub", recorder, a, b)), max=1.0)
    for _ in range(3):
        step = clamp(recorder, binary("mul", recorder, step, _STEP_GAIN), max=1.0)
    return Symbol(recorder, step.shape, step.meaning, torch.bool)


def logical_not(recorder: Recorder, x: Symbol) -> Symbol:
    if x.dtype != torch.bool:
        raise recorder.refusal("treats an activation as a truth value")
    return Symbol(recorder, x.shape, binary("sub", recorder, 1.0, x).meaning, torch.bool)


def where(recorder: Recorder, condition: Tensor, a: Any, b: Any) -> Tensor:
    a, b = routing.finite(a), routing.finite(b)
    if any(not isinstance(side, Symbol) and not side.isfinite().all() for side in (a, b)):
        raise recorder.refusal("masks activations with infinity, outside attention")
    chosen = condition.float()
    return chosen * a + (1 - chosen) * b


def softplus(recorder: Recorder, x: Symbol, beta: float = 1, threshold: float = 20) -> Tensor:
    if threshold < 15:  # from 15 up, the threshold's effect is below float32's rounding
        raise recorder.refusal(f"uses softplus with a threshold of {threshold}")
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
    "gt": greater,
    "lt": lambda recorder, a, b: greater(recorder, b, a),
    "ge": lambda recorder, a, b: logical_not(recorder, greater(recorder, b, a)),
    "le": lambda recorder, a, b: logical_not(recorder, greater(recorder, a, b)),
    "logical_not": logical_not,
    "bitwise_not": logical_not,
    "where": where,
    "masked_fill": lambda recorder, x, chosen, fill: where(recorder, chosen, fill, x),
    "mean": mean,
    "var": variance,
    "std": lambda *args, **kwargs: variance(*args, **kwargs).sqrt(),
    "sum": sum_,
    "linalg_vector_norm": vector_norm,
    "layer_norm": layer_norm,
    "rms_norm": rms_norm,
    "linear": linear,
    "matmul": matmul,
    "mm": matmul,
    "bmm": matmul,
    "addmm": addmm,
    "baddbmm": addmm,
    "embedding": embedding,
}
