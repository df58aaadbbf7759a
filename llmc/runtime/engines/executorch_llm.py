"""Runs the file of ExecuTorch's stock LLM runner by calling its `forward` method, as that runner does."""

from __future__ import annotations

from importlib.resources import files
from typing import Any, cast

import numpy as np

from llmc.runtime.engines.base import FlexibleModel
from llmc.runtime.engines.executorch import ExecuTorchEngine, bindings, keep_thread_pool, torch

# Load the attention and KV cache kernels directly. Their Python module imports torch's compiler, which takes seconds.
for _library in files("executorch.extension.llm.custom_ops").iterdir():
    if "custom_ops_aot_lib." in _library.name:
        torch.ops.load_library(str(_library))


class ExecuTorchLlmEngine(ExecuTorchEngine):
    checks_drafts = False

    def load_flexible(self) -> FlexibleModel:
        self.choose_threads()
        model = _Model(bindings._load_for_executorch(str(self.folder / self.target.flexible)))
        model.run(np.zeros(1, np.int64), 0, 1)  # the first call packs the weights, which is part of loading
        keep_thread_pool(model)
        return cast(FlexibleModel, model)  # the KV cache is internal to the file, so there are no `states`


class _Model:
    def __init__(self, module: Any) -> None:
        self._module = module

    def run(self, ids: np.ndarray, start: int, keep: int) -> np.ndarray:
        """Returns the last `keep` rows of logits, with one call for each, since a call gives only its last token's.

        The final call runs the whole step, so that the KV cache ends up as after the stock runner's prefill.
        """
        rows, fed = [], 0
        for end in range(len(ids) - keep + 1, len(ids)):
            rows.append(self._forward(ids[fed:end], start + fed))
            fed = end
        return np.concatenate([*rows, self._forward(ids, start)])

    def _forward(self, ids: np.ndarray, start: int) -> np.ndarray:
        inputs = [torch.tensor(ids, dtype=torch.int64)[None], torch.tensor([start])]
        return self._module.run_method("forward", inputs)[0].numpy()


ENGINE = ExecuTorchLlmEngine
