"""Rules for ATen ops that move elements. Each follows the token axis, and refuses to cut or merge it."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

import torch

from llmc.compiler.trace.symbols import Activation, Folded, Recorder, Symbol, Unusable, means

MERGED = "a reshape merges the token axis with another"


def view(recorder: Recorder, x: Symbol, shape: Sequence[int]) -> Symbol:
    if isinstance(shape, torch.dtype):
        raise recorder.refusal(f"reads an activation's bits as {shape}")
    known = -math.prod(shape)
    shape = [x.numel() // known if size == -1 else size for size in shape]
    if math.prod(shape) != x.numel():
        raise ValueError(f"a tensor of shape {list(x.shape)} cannot be viewed as {shape}")
    outer = math.prod(x.shape[: x.activation.axis])
    for axis, size in enumerate(shape):
        if size == recorder.tokens and math.prod(shape[:axis]) == outer:
            return recorder.symbol(x.activation.node, shape, axis)
    count, uneven = divmod(shape[0], recorder.tokens)
    if len(shape) == 2 and not uneven and outer in (1, count):
        leading = (recorder.tokens, count) if outer == 1 else (count, recorder.tokens)
        rows = recorder.symbol(x.activation.node, (*leading, shape[1]), int(outer > 1))
        return Symbol(recorder, shape, Folded(rows), rows.dtype)
    raise recorder.mixes_tokens(MERGED)


def unsqueeze(recorder: Recorder, x: Symbol, dim: int) -> Symbol:
    dim %= x.ndim + 1
    return view(recorder, x, [*x.shape[:dim], 1, *x.shape[dim:]])


def squeeze(recorder: Recorder, x: Symbol, dims: int | Sequence[int] | None = None) -> Symbol:
    chosen = range(x.ndim) if dims is None else [dim % x.ndim for dim in ([dims] if isinstance(dims, int) else dims)]
    return view(recorder, x, [size for axis, size in enumerate(x.shape) if size != 1 or axis not in chosen])


def permute(recorder: Recorder, x: Symbol, dims: Sequence[int]) -> Symbol:
    dims = [dim % x.ndim for dim in dims]
    kept = x.kept_axes
    order = tuple(kept.index(dim) for dim in dims if dim in kept)
    node = x.activation.node
    if list(order) != sorted(order):
        node = recorder.node("transpose", recorder.shaped(x, kept), order=order)
    return recorder.symbol(node, [x.shape[dim] for dim in dims], dims.index(x.activation.axis))


def transpose(recorder: Recorder, x: Symbol, first: int = 0, second: int = 1) -> Symbol:
    dims = list(range(x.ndim))
    dims[first], dims[second] = dims[second], dims[first]
    return permute(recorder, x, dims)


def slice_(
    recorder: Recorder, x: Symbol, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> Symbol:
    dim %= x.ndim
    size = x.shape[dim]
    taken = range(size)[start:end:step]
    shape = [*x.shape[:dim], len(taken), *x.shape[dim + 1 :]]
    if len(taken) == size:
        return recorder.symbol(x.activation.node, shape, x.activation.axis)
    if dim == x.activation.axis and not taken:
        return Symbol(recorder, shape, Unusable(recorder.mixes_tokens("a slice of the token axis")))
    if dim == x.activation.axis:
        raise recorder.mixes_tokens("a slice of the token axis")
    if not taken:  # an empty slice is only valid in a concatenation, which skips it
        return Symbol(recorder, shape, x.meaning)
    node, axis = recorder.shaped(x, x.kept_axes), x.kept_axes.index(dim)
    if step == 1:
        node = recorder.node("slice", node, axis=axis, start=taken.start, stop=taken.stop)
        result = recorder.symbol(node, shape, x.activation.axis)
        result.slice_of = x, dim, taken
        return result
    if size % step or len(taken) != size // step:
        raise recorder.refusal("takes an uneven strided slice")
    node = recorder.reshaped(node, (*node.shape[:axis], size // step, step, *node.shape[axis + 1 :]))
    node = recorder.node("slice", node, axis=axis + 1, start=taken.start, stop=taken.start + 1)
    return recorder.symbol(node, shape, x.activation.axis)


def select(recorder: Recorder, x: Symbol, dim: int, index: int) -> Symbol:
    index %= x.shape[dim]
    return squeeze(recorder, slice_(recorder, x, dim, index, index + 1), dim)


def split(recorder: Recorder, x: Symbol, sizes: int | Sequence[int], dim: int = 0) -> list[Symbol]:
    if isinstance(sizes, int):
        sizes = [sizes] * -(-x.shape[dim] // sizes)
    return [slice_(recorder, x, dim, end - size, end) for size, end in zip(sizes, accumulate(sizes), strict=True)]


def cat(recorder: Recorder, tensors: Sequence[Any], dim: int = 0) -> Symbol:
    parts = [part for part in tensors if part.numel()]
    first = next((part for part in parts if means(part, Activation)), None)
    if first is None:
        raise recorder.refusal("joins an empty activation with constants")
    dim %= first.ndim
    if dim != first.activation.axis and not all(means(part, Activation) for part in parts):
        zeros = first.narrow(dim, 0, 1) * 0  # it gives a constant or a position table the token axis
        parts = [part if means(part, Activation) else zeros + part for part in parts]
    shape = [*first.shape[:dim], sum(part.shape[dim] for part in parts), *first.shape[dim + 1 :]]
    if len(parts) == 1:
        return recorder.symbol(first.activation.node, shape, first.activation.axis)
    if dim == first.activation.axis or any(part.activation.axis != first.activation.axis for part in parts):
        raise recorder.mixes_tokens("a concatenation along the token axis")
    axes = sorted({*first.kept_axes, dim})
    node = recorder.node("concat", *(recorder.shaped(part, axes) for part in parts), axis=axes.index(dim))
    return recorder.symbol(node, shape, first.activation.axis)


def stack(recorder: Recorder, tensors: Sequence[Any], dim: int = 0) -> Symbol:
    return cat(recorder, [part.unsqueeze(dim) for part in tensors], dim)


def expand(recorder: Recorder, x: Symbol, shape: Sequence[int], implicit: bool = False) -> Symbol:
    result = view(recorder, x, [1] * (len(shape) - x.ndim) + list(x.shape))
    for dim, size in enumerate(shape):
        if size not in (-1, result.shape[dim]):
            result = cat(recorder, [result] * size, dim)
    return result


def repeat(recorder: Recorder, x: Symbol, counts: Sequence[int]) -> Symbol:
    if x.ndim == len(counts) == 2 and x.activation.axis == 0 and counts[0] > 1:
        return view(recorder, repeat(recorder, x, [counts[0], 1, counts[1]]), [-1, x.shape[1] * counts[1]])
    result = view(recorder, x, [1] * (len(counts) - x.ndim) + list(x.shape))
    for dim, count in enumerate(counts):
        if count != 1:
            result = cat(recorder, [result] * count, dim)
    return result


RULES: dict[str, Callable[..., Any]] = {
    "view": view,
    "reshape": view,
    "_unsafe_view": view,
    "unsqueeze": unsqueeze,
    "squeeze": squeeze,
    "permute": permute,
    "transpose": transpose,
    "t": transpose,
    "slice": slice_,
    "select": select,
    "split": split,
    "split_with_sizes": split,
    "unbind": lambda recorder, x, dim=0: [select(recorder, x, dim, index) for index in range(x.shape[dim])],
    "cat": cat,
    "stack": stack,
    "expand": expand,
    "repeat": repeat,
}
