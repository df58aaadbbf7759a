"""ATen calls with their shapes worked out here, so that nothing has to be traced."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Any

import torch
from torch import Tensor

Dims = tuple[int, ...]
VIEW = "aten.view_copy.default"
CAST = "aten._to_copy.default"  # to the value's own dtype
TOP_K = "aten.topk.default"  # gives values and indices, for `getitem` to pick from
_MOST_JOINED = 5  # XNNPACK's limit
_serial = count()


@dataclass(frozen=True, eq=False, repr=False)
class Value:
    """A method's `input`, a `constant`, or the result of an op such as `aten.add.Tensor`."""

    op: str
    shape: Dims
    dtype: torch.dtype = torch.float32
    args: tuple[Any, ...] = ()
    data: Tensor | None = None  # of a constant
    name: str = ""  # of an input, or of a constant that lives outside the file
    serial: int = field(default_factory=_serial.__next__)
    dynamic: bool = False  # `shape` is only an upper bound on its first axis

    @property
    def operands(self) -> Iterator[Value]:
        for arg in self.args:
            yield from (item for item in (arg if isinstance(arg, list) else [arg]) if isinstance(item, Value))

    @property
    def is_call(self) -> bool:
        return self.op not in ("input", "constant")


@dataclass(frozen=True)
class Method:
    inputs: Sequence[Value]
    outputs: Sequence[Value]


def reachable(outputs: Iterable[Value], stop: Callable[[Value], bool] = lambda _: False) -> list[Value]:
    """Returns the values that `outputs` depend on, in creation order. A `stop` value is included but not expanded."""
    found, pending = set(), list(outputs)
    while pending:
        if (value := pending.pop()) not in found:
            found.add(value)
            pending.extend(() if stop(value) else value.operands)
    return sorted(found, key=lambda value: value.serial)


def constant(data: Tensor, name: str = "") -> Value:
    # ExecuTorch serializes a tensor's whole storage, even if the tensor is only a view of part of it.
    if not data.is_contiguous() or data.nbytes != data.untyped_storage().nbytes():
        data = data.clone(memory_format=torch.contiguous_format)
    return Value("constant", tuple(data.shape), data.dtype, data=data, name=name)


def unary(op: str, x: Value, *args: Any) -> Value:
    return Value(f"aten.{op}" if "." in op else f"aten.{op}.default", x.shape, x.dtype, (x, *args))


def binary(op: str, a: Value, b: Value | float) -> Value:
    b = b if isinstance(b, Value) else constant(torch.full((1,) * len(a.shape), b))
    rank = max(len(a.shape), len(b.shape))
    shape = tuple(map(max, *((1,) * (rank - len(item.shape)) + item.shape for item in (a, b))))
    return Value(f"aten.{op}" if "." in op else f"aten.{op}.Tensor", shape, a.dtype, (a, b))


def converted(x: Value, dtype: torch.dtype) -> Value:
    return x if x.dtype == dtype else Value(CAST, x.shape, dtype, (x,))


def view(x: Value, *shape: int) -> Value:
    known = math.prod(size for size in shape if size != -1)
    shape = tuple(math.prod(x.shape) // known if size == -1 else size for size in shape)
    source = x.args[0] if x.op == VIEW else x
    if shape in (x.shape, source.shape):
        return x if shape == x.shape else source
    return Value(VIEW, shape, x.dtype, (source, list(shape)))


def permute(x: Value, *order: int) -> Value:
    shape = tuple(x.shape[axis] for axis in order)
    moved = [axis for axis in order if x.shape[axis] > 1]
    if moved == sorted(moved):
        return view(x, *shape)
    return Value("aten.permute_copy.default", shape, x.dtype, (x, list(order)))


def narrow(x: Value, axis: int, start: int, stop: int) -> Value:
    if stop - start == x.shape[axis]:
        return x
    return Value("aten.slice_copy.Tensor", _resized(x.shape, axis, stop - start), x.dtype, (x, axis, start, stop))


def concat(parts: Sequence[Value], axis: int) -> Value:
    if len(parts) == 1:
        return parts[0]
    if len(parts) > _MOST_JOINED:
        return concat([concat(parts[:_MOST_JOINED], axis), *parts[_MOST_JOINED:]], axis)
    shape = _resized(parts[0].shape, axis, sum(part.shape[axis] for part in parts))
    return Value("aten.cat.default", shape, parts[0].dtype, (list(parts), axis))


def matmul(a: Value, b: Value) -> Value:
    op = "aten.bmm.default" if len(a.shape) == 3 else "aten.mm.default"
    return Value(op, (*a.shape[:-1], b.shape[-1]), a.dtype, (a, b))


def linear(x: Value, weight: Value, *bias: Value) -> Value:
    return Value("aten.linear.default", (*x.shape[:-1], weight.shape[0]), x.dtype, (x, weight, *bias))


def gather(table: Value, rows: Value) -> Value:
    return Value("aten.embedding.default", (*rows.shape, table.shape[1]), table.dtype, (table, rows))


def _resized(shape: Dims, axis: int, size: int) -> Dims:
    return (*shape[:axis], size, *shape[axis + 1 :])
