"""Rules for ATen calls whose tensors are all weights. Each call is deferred until the weights are read."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_map, tree_unflatten

from llmc.compiler.trace.symbols import Parameter, Recorder, Symbol, symbols_in
from llmc.compiler.weights import ComputedWeight, MappedWeight, StackedWeight, TransposedWeight, Weight, slice_rows

_RESHAPES = {"view", "reshape", "_unsafe_view", "view_as", "unsqueeze", "squeeze", "flatten", "unflatten"}
_PERMUTATIONS = {"t", "numpy_T", "mT", "transpose", "permute", "movedim"}
_FIRST_AXIS_ARGUMENT = {"cat": 1, "transpose": 1, "chunk": 2, "split": 2, "split_with_sizes": 2}


@dataclass(frozen=True)
class _Replay:
    op: str
    arguments: Any  # with a _Hole for each weight
    output: int
    by_rows: bool = False  # it gets a tile of each weight's rows

    def __call__(self, *weights: Tensor) -> Tensor:
        leaves, structure = tree_flatten(self.arguments)
        remaining = iter(weights)

        def shaped(hole: _Hole) -> Tensor:
            return next(remaining) if self.by_rows else next(remaining).reshape(hole.shape)

        filled = [shaped(leaf) if isinstance(leaf, _Hole) else leaf for leaf in leaves]
        args, kwargs = tree_unflatten(filled, structure)
        packet, overload = self.op.split(".")
        return tree_flatten(getattr(getattr(torch.ops.aten, packet), overload)(*args, **kwargs))[0][self.output]


@dataclass(frozen=True)
class _Hole:
    shape: tuple[int, ...]


def _as_meta(value: Any) -> Any:
    return torch.empty(value.shape, dtype=value.dtype, device="meta") if isinstance(value, Tensor) else value


def moved_shape(func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> tuple[int, ...] | None:
    """Returns the result's shape if the call is a view that keeps every element and their order, else None."""
    if name not in _RESHAPES | _PERMUTATIONS | {"expand", "slice", "select"} or not isinstance(args[0], Symbol):
        return None
    result = func(*tree_map(_as_meta, args), **kwargs)
    return tuple(result.shape) if result.numel() == args[0].numel() and result.is_contiguous() else None


def apply(recorder: Recorder, func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    first = args[0]
    if (shape := moved_shape(func, name, args, kwargs)) is not None:
        return Symbol(recorder, shape, Parameter(first.meaning.weight), first.dtype)
    if name in _PERMUTATIONS and first.ndim == 2:
        transposed = recorder.derive(TransposedWeight, recorder.weight(first, tuple(first.shape)))
        return Symbol(recorder, first.shape[::-1], Parameter(transposed))
    if (rows := _adjacent_rows(recorder, name, *args)) is not None:
        return rows

    weights = [recorder.weight(symbol, tuple(symbol.shape) or (1,)) for symbol in symbols_in([*args, *kwargs.values()])]
    if name == "stack" and len(weights) == len(first) and not _axes(args[1:], kwargs)[0] and first[0].ndim:
        stack = recorder.derive(StackedWeight, *weights)
        return Symbol(recorder, stack.shape, Parameter(stack))
    arguments = tree_map(_detached, (args, kwargs))
    leaves, structure = tree_flatten(arguments)
    key = (func, str(structure), *weights, *(_comparable(recorder, leaf) for leaf in leaves))
    if key not in recorder.derived:
        outputs, nesting = tree_flatten(func(*tree_map(_as_meta, args), **tree_map(_as_meta, kwargs)))
        by_rows = _keeps_experts_apart(name, args, kwargs, weights)
        kind = MappedWeight if by_rows else ComputedWeight
        computed = [
            kind(_Replay(func.__name__, arguments, number, by_rows), *weights, shape=tuple(output.shape) or (1,))
            for number, output in enumerate(outputs)
        ]
        recorder.derived[key] = outputs, computed, nesting
    outputs, computed, nesting = recorder.derived[key]
    if not all(output.is_floating_point() for output in outputs):
        raise recorder.refusal(f"branches on the values of its weights ({name})")
    if name == "expand" or (name == "repeat" and _only_broadcasts(first.shape, args[1])):
        return Symbol(recorder, outputs[0].shape, Parameter(computed[0], first))
    pairs = zip(outputs, computed, strict=True)
    return tree_unflatten([Symbol(recorder, output.shape, Parameter(weight)) for output, weight in pairs], nesting)


def joined_stacks(stack: Weight) -> Sequence[Weight]:
    """Returns the stacks whose matrices this one joins along their rows, expert by expert, or else itself."""
    if isinstance(stack, MappedWeight) and isinstance(call := stack.function, _Replay) and call.op == "cat.default":
        args, kwargs = call.arguments
        if _axes(args[1:], kwargs)[0] % 3 == 1:
            return stack.sources
    return [stack]


def _axes(args: Any, kwargs: dict[str, Any]) -> list[int]:
    return list(args) or [kwargs.get("dim", 0)]


def _keeps_experts_apart(name: str, args: Any, kwargs: dict[str, Any], weights: Sequence[Weight]) -> bool:
    """Returns whether the call rearranges each matrix of a stack on its own, so that it can run on one at a time."""
    if name not in _FIRST_AXIS_ARGUMENT or any(len(weight.shape) != 3 for weight in weights):
        return False
    return all(axis % 3 for axis in _axes(args[_FIRST_AXIS_ARGUMENT[name] :], kwargs))


def _only_broadcasts(shape: Sequence[int], repeats: Sequence[int]) -> bool:
    return all(1 in pair for pair in zip(reversed(shape), reversed(repeats), strict=False))


def _detached(leaf: Any) -> Any:
    if isinstance(leaf, Symbol):
        return _Hole(tuple(leaf.shape))
    return leaf.clone() if isinstance(leaf, Tensor) else leaf


def _comparable(recorder: Recorder, leaf: Any) -> Any:
    return (leaf.shape, leaf.dtype, recorder.weight(leaf, (leaf.numel(),))) if isinstance(leaf, Tensor) else leaf


def _adjacent_rows(recorder: Recorder, name: str, table: Any, *rest: Any) -> Symbol | None:
    """Returns a row slice of the weight if the call picks consecutive rows, as a position embedding does, else None."""
    if not isinstance(table, Symbol) or not rest:
        return None
    if name == "slice":
        dim, picked = rest[0] % table.ndim, torch.arange(table.shape[rest[0]])[slice(*[*rest[1:], None, None][:3])]
    elif name == "index_select":
        dim, picked = rest[0] % table.ndim, rest[1]
    elif name == "index" and len(rest[0]) == 1:
        dim, picked = 0, rest[0][0]
    else:
        return None
    if isinstance(picked, Symbol) or picked.dtype != torch.int64 or math.prod(table.shape[:dim]) != 1:
        return None
    start = int(picked.min()) if picked.numel() else -1
    stop = start + picked.numel()
    if start < 0 or not torch.equal(picked.flatten(), torch.arange(start, stop)):
        return None
    if stop > table.shape[dim]:
        raise IndexError(f"a table has {table.shape[dim]} rows, not {stop}")
    weight = recorder.derive(slice_rows, recorder.weight(table, tuple(table.shape[dim:])), start, stop)
    return Symbol(recorder, (*table.shape[:dim], *picked.shape, *table.shape[dim + 1 :]), Parameter(weight))
