"""Rules for a causal convolution over tokens, in both common forms.

conv1d(x, padding=taps - 1)[..., :tokens]
conv1d(pad(x, (taps - 1, 0)))
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.nn import functional

from llmc.compiler.trace.symbols import Activation, Meaning, Recorder, Symbol, means

OTHER_CONVOLUTION = "mixes tokens outside attention (a convolution that is not causal, or that mixes channels)"


@dataclass(frozen=True)
class Padded(Meaning):
    """An activation whose token axis has `before` zeros in front, and `after` values that no token may read."""

    tokens: Symbol
    before: int = 0
    after: int = 0


def _with_padding(recorder: Recorder, x: Symbol, before: int, after: int) -> Symbol:
    shape = [size + (before + after) * (axis == x.activation.axis) for axis, size in enumerate(x.shape)]
    return Symbol(recorder, shape, Padded(x.clone(), before, after)) if before or after else x  # type: ignore[arg-type]


def pad(recorder: Recorder, x: Symbol, sizes: Sequence[int], value: float = 0) -> Symbol:
    if not any(sizes):
        return x.view(x.shape)  # type: ignore[return-value]
    if x.activation.axis != x.ndim - 1 or any(sizes[1:]) or sizes[0] < 0 or value:
        raise recorder.refusal("pads an activation, other than in front of a causal convolution")
    return _with_padding(recorder, x, sizes[0], 0)


def conv1d(
    recorder: Recorder,
    x: Any,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sequence[int] = (1,),
    padding: Sequence[int] = (0,),
    dilation: Sequence[int] = (1,),
    groups: int = 1,
) -> Tensor:
    found = x.meaning if means(x, Padded) else Padded(x)
    x, channels, reach = found.tokens, len(weight), (weight.shape[-1] - 1) * dilation[0]
    plain = means(x, Activation) and x.shape == (1, channels, recorder.tokens) and x.activation.axis == 2
    if not plain or found.after or (groups, *stride) != (channels, 1) or found.before + padding[0] != reach:
        raise recorder.refusal(OTHER_CONVOLUTION)
    if not reach:
        y = x * weight.view(-1, 1)
        return y if bias is None else y + bias[:, None]
    taps = weight.view(channels, -1)
    if dilation[0] > 1:  # zeros between the taps
        taps = functional.pad(weight.view(channels, -1, 1), (dilation[0] - 1, 0)).flatten(1)[:, dilation[0] - 1 :]
    weights = {"weight": recorder.weight(taps, (channels, reach + 1))}
    if bias is not None:
        weights["bias"] = recorder.weight(bias, (channels,))
    node = recorder.node("causal_conv", recorder.shaped(x, [1]), weights=weights)
    return _with_padding(recorder, recorder.symbol(node, x.shape, 2), 0, padding[0])


def _slice(recorder: Recorder, x: Symbol, dim: int = 0, start: Any = None, end: Any = None, step: int = 1) -> Symbol:
    found, taken = x.meaning, range(x.shape[dim])[start:end:step]
    if len(taken) == x.shape[dim]:
        return Symbol(recorder, x.shape, found)
    if dim % x.ndim != found.tokens.activation.axis or taken != range(found.before, found.before + recorder.tokens):
        raise recorder.refusal(OTHER_CONVOLUTION)
    return Symbol(recorder, found.tokens.shape, found.tokens.meaning)


RULES: dict[str, Callable[..., Any]] = {"conv1d": conv1d, "constant_pad_nd": pad}
PADDED_RULES: dict[str, Callable[..., Any]] = {"conv1d": conv1d, "slice": _slice}
