"""Runs the model's own forward pass once on symbols, and checks that the result holds at other lengths."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn

from llmc.compiler.ir import Graph, Node, Program
from llmc.compiler.trace import attention
from llmc.compiler.trace.arithmetic import PositionLimitError
from llmc.compiler.trace.dispatch import dispatch
from llmc.compiler.trace.source import SourceNetwork, quiet_transformers
from llmc.compiler.trace.symbols import Parameter, Recorder, Symbol, Unusable
from llmc.compiler.weights import ArrayWeight, Weight
from llmc.errors import InputError, UnsupportedError

_SHORT = 3
_current: ContextVar[Recorder] = ContextVar("recorder")


@dataclass(frozen=True)
class Trace:
    program: Program
    positions: int  # rows in the position tables
    parameters: int


def trace(source: SourceNetwork, positions: int, preferred: int = 0) -> Trace:
    """A program that is right for `positions` tokens, and for up to `preferred` where the model allows.

    What depends on positions alone (rotary angles, say) is computed by the model's own code and kept as tables.
    """
    attention.register(_current.get)
    model = source.build(attention.IMPLEMENTATION)
    weights = source.weights(model)
    record = partial(_record, source, model, weights, list(_stored_tensors(model)))
    short = record(_SHORT)

    def attempt(tokens: int) -> Graph | None:
        try:
            graph = record(tokens)
        except PositionLimitError:
            return None
        return graph if _agrees(short, graph) else None

    wanted = max(positions, min(preferred, source.trained_positions or preferred), _SHORT + 1)
    graph = attempt(wanted)
    if graph is None:
        wanted = _SHORT + bisect_left(range(_SHORT + 1, wanted), True, key=lambda tokens: attempt(tokens) is None)
        if wanted < positions:
            raise UnsupportedError(
                f"This model's position encoding ends, or changes for all earlier tokens, after {wanted} tokens, so "
                f"a cache of {positions} cannot give its results. Use shapes with a cache of at most {wanted}c."
            )
        graph = record(wanted)
    return Trace(Program.of(graph), wanted, sum(weight.size for weight in set(weights.values())))


def _stored_tensors(model: nn.Module) -> Iterator[tuple[str, dict[str, Any], str, torch.Tensor]]:
    for path, module in model.named_modules(remove_duplicate=False):
        for table in (module._parameters, module._buffers):
            for name, tensor in table.items():
                if tensor is not None and tensor.is_meta:
                    yield f"{path}.{name}".lstrip("."), table, name, tensor


def _record(
    source: SourceNetwork, model: nn.Module, weights: dict[str, Weight], stored: list[Any], tokens: int
) -> Graph:
    recorder = Recorder(tokens, source.model_type, dispatch)

    def enter(path: str, *_: Any) -> None:
        # A layer is an entry of the outermost module list.
        index = next((int(part) for part in path.split(".") if part.isdigit()), None)
        layer = recorder.scopes[-1][1]
        recorder.scopes.append((path, index if layer is None else layer))

    def leave(*_: Any) -> None:
        recorder.scopes.pop()

    hooks = []
    for path, module in model.named_modules():
        hooks += [module.register_forward_pre_hook(partial(enter, path)), module.register_forward_hook(leave)]
    token = _current.set(recorder)
    try:
        # In inference mode, composite ops such as `linear` and `layer_norm` arrive whole.
        with torch.inference_mode(), quiet_transformers(), source.as_unsupported("trace"):
            for path, table, name, tensor in stored:
                meaning = Parameter(weights[path]) if path in weights else Unusable(_missing(source, path))
                table[name] = Symbol(recorder, tensor.shape, meaning, tensor.dtype)
            ids = recorder.symbol(Node("input", attrs={"shape": ()}), (1, tokens), 1)
            logits = model(input_ids=ids, use_cache=False).logits
            return Graph(recorder.shaped(logits, [logits.ndim - 1]))
    finally:
        _current.reset(token)
        for hook in hooks:
            hook.remove()


def _missing(source: SourceNetwork, name: str) -> InputError:
    return InputError(
        f"Tensor {name} is missing from the weights of {source.checkpoint.name}. "
        "Check that the download is complete and that config.json belongs to these weights."
    )


def _agrees(short: Graph, long: Graph) -> bool:
    """Whether the long trace, cut to the short one's length, is the short one."""
    if len(short.nodes) != len(long.nodes):
        return False
    for a, b in zip(short, long, strict=True):
        same = (a.op, a.shape, {**a.attrs, "window": 0}) == (b.op, b.shape, {**b.attrs, "window": 0})
        # A table that is flat at first looks like a constant in the short trace.
        if not same and (a.op, b.op) != ("constant", "position"):
            return False
        if a.is_table and isinstance(a.weight, ArrayWeight):
            start = b.weight.read_rows(0, _SHORT) if b.op == "position" else b.weight.read()
            if not torch.allclose(a.weight.read(), start, rtol=1e-6, atol=1e-7):
                return False
    return True
