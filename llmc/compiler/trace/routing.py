"""Rules for what routers do with the indices of a top-k: scatter to them, look up rows by them, and renumber them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from llmc.compiler.ir.ops.top_k import EXCLUDED
from llmc.compiler.trace.symbols import Activation, Parameter, Recorder, Symbol, means, uniform_value

OTHER_INDEXING = "uses the indices of a top-k for something other than routing each token (as sparse attention does)"
ARITHMETIC = {"add", "sub", "mul", "floor_divide", "where", "masked_fill", "gt", "ge", "lt", "le"}
_LARGEST_TABLE = 1024  # rows: a lookup is recorded as a product with a one-hot vector


def holds_indices(value: Any) -> bool:
    return means(value, Activation) and value.meaning.node.dtype == "int"


def finite(value: Any) -> Any:
    """Returns a fill value with minus infinity replaced by a low number, because the IR blends by multiplying."""
    return value if isinstance(value, Symbol) else torch.as_tensor(value, dtype=torch.float32).clamp(min=EXCLUDED)


def one_hot(indices: Symbol, size: int) -> Tensor:
    """Returns [*indices.shape, size], with a 1 at each index."""
    return (1 - (indices.float().unsqueeze(-1) - torch.arange(size)).abs()).relu()


def scatter(recorder: Recorder, x: Tensor, dim: int, indices: Any, source: Any) -> Tensor:
    """Records a scatter along the last axis. The indices of a top-k are distinct, so their one-hot rows just add."""
    if not holds_indices(indices) or dim % x.ndim != x.ndim - 1 or indices.shape[:-1] != x.shape[:-1]:
        raise recorder.refusal(OTHER_INDEXING)
    if indices.activation.axis == x.ndim - 1 or x.shape[-1] > _LARGEST_TABLE:
        raise recorder.refusal(OTHER_INDEXING)
    picks = one_hot(indices, x.shape[-1])
    written = (picks * finite(source).unsqueeze(-1)).sum(-2)
    fill = uniform_value(finite(x))
    result: Any = written if fill == 0 else written + (1 - picks.sum(-2).clamp(max=1)) * finite(x)
    if fill is not None and x.numel() == recorder.tokens * x.shape[-1]:
        recorder.scattered[recorder.shaped(result, [x.ndim - 1])] = indices.activation.node, fill
    return result


def index(recorder: Recorder, table: Any, indices: Any) -> Tensor:
    """Records the lookup of a row for each chosen expert."""
    fixed = means(table, Parameter) or not isinstance(table, Symbol)
    if not fixed or len(indices) != 1 or not holds_indices(indices[0]) or len(table) > _LARGEST_TABLE:
        raise recorder.refusal("indexes a tensor in a way that llmc cannot follow")
    rows = (one_hot(indices[0], len(table)).unsqueeze(-1) * table.reshape(len(table), -1)).sum(-2)
    return rows.view(*indices[0].shape, *table.shape[1:])


def arithmetic(recorder: Recorder, name: str, args: Any, kwargs: dict[str, Any]) -> Tensor:
    """Records arithmetic on indices in floats, which hold small whole numbers exactly."""
    whole = not any(isinstance(item, float) or getattr(item, "is_floating_point", bool)() for item in args)
    args = tree_map_only(Symbol, lambda item: item.float() if holds_indices(item) else item, args)
    if name != "floor_divide":
        result = getattr(torch.ops.aten, name)(*args, **kwargs)
    elif whole and isinstance(args[1], int) and args[1] > 0:
        result = (args[0] + 0.5) / args[1] - 0.5  # the nearest whole number to this is the floor
    else:
        raise recorder.refusal(OTHER_INDEXING)
    if not whole or result.dtype == torch.bool:
        return result
    return recorder.symbol(recorder.node("to_int", result.activation.node), result.shape, result.activation.axis)


RULES: dict[str, Callable[..., Any]] = {"scatter": scatter, "index": index}
