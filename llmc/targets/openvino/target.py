"""The `openvino` target."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from llmc.bundle.manifest import GraphFile, TargetEntry
from llmc.compiler.capabilities import Capabilities
from llmc.compiler.ir import Program, Stage
from llmc.compiler.pipeline import Pass
from llmc.inputs.options import ExportOptions
from llmc.inputs.precision import Precision
from llmc.passes.merge_linears import merge_linears
from llmc.targets.base import Build, Checking, Target, graph_name, stage_entry
from llmc.targets.interface import CACHE_TYPES, StateLayout, stage_interfaces, whole_interface
from llmc.targets.openvino import arithmetic, costs, npu
from llmc.targets.openvino.files import GraphWriter, ir_job
from llmc.targets.openvino.options import METHODS, OPTIONS, WEIGHT_FORMAT
from llmc.targets.openvino.stateful_graph import flexible_graph, pageable, stateful_interface
from llmc.targets.openvino.static_graph import static_graph
from llmc.targets.openvino.storage import WeightsFile

FLEXIBLE_FILE, WEIGHTS_FILE = "model.xml", "model.bin"


class OpenVinoTarget(Target):
    name = "openvino"
    own_options = OPTIONS
    own_methods = METHODS
    packages = ("openvino",)
    socs = npu.CHIPS
    cache_precisions = ("fp32", "fp16", "int8")

    def __init__(self, options: ExportOptions) -> None:
        super().__init__(options)
        self._npu = npu.Npu(options, self.chosen_socs) if self.chosen_socs else None

    def capabilities(self) -> Capabilities:
        return self._npu.narrow(arithmetic.CAPABILITIES) if self._npu else arithmetic.CAPABILITIES

    def passes(self) -> list[Pass]:
        usual = [*self.cache_passes(), *super().passes()]
        return self._npu.passes(usual) if self._npu else usual

    def state_layout(self) -> StateLayout:
        # An NPU would convert all of a float32 cache at every step.
        dtype = CACHE_TYPES[self.options.cache_precision or ("fp16" if self._npu else "fp32")]
        return StateLayout(dtype, rings=True, shared=True, hidden_output="hidden_out")

    def checking(self) -> Checking:
        return self._npu.checking(super().checking()) if self._npu else super().checking()

    def tool_versions(self) -> dict[str, str]:
        return {"intel-npu-compiler": self._npu.compiler.version} if self._npu else {}

    def engine_memory(self, stage: Stage) -> int:
        return costs.PLUGIN_MEMORY + costs.stage_memory(stage)

    def build(self, program: Program) -> Build:
        precision = self.options.precision
        masked = arithmetic.MASKED_IN_FLOAT32 if precision == Precision.FP32 else arithmetic.MASKED_IN_FLOAT16
        # A CPU gains from fewer, larger products. An NPU's compiler slows down on them, except at one token.
        merged = program.map_graphs(merge_linears)
        interfaces = stage_interfaces(program, self.state_layout())
        variables = replace(arithmetic.variable_layout(self.options), rings=True, shared=True)
        whole = stateful_interface(whole_interface(program, variables, self.options.shapes), cuts_rows=True)
        graphs: dict[str, GraphWriter] = {
            FLEXIBLE_FILE: partial(flexible_graph, merged, whole, arithmetic.MASKED_IN_FLOAT32)
        }
        stages, off_npu = [], []
        for stage, stacked in zip(program.stages, merged.stages, strict=True):
            names = {shape: f"{graph_name(stage, shape.tokens, shape.cache)}.xml" for shape in stage.shapes}
            listed, interface = [], interfaces[stage.name]
            for shape, name in names.items():
                plain = partial(static_graph, stage, shape, interface, masked)
                graphs[name] = npu.npu_graph(stage, stacked, shape, interface) if self._npu else plain
                blobs = self._npu.blobs(stage, shape) if self._npu else {}
                compiled = {chip: self.path(blob) for chip, blob in blobs.items()}
                listed.append(GraphFile(shape.tokens, shape.cache, self.path(name), compiled=compiled))
            off_npu += [self.path(name) for shape, name in names.items() if shape not in npu.compiled_shapes(stage)]
            stages.append(stage_entry(stage, listed, interface))
        properties = arithmetic.device_properties(self.options, program) | {"npu": npu.PROPERTIES}
        settings = {"weights": self.path(WEIGHTS_FILE), "properties": properties, "pageable": pageable(program)}
        settings |= {"off_npu": off_npu, "float16_checked": bool(self._npu)}
        computes = arithmetic.computes(precision, WEIGHT_FORMAT.of(self.options))
        entry = TargetEntry("openvino", computes, "returned", stages, self.path(FLEXIBLE_FILE), settings, whole)
        files = WeightsFile(WEIGHTS_FILE, merged, program)
        written = ir_job(program, files, graphs, arithmetic.runtime_options(self.options, program))
        return Build(entry, [written, *(self._npu.jobs(program, interfaces) if self._npu else [])])
