"""Runs the model's own forward pass on symbols, and checks that the result holds at other lengths."""

from __future__ import annotations

import logging
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Any

import torch
from torch import nn

from llmc.compiler.ir import Graph, Program
from llmc.compiler.trace.dispatch import dispatch
from llmc.compiler.trace.experts import capture_experts
from llmc.compiler.trace.layers import as_chain, layer_lists
from llmc.compiler.trace.lengths import SHORTEST, Recorded, longest_extension, past_switch
from llmc.compiler.trace.masks import captured_masks
from llmc.compiler.trace.scans import capture_scans
from llmc.compiler.trace.source import SourceNetwork, quiet_transformers
from llmc.compiler.trace.symbols import Activation, Parameter, Recorder, Symbol, Unusable, means
from llmc.compiler.trace.tied_tables import keep_tied
from llmc.compiler.trace.token_ids import token_ids
from llmc.errors import UnsupportedError

log = logging.getLogger("llmc")


@dataclass(frozen=True)
class Trace:
    program: Program
    positions: int  # the longest sequence that the program is right for
    parameters: int


def trace(source: SourceNetwork, positions: int, preferred: int = 0) -> Trace:
    """Returns a program that is right for `positions` tokens, and for up to `preferred` where the model allows.

    What depends on positions alone (rotary angles, say) is computed by the model's own code and kept as tables. They
    get a LongRoPE switch only if `positions` is past it.
    """
    model = _SymbolicModel(source)
    short = model.record(SHORTEST)
    model.layer_lists = layer_lists(short.graph)
    wanted = max(positions, min(preferred, source.trained_positions or preferred), SHORTEST + 1)
    longest = longest_extension(model.record, short, wanted)
    if longest is None:
        raise Recorder(0, source.model_type, dispatch).refusal("computes something different for each length of input")
    if longest.tokens < positions:
        longest = past_switch(model.record, longest, wanted) or longest
    if longest.tokens < positions:
        raise UnsupportedError(
            f"After {longest.tokens} tokens this model's position table ends, or its position encoding or attention "
            f"mask changes form (as with dynamic NTK scaling or chunked attention), so a KV cache of {positions} "
            f"cannot give its results. Use shapes with a cache of at most {longest.tokens}c."
        )
    source.drops_bfloat16 = longest.tokens in model.rounded_lengths
    if source.drops_bfloat16:
        log.warning(
            "This model's code rounds its ALiBi bias to bfloat16, and llmc does not. Results differ from those of "
            "transformers by that rounding, which grows with the position. `llmc verify` measures the difference."
        )
    parameters = sum(weight.size for weight in set(model.weights.values()))
    return Trace(Program.of(as_chain(keep_tied(longest.graph))), longest.tokens, parameters)


class _SymbolicModel:
    def __init__(self, source: SourceNetwork) -> None:
        self.source = source
        self.model: Any = source.build("eager")
        self.weights = source.weights(self.model)
        capture_experts(self.model)
        capture_scans(self.model)
        self.layer_lists: set[str] = set()
        self.rounded_lengths: set[int] = set()  # those at which the model's ALiBi bias has bfloat16's rounding
        self._last_length = 0
        self._stored = list(_stored_tensors(self.model))
        self._derived: dict[Hashable, Any] = {}
        module: Any
        for module in self.model.modules():
            if hasattr(module, "warn_if_padding_and_no_attention_mask"):  # it reads the ids only to give advice
                module.warn_if_padding_and_no_attention_mask = lambda *_: None

    def record(self, tokens: int) -> Recorded:
        if SHORTEST < tokens < self._last_length:
            self._run(SHORTEST)  # dynamic NTK scaling remembers a long input until it gets a short one
        self._last_length = tokens
        return Recorded(self._run(tokens), tokens)

    def _run(self, tokens: int) -> Graph:
        recorder = Recorder(tokens, self.source.model_type, dispatch, self._derived)
        # In inference mode, composite ops such as `linear` and `layer_norm` arrive whole.
        with torch.inference_mode(), quiet_transformers(), self.source.as_unsupported("trace"):
            for path, table, name, tensor in self._stored:
                weight = self.weights.get(path)
                meaning = Parameter(weight) if weight else Unusable(self.source.why_missing(path))
                table[name] = Symbol(recorder, tensor.shape, meaning, tensor.dtype)
            ids = token_ids(recorder, self._vocabulary())
            with self._scopes(recorder), captured_masks(recorder):
                logits = self.model(input_ids=ids, use_cache=False).logits
            if not means(logits, Activation) or logits.shape[:-1] != (1, tokens) or logits.activation.axis != 1:
                raise recorder.refusal("does not give one row of logits for each token")
            logits.check_usable()
            if recorder.drops_bfloat16:
                self.rounded_lengths.add(tokens)
            return Graph(recorder.shaped(logits, [2]))

    def _vocabulary(self) -> int:
        table = getattr(self.model.get_input_embeddings(), "weight", None)
        return self.source.config.get_text_config().vocab_size if table is None else table.shape[0]

    @contextmanager
    def _scopes(self, recorder: Recorder) -> Iterator[None]:
        """Tells the recorder which module and layer are running."""
        layers = count()

        def enter(path: str, is_layer: bool, *_: Any) -> None:
            recorder.scopes.append((path, next(layers) if is_layer else recorder.scopes[-1][1]))

        def leave(*_: Any) -> None:
            recorder.scopes.pop()

        hooks = []
        for path, module in self.model.named_modules():
            on_entry = partial(enter, path, path.rpartition(".")[0] in self.layer_lists)
            hooks += [module.register_forward_pre_hook(on_entry), module.register_forward_hook(leave)]
        try:
            yield
        finally:
            for hook in hooks:
                hook.remove()


def _stored_tensors(model: nn.Module) -> Iterator[tuple[str, dict[str, Any], str, torch.Tensor]]:
    for path, module in model.named_modules(remove_duplicate=False):
        tables: list[dict[str, Any]] = [module._parameters, module._buffers]
        for table in tables:
            for name, tensor in table.items():
                if tensor is not None and tensor.is_meta:
                    yield f"{path}.{name}".lstrip("."), table, name, tensor
