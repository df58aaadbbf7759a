"""OpenVINO, on Intel's CPU, GPU and NPU plugins."""

from __future__ import annotations

import logging
import os
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np

from llmc.bundle.manifest import GraphFile
from llmc.errors import UnsupportedError
from llmc.runtime.engines.base import Engine, FlexibleModel, LoadedGraph, Port
from llmc.runtime.engines.openvino_import import import_without_telemetry
from llmc.runtime.engines.openvino_paged import PagedModel, page_attention
from llmc.runtime.engines.openvino_stateful import StatefulModel

log = logging.getLogger("llmc")
openvino = import_without_telemetry("openvino")

EMULATE_NPU = "LLMC_EMULATE_NPU"
_NPU_ON_CPU = "npu-on-cpu"  # the emulation as a device, which is how an export checks the graphs of its blobs
_EMULATION = {"NPU_USE_NPUW": "YES", "NPUW_DEVICES": "CPU"}


class OpenVinoEngine(Engine):
    def devices(self) -> dict[str, str]:
        found = {"cpu": "OpenVINO's CPU plugin"}
        for device in ("gpu", "npu"):
            if any(name.startswith(device.upper()) for name in self._core.available_devices):
                found[device] = self._core.get_property(device.upper(), "FULL_DEVICE_NAME")
        if self._emulates_npu:
            found["npu"] = "emulated by the CPU mode of OpenVINO's NPU plugin, which runs the IR and no blob"
        return found

    def load(self, graph: GraphFile, device: str) -> LoadedGraph:
        settings = self.target.settings
        if device in ("gpu", "npu") and not settings["float16_checked"] and self.manifest.precision != "FP32":
            self._warn_once(
                f"The {device.upper()} computes in float16, and this bundle was never checked against its range: "
                "some models give NaN or nonsense there. An export with --soc checks and rescales the model."
            )
        if device in ("npu", _NPU_ON_CPU) and graph.file in settings["off_npu"] and not graph.compiled:
            device = "cpu"
        if device == "npu" and not self._emulates_npu:
            return _StaticGraph(self._on_npu(graph))
        return _StaticGraph(self._compile(self._read(graph.file), device))

    def load_flexible(self) -> FlexibleModel:
        model = self._read(self.target.flexible)
        paged = self.target.settings["pageable"] and page_attention(model)
        return (PagedModel if paged else StatefulModel)(
            self._compile(model, "cpu"), self.target.interface, self.manifest.context
        )

    @cached_property
    def _core(self) -> Any:
        return openvino.Core()

    @cached_property
    def _emulates_npu(self) -> bool:
        return os.environ.get(EMULATE_NPU, "0") not in ("", "0")

    @cached_property
    def _notices(self) -> set[str]:
        return set()

    def _warn_once(self, notice: str) -> None:
        if notice not in self._notices:
            self._notices.add(notice)
            log.warning("%s", notice)

    def _properties(self, device: str) -> dict[str, Any]:
        properties = {"PERFORMANCE_HINT": "LATENCY", **self.target.settings["properties"].get(device, {})}
        if device == "cpu" and self.threads:
            properties["INFERENCE_NUM_THREADS"] = self.threads
        return properties

    def _read(self, file: str) -> Any:
        return self._core.read_model(self.folder / file, self.folder / self.target.settings["weights"])

    def _compile(self, model: Any, device: str) -> Any:
        properties = self._properties(device)
        if device == _NPU_ON_CPU or (device == "npu" and self._emulates_npu):
            self._core.set_property("CPU", self._properties("cpu"))
            device, properties = "npu", {"PERFORMANCE_HINT": "LATENCY", **_EMULATION}
        return self._core.compile_model(model, device.upper(), properties)

    def _on_npu(self, graph: GraphFile) -> Any:
        if self.manifest.precision == "FP32":
            raise UnsupportedError("Intel's NPU computes in float16, and this bundle is FP32. Export it with -p FP16.")
        chip = f"npu{self._core.get_property('NPU', 'DEVICE_ARCHITECTURE')}"
        reason = f"This bundle has no blobs for this chip (export with --soc {chip} to add them)"
        if chip in graph.compiled:
            try:
                return self._core.import_model(openvino.tensor_from_file(self.folder / graph.compiled[chip]), "NPU")
            except RuntimeError:
                log.debug("The driver refused %s.", graph.compiled[chip], exc_info=True)
                reason = f"The NPU's driver refused this bundle's blobs for {chip} (it may be older than they are)"
        self._warn_once(f"{reason}, so the graphs are compiled now, which can take minutes.")
        return self._compile(self._read(graph.file), "npu")


class _StaticGraph:
    """The caller's arrays are the request's tensors, so nothing is copied on a CPU."""

    def __init__(self, compiled: Any) -> None:
        self.inputs: Mapping[str, Port] = {
            port.any_name: Port(tuple(port.shape), port.element_type.to_dtype()) for port in compiled.inputs
        }
        self._request = compiled.create_infer_request()
        self._bound: dict[str, np.ndarray] = {}
        self._outputs = {name: self._request.get_tensor(port).data for port in compiled.outputs for name in port.names}

    def run(self, feed: Mapping[str, np.ndarray]) -> Mapping[str, np.ndarray]:
        for name, array in feed.items():
            if self._bound.get(name) is not array:
                self._bound[name] = array
                self._request.set_tensor(name, openvino.Tensor(array, shared_memory=True))
        self._request.infer(share_outputs=True)
        return self._outputs


ENGINE = OpenVinoEngine
