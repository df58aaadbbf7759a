"""Runs the file of ExecuTorch's stock LLM runner by calling its `forward` method, as that runner does."""

from __future__ import annotations

from importlib.resources import files
from typing import Any, cast

import numpy as np

from llmc.runtime.engines.base import FlexibleModel
from llmc.runtime.engines.executorch import ExecuTorchEngine, bindings, keep_thread_pool, torch

# The attention and cache kernels. Their Python module would import torch's compiler too, which takes seconds.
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
        return cast(FlexibleModel, model)  # the file keeps its cache to itself, so there are no `states`


class _Model:
    def __init__(self, module: Any) -> None:
        self._module = module

    def run(self, ids: np.ndarray, start: int, keep: int) -> np.ndarray:
        """A call gives the last token's logits only, so earlier ones take a call each.

        The whole step runs last, and leaves the cache as the stock runner's prefill does.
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
