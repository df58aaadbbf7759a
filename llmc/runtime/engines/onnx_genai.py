"""Runs the graph of an onnxruntime-genai folder on plain ONNX Runtime, which can also give every token's logits."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from llmc.bundle.manifest import GraphFile
from llmc.bundle.ports import Interface
from llmc.runtime.adapters import Tensors
from llmc.runtime.engines.base import Engine, FlexibleModel, LoadedGraph
from llmc.runtime.engines.onnx import BoundStates, bind_factors, open_session
from llmc.runtime.engines.ort_support import onnxruntime, session_options
from llmc.runtime.state.base import Resumable


class OnnxGenAiEngine(Engine):
    def devices(self) -> dict[str, str]:
        return {"cpu": "ONNX Runtime's CPU kernels"}

    def load(self, graph: GraphFile, device: str) -> LoadedGraph:
        raise NotImplementedError("an onnx-genai folder has no static graphs")

    def read_adapter(self, path: Path) -> Tensors:
        stored = onnxruntime.AdapterFormat.read_adapter(str(path))
        return {name: value.numpy().copy() for name, value in stored.get_parameters().items()}

    def load_flexible(self) -> FlexibleModel:
        session = open_session(
            self.folder / self.target.flexible, session_options(self.threads), ["CPUExecutionProvider"]
        )
        return _Model(session, self.target.interface, self.manifest.context)


class _Model:
    position_offset = 0

    def __init__(self, session: Any, interface: Interface, context: int) -> None:
        self._session = session
        self._binding = session.io_binding()
        self._states = BoundStates(session, self._binding, interface, context)
        self.states: Mapping[str, Resumable] = self._states

    def bind_adapter(self, tensors: Tensors) -> None:
        self._factors = bind_factors(self._session, self._binding, tensors)

    def run(self, ids: np.ndarray, start: int, keep: int) -> np.ndarray:
        self._states.prepare(start, start + len(ids))
        self._binding.bind_cpu_input("input_ids", np.asarray(ids, np.int64)[None])
        # The graph takes the mask's largest value as the number of rows that get logits.
        self._binding.bind_cpu_input("attention_mask", np.full((1, start + len(ids)), keep, np.int64))
        self._binding.bind_output("logits")
        self._session.run_with_iobinding(self._binding)
        self._states.written(start + len(ids))
        return self._binding.get_outputs()[-1].numpy()[0, -keep:]


ENGINE = OnnxGenAiEngine
