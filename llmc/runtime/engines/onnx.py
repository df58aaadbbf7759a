"""ONNX Runtime. The cache is bound as both input and output, so a step updates it in place."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from llmc.bundle.manifest import GraphFile
from llmc.runtime.engines.base import Engine, FlexibleModel, LoadedGraph, Port
from llmc.runtime.engines.ort_support import bind_input, bind_output, onnxruntime, ports, session_options
from llmc.runtime.kv_cache import aligned_zeros

_GPU_PROVIDERS = ("CUDAExecutionProvider", "DmlExecutionProvider", "WebGpuExecutionProvider")


class OnnxEngine(Engine):
    def devices(self) -> dict[str, str]:
        devices = {"cpu": "ONNX Runtime's CPU kernels"}
        if providers := _gpu_providers():
            devices["gpu"] = f"ONNX Runtime's {providers[0]}"
        return devices

    def load(self, graph: GraphFile, device: str) -> LoadedGraph:
        options = session_options(self.threads)
        # Sessions take turns, and an idle one's spinning threads would slow the next two to three times.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        providers = [*(_gpu_providers()[:1] if device == "gpu" else []), "CPUExecutionProvider"]
        return _StaticGraph(open_session(self.folder / graph.file, options, providers))

    def load_flexible(self) -> FlexibleModel:
        session = open_session(
            self.folder / self.target.flexible, session_options(self.threads), ["CPUExecutionProvider"]
        )
        return _FlexibleModel(session, self.manifest.context)


def _gpu_providers() -> list[str]:
    return [name for name in _GPU_PROVIDERS if name in onnxruntime.get_available_providers()]


def open_session(path: Path, options: Any, providers: list[str]) -> Any:
    session = onnxruntime.InferenceSession(str(path), options, providers=providers, enable_fallback=False)
    if session.get_providers()[0] != providers[0]:
        raise RuntimeError(f"{providers[0]} did not start")
    return session


class _StaticGraph:
    def __init__(self, session: Any) -> None:
        self.inputs: Mapping[str, Port] = ports(session.get_inputs())
        self._session = session
        self._binding = session.io_binding()
        self._bound: dict[str, np.ndarray] = {}
        self._outputs = {}
        for name, port in ports(session.get_outputs()).items():
            if not name.startswith("present_"):
                self._outputs[name.removesuffix("_out")] = array = aligned_zeros(port)
                bind_output(self._binding, name, array)

    def run(self, feed: Mapping[str, np.ndarray]) -> Mapping[str, np.ndarray]:
        on_cpu = self._session.get_providers()[0] == "CPUExecutionProvider"
        for name, array in feed.items():
            # For another device, binding is what copies the array there.
            if self._bound.get(name) is not array or not on_cpu:
                self._bound[name] = array
                bind_input(self._binding, name, array)
                if name.startswith("past_"):
                    bind_output(self._binding, name.replace("past_", "present_"), array)
        self._session.run_with_iobinding(self._binding)
        return self._outputs


class _FlexibleModel:
    """Buffers are allocated once, and bound again only when the token count changes."""

    def __init__(self, session: Any, context: int) -> None:
        self._session = session
        self._binding = session.io_binding()
        self._cache = []
        for name, port in ports(session.get_inputs(), free=context).items():
            if name.startswith("past_"):
                self._cache.append(aligned_zeros(port))
                bind_input(self._binding, name, self._cache[-1])
                bind_output(self._binding, name.replace("past_", "present_"), self._cache[-1])
        self._offsets = np.arange(context, dtype=np.int32)
        self._ids, self._positions = np.zeros((2, context), np.int32)
        self._first_kept = np.zeros(1, np.int64)
        self._logits = np.zeros(ports(session.get_outputs(), free=1)["logits"].shape, np.float32)
        self._bound = (0, 0)

    def run(self, ids: np.ndarray, start: int, keep: int) -> np.ndarray:
        count, rows = len(ids), max(keep, 1)
        if self._bound != (count, rows):
            self._bind(count, rows)
        self._ids[:count] = ids
        self._positions[:count] = self._offsets[start : start + count]
        self._session.run_with_iobinding(self._binding)
        return self._logits[rows - keep :]

    def _bind(self, count: int, rows: int) -> None:
        if len(self._logits) != rows:
            self._logits = np.empty((rows, self._logits.shape[1]), np.float32)
        self._first_kept[0] = count - rows
        bind_input(self._binding, "ids", self._ids[:count])
        bind_input(self._binding, "positions", self._positions[:count])
        bind_input(self._binding, "first_kept", self._first_kept)
        bind_output(self._binding, "logits", self._logits)
        self._bound = (count, rows)


ENGINE = OnnxEngine
