"""Records the scan kernels of linear attention and Mamba as one `linear_attention` node.

Model families share these functions by name, but each has its own copy. So every copy is first compared with llmc's
reading of it, on a few random tokens.
"""

from __future__ import annotations

import inspect
import math
import sys
from collections.abc import Callable
from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils._pytree import tree_map_only

from llmc.compiler.ir.ops.linear_attention import scan
from llmc.compiler.trace.symbols import Activation, Recorder, Symbol, means, symbols_in

Scan = Callable[..., Tensor]  # (query, key, value, decay, beta), each [1, tokens, heads, size]

_PROBE_TOKENS = 7
_NEGATIVE = ("g", "A")  # the arguments that hold the logarithm of a decay


def _delta_rule(
    run: Scan,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    *,
    use_qk_l2norm_in_kernel: bool = False,
    **_: Any,
) -> tuple[Tensor, None]:
    size = key.shape[-1]
    if use_qk_l2norm_in_kernel:
        query, key = (functional.rms_norm(x, (size,), eps=1e-6 / size) * size**-0.5 for x in (query, key))
    decay = g.reshape(*value.shape[:3], -1)
    return run(query * size**-0.5, key, value, decay, beta.unsqueeze(-1)), None


def _mamba2(
    run: Scan,
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    *,
    D: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    **_: Any,
) -> Tensor:
    dt = dt if dt_bias is None else dt + dt_bias
    dt = functional.softplus(dt) if dt_softplus else dt
    dt = dt.clamp(min=dt_limit[0]) if dt_limit[0] > 0 or not dt_softplus else dt
    dt = dt.clamp(max=dt_limit[1]) if dt_limit[1] < math.inf else dt
    y = run(C, B, hidden_states * dt.unsqueeze(-1), (dt * A).unsqueeze(-1))
    return y if D is None else y + hidden_states * D.unsqueeze(-1)


def _mamba(
    run: Scan,
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    delta_bias: Tensor | None = None,
    delta_softplus: bool = False,
    **_: Any,
) -> Tensor:
    """Mamba-1 has the tokens last. Each of its channels is a head with one value."""
    x, dt = hidden_states.mT, dt.mT if delta_bias is None else dt.mT + delta_bias
    dt = functional.softplus(dt) if delta_softplus else dt
    y = run(C.mT.unsqueeze(2), B.mT.unsqueeze(2), (x * dt).unsqueeze(-1), dt.unsqueeze(-1) * A).squeeze(-1)
    y = (y if D is None else y + x * D).mT
    return y if z is None else y * functional.silu(z)


_READINGS: dict[str, Callable[..., Any]] = {
    "torch_chunk_gated_delta_rule": _delta_rule,
    "chunk_kimi_delta_attention": _delta_rule,
    "mamba2_chunk_scan": _mamba2,
    "mamba_selective_scan": _mamba,
}


def capture_scans(model: nn.Module) -> None:
    """Wraps the scan kernels in the model's Python modules. On real tensors, a wrapper calls the original."""
    for path in {kind.__module__ for module in model.modules() for kind in type(module).__mro__}:
        names = vars(sys.modules[path]) if path in sys.modules else {}
        for name in _READINGS.keys() & names.keys():
            if not hasattr(names[name], "llmc_reading"):
                names[name] = _captured(name, names[name])


def _captured(name: str, kernel: Callable[..., Any]) -> Callable[..., Any]:
    reading = _READINGS[name]

    @wraps(kernel)
    def call(*args: Any, **kwargs: Any) -> Any:
        symbols = symbols_in([*args, *kwargs.values()])
        if not symbols:
            return kernel(*args, **kwargs)
        recorder = symbols[0].recorder
        if not _matches(recorder, kernel, reading, args, kwargs):
            raise recorder.refusal(f"has a {name} that computes something other than the usual recurrence")
        return reading(partial(_record, recorder), *args, **kwargs)

    call.llmc_reading = reading  # type: ignore[attr-defined]
    return call


def _record(recorder: Recorder, *inputs: Symbol) -> Symbol:
    if not all(means(item, Activation) and item.ndim == 4 and item.activation.axis == 1 for item in inputs):
        raise recorder.refusal("runs a recurrence over something other than its tokens")
    node = recorder.node("linear_attention", *(recorder.shaped(item, [2, 3]) for item in inputs))
    return recorder.symbol(node, inputs[2].shape, 1)


def _matches(
    recorder: Recorder, kernel: Callable[..., Any], reading: Callable[..., Any], args: Any, kwargs: dict[str, Any]
) -> bool:
    """Returns whether the kernel, with these settings, gives the results that `reading` does."""
    names = [*list(inspect.signature(reading).parameters)[1 : len(args) + 1], *kwargs]
    given = dict(zip(names, [*args, *kwargs.values()], strict=True))
    key = (kernel, repr(tree_map_only(Tensor, _probe_shape, given)))
    if key not in recorder.derived:
        generator = torch.Generator().manual_seed(0)
        for name, value in given.items():
            if isinstance(value, Symbol):
                values = torch.rand(_probe_shape(value), generator=generator)
                given[name] = -values if name in _NEGATIVE else values - 0.25
        expected = kernel(*list(given.values())[: len(args)], **{name: given[name] for name in kwargs})
        actual = reading(lambda *parts: scan(*(part[0] for part in parts))[None], **given)
        recorder.derived[key] = _agree(expected, actual)
    return recorder.derived[key]


def _probe_shape(value: Any) -> tuple[int, ...]:
    axis = value.activation.axis if means(value, Activation) else None
    return tuple(_PROBE_TOKENS if index == axis else size for index, size in enumerate(value.shape))


def _agree(expected: Any, actual: Any) -> bool:
    if isinstance(expected, tuple) or isinstance(actual, tuple):
        return type(expected) is type(actual) and len(expected) == len(actual) and all(map(_agree, expected, actual))
    if expected is None or actual is None:
        return expected is actual
    return expected.shape == actual.shape and bool((expected - actual).abs().max() <= 1e-4 * expected.abs().max())
