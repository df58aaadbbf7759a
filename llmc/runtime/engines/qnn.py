"""Qualcomm's NPU or its emulator, through ONNX Runtime. The same integer graphs also run on the CPU."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import numpy as np

from llmc.bundle.manifest import GraphFile, Manifest, TargetEntry
from llmc.errors import UnsupportedError
from llmc.runtime.engines.base import Engine, LoadedGraph, Port
from llmc.runtime.engines.ort_support import onnxruntime, ports, session_options
from llmc.runtime.engines.qnn_chip import CHIP_VARIABLE, present_chip
from llmc.runtime.engines.qnn_support import CHIPS, PACKAGE, is_emulated, npu_device, open_on_npu

log = logging.getLogger("llmc")

_EMULATED_CHIP = "sm8650"  # where the bundle names none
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
        return _Graph(self._on_emulator(graph) if is_emulated() else self._on_chip(graph))

    def _on_cpu(self, graph: GraphFile) -> Any:
        options = session_options(self.threads)
        options.add_session_config_entry("session.force_spinning_stop", "1")
        return onnxruntime.InferenceSession(str(self.folder / graph.file), options, providers=["CPUExecutionProvider"])

    def _on_emulator(self, graph: GraphFile) -> Any:
        """A binary that the emulator cannot load kills the process, so only those known to be safe are tried."""
        chip = next((chip for chip in graph.compiled if chip in CHIPS), None)
        if chip is None:
            return self._compile(graph, _EMULATED_CHIP, "This bundle has no compiled binaries")
        if self._is_shared(graph):
            return self._compile(graph, chip, "The emulator cannot load binaries that share weights between shapes")
        if self._installed != self.target.settings.get("compiler"):
            return self._compile(graph, chip, f"The binaries are from another version of {PACKAGE}")
        self._say(f"Running the binaries for {chip}.")
        return open_on_npu(self.folder / graph.compiled[chip], chip, self.threads, {})

    def _on_chip(self, graph: GraphFile) -> Any:
        """Only this chip's own binary is tried. Otherwise the driver compiles the graph, for the chip that it has."""
        chip, made_for = present_chip(), ", ".join(graph.compiled)
        if not made_for:
            return self._compile(graph, None, "This bundle has no compiled binaries")
        if chip is None:
            reason = f"The binaries are for {made_for}, and this chip is not known to be one ({CHIP_VARIABLE} names it)"
            return self._compile(graph, None, reason)
        if chip not in graph.compiled:
            return self._compile(graph, None, f"The binaries are for {made_for}, and this chip is {chip}")
        entries = {"share_ep_contexts": "1"} if self._is_shared(graph) else {}
        try:
            session = open_on_npu(self.folder / graph.compiled[chip], None, self.threads, entries)
        except Exception as error:
            log.debug("The NPU refused %s: %s", graph.compiled[chip], error)
            return self._compile(graph, None, f"The driver refused the binaries for {chip} (--debug shows why)")
        self._say(f"Running the binaries for {chip}.")
        return session

    def _compile(self, graph: GraphFile, chip: str | None, reason: str) -> Any:
        if not graph.portable:
            raise UnsupportedError(f"{reason}. This bundle has no portable graphs to compile instead. {_KEEP_PORTABLE}")
        self._say(f"{reason}, so the portable graphs are compiled as they load{f', for {chip}' if chip else ''}.")
        return open_on_npu(self.folder / graph.file, chip, self.threads, {})

    def _is_shared(self, graph: GraphFile) -> bool:
        return self._stages[graph.file].name in self.target.settings.get("shared_stages", ())

    def _say(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            log.info("%s", message)


class _Graph:
    def __init__(self, session: Any) -> None:
        self.inputs: Mapping[str, Port] = ports(session.get_inputs())
        self._session = session
        self._outputs = [output.name for output in session.get_outputs()]

    def run(self, feed: Mapping[str, np.ndarray]) -> Mapping[str, np.ndarray]:
        return dict(zip(self._outputs, self._session.run(None, dict(feed)), strict=True))


ENGINE = QnnEngine
