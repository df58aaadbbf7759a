"""ONNX Runtime's GPU providers. Left alone, they hand every op that they lack to the CPU without a word."""

from __future__ import annotations

import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import numpy as np

from llmc.bundle.ports import Interface
from llmc.errors import UnsupportedError
from llmc.runtime.adapters import Tensors, adapter_feed
from llmc.runtime.engines.ort_support import adapter_ports, bind_output, onnxruntime

CUDA, CPU = "CUDAExecutionProvider", "CPUExecutionProvider"
# Provider -> ONNX Runtime's name for its memory, where llmc can keep a KV cache there.
GPU_PROVIDERS = {CUDA: "cuda", "WebGpuExecutionProvider": ""}

_COSTLY_OPS = {"GroupQueryAttention", "MatMulNBits", "FusedMatMul", "MatMul", "Gemm"}
# ONNX Runtime keeps arithmetic on shapes and positions on the CPU by design.
_INDEX_OPS = {"Add", "Cast", "Concat", "Gather", "Range", "Reshape", "Shape", "Slice", "Squeeze", "Unsqueeze"}


def gpu_provider() -> str | None:
    return next((name for name in GPU_PROVIDERS if name in onnxruntime.get_available_providers()), None)


def open_on_gpu(path: Path, options: Any, provider: str) -> tuple[Any, set[str]]:
    """Returns the session, and the ops on activations that it left on the CPU. A costly one there is an error."""
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    with redirect_stdout(sys.stderr):  # both calls print their complaints, which would end up in a reply or in JSON
        if provider == CUDA:
            onnxruntime.preload_dlls()  # finds the CUDA libraries that pip installed
        providers = list(dict.fromkeys([provider, CPU]))
        session = onnxruntime.InferenceSession(str(path), options, providers=providers, enable_fallback=False)
    if provider not in session.get_providers():
        raise UnsupportedError(
            f"ONNX Runtime's {provider} did not start, so the model would run on the CPU. "
            "Check the GPU's driver and libraries, or use --device cpu."
        )
    parts = (part for part in session.get_provider_graph_assignment_info() if part.ep_name != provider)
    on_cpu = {node.op_type for part in parts for node in part.get_nodes()}
    if costly := sorted(on_cpu & _COSTLY_OPS):
        raise UnsupportedError(
            f"ONNX Runtime's {provider} would leave {', '.join(costly)} of {path.name} on the CPU. "
            "For an NVIDIA GPU, export with `-t onnx --soc cuda`. Otherwise use --device cpu."
        )
    return session, on_cpu - _INDEX_OPS


class DeviceModel:
    """The flexible graph, with a KV cache that stays in the GPU's memory. Only ids go in, and logits come back."""

    def __init__(self, session: Any, interface: Interface, context: int, memory: str) -> None:
        self._session, self._interface = session, interface
        self._binding = session.io_binding()
        self._vocabulary = next(item.shape[1] for item in session.get_outputs() if item.name == interface.main_output)
        self.position_offset = 0
        self._memory = memory
        self._caches = []
        for state in interface.states:
            zeros = np.zeros(state.tensor_shape(context), state.dtype)
            self._caches.append(cache := onnxruntime.OrtValue.ortvalue_from_numpy(zeros, memory, 0))
            self._binding.bind_ortvalue_input(interface.name("state_in", state), cache)
            for twin in interface.find("state_out", state):
                self._binding.bind_ortvalue_output(twin, cache)

    def bind_adapter(self, tensors: Tensors) -> None:
        feed = adapter_feed(adapter_ports(self._session), tensors)
        on_device = onnxruntime.OrtValue.ortvalue_from_numpy
        self._factors = {name: on_device(array, self._memory, 0) for name, array in feed.items()}
        for name, value in self._factors.items():
            self._binding.bind_ortvalue_input(name, value)

    def run(self, ids: np.ndarray, start: int, keep: int) -> np.ndarray:
        rows = max(keep, 1)
        arrays: dict[str, np.ndarray] = {
            "ids": np.asarray(ids, np.int32),
            "positions": np.arange(start, start + len(ids), dtype=np.int32) + self.position_offset,
            "first_kept": np.array([len(ids) - rows], np.int64),
            "slot": np.array([start], np.int32),
        }
        for port in self._interface.inputs:
            if port.role in arrays:  # binding is what copies an input to the device, so it comes at every step
                self._binding.bind_cpu_input(port.name, arrays[port.role])
        logits = np.empty((rows, self._vocabulary), np.float32)
        bind_output(self._binding, self._interface.main_output, logits)
        self._session.run_with_iobinding(self._binding)
        return logits[rows - keep :]
