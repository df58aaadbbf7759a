"""Runs the graph of an onnxruntime-genai folder on plain ONNX Runtime, which can also give every token's logits."""

from __future__ import annotations

from typing import Any

import numpy as np

from llmc.bundle.manifest import GraphFile
from llmc.runtime.engines.base import Engine, FlexibleModel, LoadedGraph, Port
from llmc.runtime.engines.onnx import open_session
from llmc.runtime.engines.ort_support import bind_input, bind_output, ports, session_options
from llmc.runtime.kv_cache import aligned_zeros


class OnnxGenAiEngine(Engine):
    def devices(self) -> dict[str, str]:
        return {"cpu": "ONNX Runtime's CPU kernels"}

    def load(self, graph: GraphFile, device: str) -> LoadedGraph:
        raise NotImplementedError("an onnx-genai folder has no static graphs")

    def load_flexible(self) -> FlexibleModel:
        path = self.folder / self.target.flexible
        return _Model(
            open_session(path, session_options(self.threads), ["CPUExecutionProvider"]), self.manifest.context
        )


class _Model:
    def __init__(self, session: Any, context: int) -> None:
        self._session = session
        self._binding = session.io_binding()
        self._cache = []
        for name, port in ports(session.get_inputs(), free=context).items():
            if name.startswith("past_key_values."):
                self._cache.append(aligned_zeros(Port((1, *port.shape[1:]), port.dtype)))
                bind_input(self._binding, name, self._cache[-1])
                bind_output(self._binding, name.replace("past_key_values", "present"), self._cache[-1])

    def run(self, ids: np.ndarray, start: int, keep: int) -> np.ndarray:
        self._binding.bind_cpu_input("input_ids", np.asarray(ids, np.int64)[None])
        self._binding.bind_cpu_input("attention_mask", np.full((1, start + len(ids)), keep, np.int64))
        self._binding.bind_output("logits")
        self._session.run_with_iobinding(self._binding)
        return self._binding.get_outputs()[-1].numpy()[0]


ENGINE = OnnxGenAiEngine
