"""Ops that move a token's values without changing them."""

from __future__ import annotations

import math
from functools import partial

import torch
from torch import Tensor

from llmc.compiler.ir.node import Node, Op, define
from llmc.compiler.ir.signature import REQUIRED, Dims, Signature, Step, expect, resized


def _reshape_shape(given: Signature) -> Dims:
    shape = given.attrs["shape"]
    expect(bool(shape) and math.prod(shape) == math.prod(given.inputs[0]), f"{given.inputs[0]} cannot become {shape}")
    return shape


def _transpose_shape(given: Signature) -> Dims:
    shape, order = given.inputs[0], given.attrs["order"]
    expect(sorted(order) == list(range(len(shape))), f"{order} is no order for {shape}")
    return tuple(shape[axis] for axis in order)


def _slice_shape(given: Signature) -> Dims:
    axis, start, stop = (given.attrs[name] for name in ("axis", "start", "stop"))
    shape = resized(given.inputs[0], axis, stop - start)
    expect(0 <= start < stop <= given.inputs[0][axis], f"{start}:{stop} is outside {given.inputs[0]}")
    return shape


def _slice(_: Step, node: Node, x: Tensor) -> Tensor:
    return x.narrow(node.attrs["axis"] + 1, node.attrs["start"], node.attrs["stop"] - node.attrs["start"])


def _concat_shape(given: Signature) -> Dims:
    axis = given.attrs["axis"]
    expect(len({resized(shape, axis, 0) for shape in given.inputs}) == 1, f"cannot join {given.inputs}")
    return resized(given.inputs[0], axis, sum(shape[axis] for shape in given.inputs))


def _reshape(_: Step, node: Node, x: Tensor) -> Tensor:
    return x.reshape(len(x), *node.shape)


def _transpose(_: Step, node: Node, x: Tensor) -> Tensor:
    return x.permute(0, *(axis + 1 for axis in node.attrs["order"]))


def _concat(_: Step, node: Node, *parts: Tensor) -> Tensor:
    return torch.cat(parts, node.attrs["axis"] + 1)


_layout_op = partial(Op, moves_values=True, proportional=True)

define("reshape", _layout_op(1, _reshape_shape, _reshape, {"shape": REQUIRED}))
define("transpose", _layout_op(1, _transpose_shape, _transpose, {"order": REQUIRED}))
define("slice", _layout_op(1, _slice_shape, _slice, {"axis": REQUIRED, "start": REQUIRED, "stop": REQUIRED}))
define("concat", _layout_op(None, _concat_shape, _concat, {"axis": REQUIRED}))
