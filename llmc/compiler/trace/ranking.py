"""Rules for the ATen ops in a mixture-of-experts router: softmax, top-k, max and gather."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from llmc.compiler.trace import layout
from llmc.compiler.trace.arithmetic import binary, reduction
from llmc.compiler.trace.routing import OTHER_INDEXING
from llmc.compiler.trace.symbols import Activation, Recorder, Symbol, means


def _along(recorder: Recorder, op: str, dim: int, *inputs: Symbol, **attrs: Any) -> Symbol:
    """Records `op`, which works on the last axis, along `dim`. The result has the other axes of the last input."""
    last = [layout.transpose(recorder, x, dim, -1) for x in inputs]
    if any(x.activation.axis == x.ndim - 1 for x in last):
        raise recorder.mixes_tokens(f"a {op.replace('_', '-')} over tokens")
    nodes = (recorder.shaped(x, sorted({*x.kept_axes, x.ndim - 1})) for x in last)
    node = recorder.node(op, *nodes, **attrs)
    result = recorder.symbol(node, (*last[-1].shape[:-1], node.shape[-1]), last[-1].activation.axis)
    return layout.transpose(recorder, result, dim, -1)


def softmax(recorder: Recorder, x: Symbol, dim: int, *_: Any, **__: Any) -> Symbol:
    return _along(recorder, "softmax", dim, x)


def top_k(
    recorder: Recorder, x: Symbol, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
) -> tuple[Symbol, Symbol]:
    indices = _along(recorder, "top_k", dim, x if largest else -x, k=k)  # type: ignore[arg-type]
    return gather(recorder, x, dim, indices), indices


def gather(recorder: Recorder, x: Any, dim: int, indices: Any, sparse_grad: bool = False) -> Symbol:
    if not means(x, Activation) or not means(indices, Activation) or x.activation.node.dtype != "float":
        raise recorder.refusal("uses the operation gather, other than on activations and indices of them")
    dim %= x.ndim
    others = [(a, b) for axis, (a, b) in enumerate(zip(x.shape, indices.shape, strict=True)) if axis != dim]
    if x.activation.axis != indices.activation.axis or any(a != b for a, b in others):
        raise recorder.refusal(OTHER_INDEXING)
    return _along(recorder, "gather", dim, x, indices)


def amax(recorder: Recorder, x: Symbol, dim: Sequence[int] = (), keepdim: bool = False) -> Symbol:
    return reduction("max", recorder, x, dim, keepdim)


def max_(recorder: Recorder, x: Symbol, dim: Any = None, keepdim: bool = False) -> Any:
    if isinstance(dim, Tensor):
        return binary("maximum", recorder, x, dim)
    if dim is None:
        raise recorder.mixes_tokens("a reduction over tokens")
    return amax(recorder, x, [dim], keepdim), argmax(recorder, x, dim, keepdim)


def argmax(recorder: Recorder, x: Symbol, dim: int | None = None, keepdim: bool = False) -> Symbol:
    if dim is None:
        raise recorder.mixes_tokens("a reduction over tokens")
    _, indices = top_k(recorder, x, 1, dim)
    return indices if keepdim else layout.squeeze(recorder, indices, dim)


RULES: dict[str, Callable[..., Any]] = {
    "softmax": softmax,
    "_softmax": softmax,
    "topk": top_k,
    "gather": gather,
    "amax": amax,
    "max": max_,
    "argmax": argmax,
}
