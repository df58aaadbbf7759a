"""Rules for an activation [tokens * rows, size], as models reshape one to apply a norm to each head."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from llmc.compiler.trace import layout
from llmc.compiler.trace.symbols import Folded, Recorder, Symbol, means

_VIEWS = {"view", "reshape", "_unsafe_view"}
_ALONG_LAST_AXIS = {"linear", "rms_norm", "layer_norm"}
_REDUCTIONS = {"mean", "sum"}


def apply(recorder: Recorder, func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    """Runs the call on the unfolded form [tokens, rows, size], if it treats each row on its own."""

    def unfolded(value: Tensor) -> Tensor:
        if means(value, Folded):
            return value.meaning.rows  # type: ignore[attr-defined]
        if value.ndim > 1 and value.shape[-2] != 1 and name != "linear":
            raise recorder.mixes_tokens(layout.MERGED)
        return value

    args, kwargs = tree_map_only(Tensor, unfolded, (args, kwargs))
    if name in _VIEWS:
        return layout.view(recorder, *args)
    if name in _REDUCTIONS and len(args) > 2 and args[2] and list(args[1]) in ([1], [-1]):
        result = func(args[0], [-1], *args[2:], **kwargs)
    elif name in _ALONG_LAST_AXIS or torch.Tag.pointwise in func.tags:
        result = func(*args, **kwargs)
    else:
        raise recorder.mixes_tokens(layout.MERGED)
    assert isinstance(result, Symbol)
    return layout.view(recorder, result, [-1, result.shape[-1]])
