"""ONNX Runtime. The KV cache is bound as both input and output, so a step updates it in place."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, cast

import numpy as np

from llmc.bundle.manifest import GraphFile
from llmc.bundle.ports import Interface
from llmc.errors import UnsupportedError
from llmc.runtime.adapters import Tensors, adapter_feed
from llmc.runtime.arrays import aligned_zeros
from llmc.runtime.engines.base import Engine, FlexibleModel, LoadedGraph, Port
from llmc.runtime.engines.onnx_gpu import CPU, GPU_PROVIDERS, DeviceModel, gpu_provider, open_on_gpu
from llmc.runtime.engines.ort_support import adapter_ports, bind_input, bind_output, onnxruntime, ports, session_options
from llmc.runtime.state.base import Resumable
from llmc.runtime.state.buffers import AppendBuffer, Buffer, make_buffer

log = logging.getLogger("llmc")


class OnnxEngine(Engine):
    def devices(self) -> dict[str, str]:
        devices = {"cpu": "ONNX Runtime's CPU kernels"}
        if provider := gpu_provider():
            devices["gpu"] = f"ONNX Runtime's {provider}"
        return devices

    def load(self, graph: GraphFile, device: str) -> LoadedGraph:
        options = session_options(self.threads)
        # Sessions take turns, and an idle one's spinning threads would slow the next two to three times.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        return _StaticGraph(self._open(graph.file, options, device), self.interface_of(graph))

    def load_flexible(self) -> FlexibleModel:
        session = self._open(self.target.flexible, session_options(self.threads), "cpu")
        return _FlexibleModel(session, self.target.interface, self.manifest.context)

    def runs_flexible_on(self, device: str) -> bool:
        return device == "cpu" or ("cuda" in self.target.socs and bool(GPU_PROVIDERS.get(gpu_provider() or "")))

    def load_flexible_on(self, device: str) -> FlexibleModel:
        if device == "cpu":
            return self.load_flexible()
        session = self._open(self.target.flexible, session_options(self.threads), device)
        model = DeviceModel(session, self.target.interface, self.manifest.context, GPU_PROVIDERS[gpu_provider() or ""])
        return cast(FlexibleModel, model)  # it has no `states`, so a session on it cannot be saved

    @cached_property
    def _left_on_cpu(self) -> set[str]:
        return set()

    def _open(self, file: str, options: Any, device: str) -> Any:
        if device != "gpu":
            return open_session(self.folder / file, options, [CPU])
        if not (provider := gpu_provider()):
            raise UnsupportedError("This ONNX Runtime has no GPU provider. Install onnxruntime-gpu in its place.")
        session, on_cpu = open_on_gpu(self.folder / file, options, provider)
        if new := sorted(on_cpu - self._left_on_cpu):
            self._left_on_cpu.update(new)
            log.warning("ONNX Runtime's %s leaves %s on the CPU, which slows every step.", provider, ", ".join(new))
        return session


def open_session(path: Path, options: Any, providers: list[str]) -> Any:
    return onnxruntime.InferenceSession(str(path), options, providers=providers, enable_fallback=False)


class _StaticGraph:
    def __init__(self, session: Any, interface: Interface) -> None:
        self.inputs: Mapping[str, Port] = ports(session.get_inputs()) | adapter_ports(session)
        self._session = session
        self._binding = session.io_binding()
        self._bound: dict[str, np.ndarray] = {}
        self._twins = {
            interface.name("state_in", state): interface.find("state_out", state) for state in interface.states
        }
        described = ports(session.get_outputs())
        self._outputs = {port.name: aligned_zeros(described[port.name]) for port in interface.outputs if not port.state}
        for name, array in self._outputs.items():
            bind_output(self._binding, name, array)

    def run(self, feed: Mapping[str, np.ndarray]) -> Mapping[str, np.ndarray]:
        on_cpu = self._session.get_providers()[0] == CPU
        for name, array in feed.items():
            # For another device, binding is what copies the array there.
            if self._bound.get(name) is not array or not on_cpu:
                self._bound[name] = array
                bind_input(self._binding, name, array)
                for twin in self._twins.get(name, ()):
                    bind_output(self._binding, twin, array)
        self._session.run_with_iobinding(self._binding)
        return self._outputs


class BoundStates(dict[str, Buffer]):
    """A whole model's states by name, each bound to its input and to the outputs that update it."""

    def __init__(self, session: Any, binding: Any, interface: Interface, context: int) -> None:
        self._arrays: list[tuple[Buffer, np.ndarray]] = []
        described = ports(session.get_inputs())
        for state in interface.states:
            name = interface.name("state_in", state)
            shape = state.tensor_shape(context) if state.shape else _cache_shape(described[name], state.slots(context))
            buffer = self[state.name] = make_buffer(state, context, in_place=True)
            array = buffer.array(Port(shape, described[name].dtype))
            self._arrays.append((buffer, array))
            bind_input(binding, name, array)
            for twin in interface.find("state_out", state):
                bind_output(binding, twin, array)

    def prepare(self, start: int, end: int) -> None:
        for buffer, array in self._arrays:
            buffer.prepare(array, start, end)

    def written(self, end: int) -> None:
        for buffer, _ in self._arrays:
            buffer.written(end)


def bind_factors(session: Any, binding: Any, tensors: Tensors) -> Tensors:
    """Binds an adapter to a whole model, and returns the arrays, which the caller must keep alive."""
    feed = adapter_feed(adapter_ports(session), tensors)
    for name, array in feed.items():
        bind_input(binding, name, array)
    return feed


def _cache_shape(port: Port, slots: int) -> tuple[int, ...]:
    """Returns the shape of a KV cache that a format-1 manifest does not record."""
    _, heads, _, size = port.shape
    return 1, heads, slots, size


class _FlexibleModel:
    """Buffers are allocated once, and bound again only when the token count changes."""

    def __init__(self, session: Any, interface: Interface, context: int) -> None:
        self._session, self._interface = session, interface
        self._binding = session.io_binding()
        self._states = BoundStates(session, self._binding, interface, context)
        self.states: Mapping[str, Resumable] = self._states
        self.position_offset = 0
        self._slots = []
        for port in interface.inputs:
            if port.role == "slot" and isinstance(buffer := self._states[port.state], AppendBuffer):
                self._slots.append((buffer, slot := np.zeros(1, np.int32)))
                bind_input(self._binding, port.name, slot)
        self._offsets = np.arange(context, dtype=np.int32)
        self._ids, self._positions = np.zeros((2, context), np.int32)
        self._first_kept = np.zeros(1, np.int64)
        self._logits = np.zeros(ports(session.get_outputs(), free=1)[interface.main_output].shape, np.float32)
        self._bound = (0, 0)

    def run(self, ids: np.ndarray, start: int, keep: int) -> np.ndarray:
        count, rows = len(ids), max(keep, 1)
        if self._bound != (count, rows):
            self._bind(count, rows)
        self._states.prepare(start, start + count)
        for buffer, slot in self._slots:
            slot[0] = buffer.slot(start)
        self._ids[:count] = ids
        self._positions[:count] = self._offsets[start : start + count] + self.position_offset
        self._session.run_with_iobinding(self._binding)
        self._states.written(start + count)
        return self._logits[rows - keep :]

    def bind_adapter(self, tensors: Tensors) -> None:
        self._factors = bind_factors(self._session, self._binding, tensors)

    def _bind(self, count: int, rows: int) -> None:
        if len(self._logits) != rows:
            self._logits = np.empty((rows, self._logits.shape[1]), np.float32)
        self._first_kept[0] = count - rows
        arrays: dict[str, np.ndarray] = {
            "ids": self._ids[:count],
            "positions": self._positions[:count],
            "first_kept": self._first_kept,
        }
        for port in self._interface.inputs:
            if port.role in arrays:
                bind_input(self._binding, port.name, arrays[port.role])
        bind_output(self._binding, self._interface.main_output, self._logits)
        self._bound = (count, rows)


ENGINE = OnnxEngine
