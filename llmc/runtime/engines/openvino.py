"""Runs OpenVINO graphs on Intel's CPU, GPU and NPU plugins."""

from __future__ import annotations

import logging
import math
import os
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from llmc.bundle.functions import Function
from llmc.bundle.manifest import GraphFile
from llmc.errors import UnsupportedError
from llmc.runtime.adapters import Tensors
from llmc.runtime.arrays import aligned_zeros
from llmc.runtime.engines.base import Engine, FlexibleModel, LoadedGraph, Port
from llmc.runtime.engines.openvino_adapters import add_adapter_products, by_port
from llmc.runtime.engines.openvino_functions import FunctionLoader, Request, RequestChain
from llmc.runtime.engines.openvino_import import import_without_telemetry
from llmc.runtime.engines.openvino_paged import PagedModel, page_attention
from llmc.runtime.engines.openvino_stateful import StatefulModel

log = logging.getLogger("llmc")
openvino = import_without_telemetry("openvino")

EMULATE_NPU = "LLMC_EMULATE_NPU"
_NPU_ON_CPU = "npu-on-cpu"  # the emulated NPU as a device, on which an export checks its blobs' graphs
_EMULATION = {"PERFORMANCE_HINT": "LATENCY", "NPU_USE_NPUW": "YES", "NPUW_DEVICES": "CPU"}
_INTEGER_INPUTS = "NPU_COMPILER_DYNAMIC_QUANTIZATION"
_ALL_TILES = ("npu4000", "npu5010")  # the chips on which OpenVINO's own pipeline asks for every tile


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
        if device not in ("npu", _NPU_ON_CPU):
            return RequestChain([Request.whole(self._compile(self._read(graph.file), device))])
        if graph.file in settings["off_npu"] and not graph.compiled:
            return self.load(graph, "cpu")
        prepare = self._on_npu if self._is_real_npu(device) else self._on_emulated_npu
        if not graph.calls:
            return RequestChain([Request.whole(prepare(graph))])
        if device not in self._loaders:
            weights, zeros = self.folder / settings["weights"], partial(self.state_zeros, device=device)
            self._loaders[device] = FunctionLoader(self.target.functions, weights, prepare, zeros)
        step_inputs = [port.name for port in self.interface_of(graph).inputs if port.role != "state_in"]
        return RequestChain([self._loaders[device].request(call) for call in graph.calls], step_inputs)

    def state_zeros(self, port: Port, device: str) -> np.ndarray:
        """On an NPU, returns memory from its driver, any part of which the plugin binds without a copy.

        It copies other memory at every step, unless both the address and the tensor's size are multiples of a page.
        """
        if not self._is_real_npu(device):
            return aligned_zeros(port)
        size = openvino.Shape([math.prod(port.shape) * np.dtype(port.dtype).itemsize])
        try:
            memory = self._core.get_default_context("NPU").create_host_tensor(openvino.Type.u8, size).data
        except RuntimeError:
            log.debug("The driver could not allocate memory.", exc_info=True)
            self._warn_once(
                "The NPU's driver could not allocate memory, so weights or the KV cache may be copied at every step. "
                "Free some memory, or update the driver."
            )
            return aligned_zeros(port)
        memory.fill(0)
        return memory.view(port.dtype).reshape(port.shape)

    def load_flexible(self) -> FlexibleModel:
        model = self._read(self.target.flexible)
        paged = self.target.settings["pageable"] and page_attention(model)
        interface = self.target.interface
        if ranks := self.target.settings.get("adapter_ranks"):
            interface = add_adapter_products(model, interface, ranks)
        return (PagedModel if paged else StatefulModel)(self._compile(model, "cpu"), interface, self.manifest.context)

    def read_adapter(self, path: Path) -> Tensors:
        tensors = super().read_adapter(path)
        return by_port(tensors) if "adapter_ranks" in self.target.settings else tensors

    @cached_property
    def _core(self) -> Any:
        return openvino.Core()

    @cached_property
    def _emulates_npu(self) -> bool:
        return os.environ.get(EMULATE_NPU, "0") not in ("", "0")

    @cached_property
    def _notices(self) -> set[str]:
        return set()

    @cached_property
    def _loaders(self) -> dict[str, FunctionLoader]:
        """Returns the loaders made so far, by device."""
        return {}

    def _is_real_npu(self, device: str) -> bool:
        return device == "npu" and not self._emulates_npu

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

    def _read_source(self, source: GraphFile | Function) -> Any:
        if isinstance(source, Function):
            return self._core.read_model(self.folder / source.file, self.folder / source.constants)
        return self._read(source.file)

    def _compile(self, model: Any, device: str) -> Any:
        return self._core.compile_model(model, device.upper(), self._properties(device))

    def _on_npu(self, source: GraphFile | Function) -> Any:
        """Returns the chip's blob, imported, or the IR compiled now if there is no blob that the driver accepts."""
        if self.manifest.precision == "FP32":
            raise UnsupportedError("Intel's NPU computes in float16, and this bundle is FP32. Export it with -p FP16.")
        chip = f"npu{self._core.get_property('NPU', 'DEVICE_ARCHITECTURE')}"
        reason = f"This bundle has no blobs for this chip (export with --soc {chip} to add them)"
        if chip in source.compiled:
            try:
                return self._core.import_model(openvino.tensor_from_file(self.folder / source.compiled[chip]), "NPU")
            except RuntimeError:
                log.debug("The driver refused %s.", source.compiled[chip], exc_info=True)
                reason = f"The NPU's driver refused this bundle's blobs for {chip} (it may be older than they are)"
        self._warn_once(f"{reason}, so the graphs are compiled now, which can take minutes.")
        properties = self._properties("npu")
        if _INTEGER_INPUTS not in self._core.get_property("NPU", "SUPPORTED_PROPERTIES"):  # an older driver
            properties.pop(_INTEGER_INPUTS, None)
        if chip in _ALL_TILES:
            properties["NPU_TILES"] = self._core.get_property("NPU", "NPU_MAX_TILES")
        return self._core.compile_model(self._read_source(source), "NPU", properties)

    def _on_emulated_npu(self, source: GraphFile | Function) -> Any:
        self._core.set_property("CPU", self._properties("cpu"))
        # A function stays one graph, as on a chip. The plugin's partitioner gives wrong results for some functions.
        whole = {"NPUW_ONLINE_PIPELINE": "NONE"} if isinstance(source, Function) else {}
        return self._core.compile_model(self._read_source(source), "NPU", _EMULATION | whole)


ENGINE = OpenVinoEngine
