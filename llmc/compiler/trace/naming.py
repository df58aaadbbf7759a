"""Finds each parameter among a checkpoint's tensors, by the rules that transformers applies when it loads."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from llmc.compiler.checkpoint import StoredTensor
from llmc.compiler.trace.dispatch import dispatch
from llmc.compiler.trace.symbols import Parameter, Recorder, Symbol
from llmc.compiler.weights import Weight


@dataclass(frozen=True)
class Conversion:
    """Tensors that transformers splits, joins or transposes into parameters."""

    converter: Any
    sources: list[tuple[str, StoredTensor]]  # each with the converter's pattern that it matched

    def run(self, name: str, model: Any, stored: Callable[[StoredTensor], Weight]) -> dict[str, Weight]:
        """Returns the converted weights by name. The converter's own code runs on symbols, so nothing is read."""
        recorder, converter = Recorder(0, model.config.model_type, dispatch), copy.deepcopy(self.converter)
        with torch.inference_mode():
            for pattern, tensor in self.sources:
                symbol = Symbol(recorder, tensor.shape, Parameter(stored(tensor)))
                converter.add_tensor(name, tensor.name, pattern, symbol)
            results = converter.convert(name, model=model, config=model.config)
        symbols = {key: value[0] if isinstance(value, list) else value for key, value in results.items()}
        return {key: recorder.weight(symbol, tuple(symbol.shape) or (1,)) for key, symbol in symbols.items()}


def locate(model: Any, tensors: Mapping[str, StoredTensor]) -> tuple[dict[str, StoredTensor], dict[str, Conversion]]:
    """Returns, by parameter name, the tensors that only need renaming, and the conversions that make the others."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key

    state, transforms = model.state_dict(), get_model_conversion_mapping(model)
    renamings = [item for item in transforms if isinstance(item, WeightRenaming)]
    converters = [item for item in transforms if isinstance(item, WeightConverter)]
    by_pattern = {pattern: item for item in converters for pattern in item.source_patterns}
    renamed: dict[str, StoredTensor] = {}
    conversions: dict[str, Conversion] = {}
    # Experts are stacked in the order in which they are added, so expert 2 must come before expert 10.
    for original, tensor in sorted(tensors.items(), key=lambda item: dot_natural_key(item[0])):
        name, pattern = rename_source_key(original, renamings, converters, model.base_model_prefix, state)
        if name not in state and original in state:
            name, pattern = original, None
        if name in state and pattern is not None:
            conversions.setdefault(name, Conversion(by_pattern[pattern], [])).sources.append((pattern, tensor))
        elif name in state and (name not in renamed or name == original):
            renamed[name] = tensor
    return renamed, conversions
