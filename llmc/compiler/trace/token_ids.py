"""Rules for the token ids, and for what a model computes from each id alone."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from llmc.compiler.ir import Node
from llmc.compiler.trace.parameters import moved_shape
from llmc.compiler.trace.symbols import Meaning, Recorder, Symbol, means, uniform_value
from llmc.compiler.weights import Weight, concat_rows, slice_rows


@dataclass(frozen=True)
class Ids(Meaning):
    """A number that depends on a token's id alone. `values` holds it for every id in the vocabulary."""

    input: Node
    values: Tensor


def token_ids(recorder: Recorder, vocabulary: int) -> Symbol:
    meaning = Ids(Node("input", attrs={"shape": ()}), torch.arange(vocabulary))
    return Symbol(recorder, (1, recorder.tokens), meaning, torch.int64)


def apply(recorder: Recorder, func: Any, name: str, ids: Symbol, args: Any, kwargs: dict[str, Any]) -> Symbol:
    if name == "embedding":
        return _embedding(recorder, args[0], ids)
    if (shape := moved_shape(func, name, args, kwargs)) is not None:
        return Symbol(recorder, shape, ids.meaning, ids.dtype)
    if torch.Tag.pointwise not in func.tags and name not in ("where", "__or__", "__and__", "masked_fill"):
        if name in ("cumsum", "sum"):
            raise recorder.refusal("counts the padding tokens in its input, to place or mask the others")
        raise recorder.refusal(f"computes with the token ids themselves ({name})")
    shapes = []

    def by_entry(value: Tensor) -> Tensor:
        shapes.append(value.shape)
        if means(value, Ids):
            return value.meaning.values  # type: ignore[attr-defined]
        if (number := uniform_value(value)) is None:
            raise recorder.refusal("combines the token ids with positions or activations")
        return torch.tensor(number, dtype=value.dtype)

    args, kwargs = tree_map_only(Tensor, by_entry, (args, kwargs))
    values, shape = func(*args, **kwargs), np.broadcast_shapes(*shapes)
    if np.prod(shape) != recorder.tokens:
        raise recorder.mixes_tokens("it compares token ids with each other")
    return Symbol(recorder, shape, Ids(ids.meaning.input, values), values.dtype)


def _embedding(recorder: Recorder, table: Tensor, ids: Symbol) -> Symbol:
    weight, rows = recorder.weight(table, tuple(table.shape)), ids.meaning.values.long()
    if not 0 <= rows.min() <= rows.max() < weight.rows:
        raise recorder.refusal("has a table that lacks a row for some token ids")
    if not torch.equal(rows, torch.arange(len(rows))):
        edges = [0, *((rows.diff() != 1).nonzero().flatten() + 1).tolist(), len(rows)]
        runs = tuple((int(rows[start]), int(rows[stop - 1]) + 1) for start, stop in pairwise(edges))
        weight = recorder.derive(_rearranged, weight, runs)
    node = recorder.node("embedding", ids.meaning.input, weights={"weight": weight})
    return recorder.symbol(node, (*ids.shape, weight.shape[1]), list(ids.shape).index(recorder.tokens))


def _rearranged(weight: Weight, runs: tuple[tuple[int, int], ...]) -> Weight:
    return concat_rows([slice_rows(weight, *run) for run in runs])
