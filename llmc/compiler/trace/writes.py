"""Rules for in-place writes. The IR has none, so a write rebinds the symbol to a new value."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import torch

from llmc.compiler.trace.attention import Scores
from llmc.compiler.trace.symbols import Activation, Meaning, Parameter, Recorder, Symbol, means
from llmc.compiler.trace.token_ids import Ids


@dataclass(frozen=True)
class Blank(Meaning):
    """An uninitialized tensor, as from `empty_like`. Once its slices are all written, it is their concatenation."""

    pieces: dict[tuple[int, int], Symbol] = field(default_factory=dict)  # by axis and start


@dataclass(frozen=True)
class Filled(Meaning):
    """A tensor of one number, as from `zeros_like`. It counts as a real tensor until an activation is written to it."""

    values: torch.Tensor


def as_real(value: Any) -> Any:
    return value.meaning.values if means(value, Filled) else value


@dataclass(frozen=True)
class BlankSlice(Meaning):
    whole: Symbol
    axis: int
    start: int


def in_place(recorder: Recorder, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Symbol:
    """Rebinds the tensor and what it is a slice of. Other views go stale, and are refused if they are used again."""
    target, packet = args[0], getattr(torch.ops.aten, name.removesuffix("_"), None)
    rebindable = isinstance(target, Symbol) and isinstance(target.meaning, Activation | Scores | Ids)
    if not rebindable or packet is None or not name.endswith("_") or name == "index_put_":
        what = "a weight" if means(target, Parameter) else "a tensor in a way that llmc cannot follow"
        raise recorder.refusal(f"overwrites {what} ({name})")
    result = args[1].expand(target.shape) if name == "copy_" else packet(*args, **kwargs)
    if not means(result, type(target.meaning)) or (result.shape, result.dtype) != (target.shape, target.dtype):
        raise recorder.refusal(f"overwrites a tensor in a way that llmc cannot follow ({name})")
    changes = [(target, result)]
    while (place := changes[-1][0].slice_of) is not None:
        base, axis, taken = place
        before, _, after = base.split([taken.start, len(taken), base.shape[axis] - taken.stop], axis)
        changes.append((base, torch.cat([before, changes[-1][1], after], axis)))
    target.shared.version += 1
    for symbol, value in changes:
        symbol.meaning, symbol.version = value.meaning, target.shared.version
    return target


def into_filled(recorder: Recorder, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Symbol:
    target, packet = args[0], getattr(torch.ops.aten, name.removesuffix("_"), None)
    result: Any = packet(target.meaning.values, *args[1:], **kwargs) if packet and name != "index_put_" else None
    if not means(result, Activation) or result.shape != target.shape:
        raise recorder.refusal(f"overwrites a tensor in a way that llmc cannot follow ({name})")
    target.meaning = result.meaning
    return target


def into_blank(recorder: Recorder, name: str, target: Any, *rest: Any) -> Symbol:
    if name == "slice" and means(target, Blank):
        axis, taken = rest[0] % target.ndim, range(target.shape[rest[0]])[slice(*[*rest[1:], None, None][:3])]
        if len(taken) == target.shape[axis]:
            return target
        if taken.step == 1:
            shape = (*target.shape[:axis], len(taken), *target.shape[axis + 1 :])
            return Symbol(recorder, shape, BlankSlice(target, axis, taken.start))
    if name == "copy_" and means(target, BlankSlice) and means(target.meaning.whole, Blank):
        part = target.meaning
        if means(rest[0], Activation) and (part.axis, part.start) not in part.whole.meaning.pieces:
            part.whole.meaning.pieces[part.axis, part.start] = rest[0].expand(target.shape).clone()
            _join_if_full(recorder, part.whole, part.axis)
            return target
    raise recorder.refusal("fills an empty tensor in some other way than slice by slice")


def _join_if_full(recorder: Recorder, whole: Symbol, axis: int) -> None:
    pieces, chained, end = whole.meaning.pieces, [], 0
    while (axis, end) in pieces:
        chained.append(pieces[axis, end])
        end += chained[-1].shape[axis]
    if end == whole.shape[axis]:
        if len(chained) != len(pieces):
            raise recorder.refusal("fills an empty tensor with slices that overlap")
        whole.meaning = torch.cat(chained, axis).meaning  # type: ignore[attr-defined]
