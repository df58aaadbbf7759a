"""Qualcomm's NPU or its emulator, through ONNX Runtime. The same integer graphs also run on the CPU."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable, Mapping
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import numpy as np

from llmc.bundle.manifest import GraphFile, Manifest, TargetEntry
from llmc.errors import InputError, UnsupportedError
from llmc.runtime.engines.base import Engine, LoadedGraph, Port
from llmc.runtime.engines.ort_support import bind_input, onnxruntime, ports, session_options
from llmc.runtime.engines.qnn_chip import CHIP_VARIABLE, present_chip
from llmc.runtime.engines.qnn_memory import SharedMemory, shared_memory
from llmc.runtime.engines.qnn_support import (
    CHIPS,
    FINALIZATION_MODE,
    PACKAGE,
    PERFORMANCE_MODE,
    SHARED_MEMORY,
    is_emulated,
    npu_device,
    open_on_npu,
)
from llmc.runtime.qnn_modes import PERFORMANCE_MODES

log = logging.getLogger("llmc")

PERFORMANCE_VARIABLE, SHARING_VARIABLE = "LLMC_QNN_PERFORMANCE", "LLMC_QNN_SHARED_BUFFERS"
_EMULATED_CHIP = "sm8650"  # where the bundle names none
_QUIET = onnxruntime.RunOptions()
_QUIET.log_severity_level = 4  # fatal errors only
_KEEP_PORTABLE = "`llmc pack --keep-portable` keeps the graphs that run without the binaries."


class QnnEngine(Engine):
    def __init__(self, folder: Path, manifest: Manifest, target: TargetEntry, threads: int | None) -> None:
        super().__init__(folder, manifest, target, threads)
        self._stages = {graph.file: stage for stage in target.stages for graph in stage.graphs}
        self._said: set[str] = set()
        try:
            self._installed: str | None = version(PACKAGE)
        except PackageNotFoundError:
            self._installed = None

    def devices(self) -> dict[str, str]:
        cpu = "ONNX Runtime's CPU kernels, rounding as the NPU does"
        if not self._installed or npu_device() is None:
            lack = "this machine has no Qualcomm NPU" if self._installed else f"the npu needs `pip install {PACKAGE}`"
            if not self.target.portable:
                raise UnsupportedError(f"This bundle runs on the NPU alone, and {lack}. {_KEEP_PORTABLE}")
            return {"cpu": cpu if self._installed else f"{cpu}; {lack}"}
        emulator = "Qualcomm's Hexagon emulator, as this machine has no such chip; it is far slower than one"
        npu = {"npu": emulator if is_emulated() else "Qualcomm's Hexagon NPU"}
        return {"cpu": cpu} | npu if self.target.portable else npu

    def load(self, graph: GraphFile, device: str) -> LoadedGraph:
        if device == "cpu" or self._stages[graph.file].role == "embedding":
            return _Graph(self._on_cpu(graph))
        session, memory = self._on_emulator(graph) if is_emulated() else self._on_chip(graph), self._shared_memory()
        return _SharingGraph(session, memory, self._say) if memory and graph.cache else _Graph(session)

    def state_zeros(self, port: Port, device: str) -> np.ndarray:
        if device == "npu" and (memory := self._shared_memory()):
            try:
                return memory.zeros(port)
            except Exception as error:
                log.debug("Allocating shared memory failed: %s", error)
                self._say(
                    "The memory that is shared with the NPU is full, so part of the KV cache is copied at every step."
                )
        return super().state_zeros(port, device)

    def _shared_memory(self) -> SharedMemory | None:
        """Returns the KV cache's allocator. Several cache sizes get none: the driver registers a buffer in one size."""
        wanted = _setting(SHARING_VARIABLE, ("0", "1")) or ("0" if is_emulated() else "1")
        if wanted == "0" or len({shape.cache for shape in self.manifest.static_shapes}) > 1:
            return None
        if (memory := shared_memory()) is None:
            self._say("The NPU's driver shares no memory (--debug shows why), so the KV cache is copied at every step.")
        return memory

    def _tuning(self) -> dict[str, str]:
        """Returns the provider options for speed. Older bundles record none."""
        settings = self.target.settings
        return {
            PERFORMANCE_MODE: _setting(PERFORMANCE_VARIABLE, PERFORMANCE_MODES) or settings.get("performance", "burst"),
            FINALIZATION_MODE: settings.get("finalization", "0"),
            **(SHARED_MEMORY if self._shared_memory() else {}),
        }

    def _on_cpu(self, graph: GraphFile) -> Any:
        options = session_options(self.threads)
        options.add_session_config_entry("session.force_spinning_stop", "1")
        return onnxruntime.InferenceSession(str(self.folder / graph.file), options, providers=["CPUExecutionProvider"])

    def _on_emulator(self, graph: GraphFile) -> Any:
        """Returns a session on the emulator. A binary that it cannot load crashes it, so only safe ones are tried."""
        chip = next((chip for chip in graph.compiled if chip in CHIPS), None)
        if chip is None:
            return self._compile(graph, _EMULATED_CHIP, "This bundle has no compiled binaries")
        if self._is_shared(graph):
            return self._compile(graph, chip, "The emulator cannot load binaries that share weights between shapes")
        if self._installed != self.target.settings.get("compiler"):
            return self._compile(graph, chip, f"The binaries are from another version of {PACKAGE}")
        self._say(f"Running the binaries for {chip}.")
        return open_on_npu(self.folder / graph.compiled[chip], chip, self.threads, {}, self._tuning())

    def _on_chip(self, graph: GraphFile) -> Any:
        """Returns a session on the NPU, from this chip's own binary, or else from the portable graph."""
        chip, made_for = present_chip(), ", ".join(graph.compiled)
        if not made_for:
            return self._compile(graph, None, "This bundle has no compiled binaries")
        if chip is None:
            reason = f"The binaries are for {made_for}, and this chip is not known to be one ({CHIP_VARIABLE} names it)"
            return self._compile(graph, None, reason)
        if chip not in graph.compiled:
            return self._compile(graph, None, f"The binaries are for {made_for}, and this chip is {chip}")
        entries, tuning = {"share_ep_contexts": "1"} if self._is_shared(graph) else {}, self._tuning()
        try:
            session = open_on_npu(self.folder / graph.compiled[chip], None, self.threads, entries, tuning)
        except Exception as error:
            log.debug("The NPU refused %s: %s", graph.compiled[chip], error)
            return self._compile(graph, None, f"The driver refused the binaries for {chip} (--debug shows why)")
        self._say(f"Running the binaries for {chip}.")
        return session

    def _compile(self, graph: GraphFile, chip: str | None, reason: str) -> Any:
        if not graph.portable:
            raise UnsupportedError(f"{reason}. This bundle has no portable graphs to compile instead. {_KEEP_PORTABLE}")
        self._say(f"{reason}, so the portable graphs are compiled as they load{f', for {chip}' if chip else ''}.")
        return open_on_npu(self.folder / graph.file, chip, self.threads, {}, self._tuning())

    def _is_shared(self, graph: GraphFile) -> bool:
        return self._stages[graph.file].name in self.target.settings.get("shared_stages", ())

    def _say(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            log.info("%s", message)


def _setting(variable: str, choices: tuple[str, ...]) -> str:
    """Returns an environment variable's value, or "" if it is not set."""
    value = os.environ.get(variable, "").strip().lower()
    if value and value not in choices:
        raise InputError(f"{variable} is {value!r}. Set it to one of {', '.join(choices)}, or unset it.")
    return value


class _Graph:
    def __init__(self, session: Any) -> None:
        self.inputs: Mapping[str, Port] = ports(session.get_inputs())
        self._session = session
        self._outputs = [output.name for output in session.get_outputs()]

    def run(self, feed: Mapping[str, np.ndarray]) -> Mapping[str, np.ndarray]:
        return dict(zip(self._outputs, self._session.run(None, dict(feed)), strict=True))


class _SharingGraph(_Graph):
    """A graph that reads its KV cache from shared memory, and falls back to plain buffers if the driver refuses."""

    def __init__(self, session: Any, memory: SharedMemory, say: Callable[[str], None]) -> None:
        super().__init__(session)
        self._memory, self._say = memory, say
        self._refused = False

    def run(self, feed: Mapping[str, np.ndarray]) -> Mapping[str, np.ndarray]:
        if self._refused:
            return super().run(feed)
        binding = self._session.io_binding()
        for name, array in feed.items():
            (self._memory.bind_input if self._memory.holds(array) else bind_input)(binding, name, array)
        for name in self._outputs:
            binding.bind_output(name)
        try:
            self._session.run_with_iobinding(binding, _QUIET)
        except RuntimeError as error:
            log.debug("A step with shared memory failed: %s", error)
            outputs, self._refused = super().run(feed), True
            self._say(
                "The NPU's driver refused shared memory (--debug shows why), so the KV cache is copied at every step."
            )
            return outputs
        return dict(zip(self._outputs, (value.numpy() for value in binding.get_outputs()), strict=True))


ENGINE = QnnEngine
