"""The `openvino` target."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from llmc.bundle.manifest import GraphFile, StageEntry, TargetEntry
from llmc.compiler.capabilities import Capabilities
from llmc.compiler.ir import Program, Stage
from llmc.compiler.pipeline import Pass
from llmc.inputs.options import ExportOptions
from llmc.inputs.precision import Precision
from llmc.passes.half_safety import HalfSafety
from llmc.passes.merge_linears import merge_linears
from llmc.targets.adapter_files import with_adapter_files
from llmc.targets.base import Build, Checking, Target, graph_name, stage_entry
from llmc.targets.interface import CACHE_TYPES, StateLayout, stage_interfaces, whole_interface
from llmc.targets.openvino import arithmetic, costs
from llmc.targets.openvino.files import GraphWriter, ir_job
from llmc.targets.openvino.npu.blobs import blob_jobs, function_entries, graphs_job
from llmc.targets.openvino.npu.chips import CHIPS, Npu
from llmc.targets.openvino.npu.compiler import PROPERTIES
from llmc.targets.openvino.npu.folding import Folding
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
    socs = CHIPS
    cache_precisions = ("fp32", "fp16", "int8")

    def __init__(self, options: ExportOptions) -> None:
        super().__init__(options)
        self._npu = Npu(options, self.chosen_socs) if self.chosen_socs else None

    def capabilities(self) -> Capabilities:
        return self._npu.narrow(arithmetic.CAPABILITIES) if self._npu else arithmetic.CAPABILITIES

    def passes(self) -> list[Pass]:
        usual = [*self.cache_passes(), *super().passes()]
        return [HalfSafety(uniform=True), *usual] if self._npu else usual

    def state_layout(self) -> StateLayout:
        # At every step, an NPU would convert all of a float32 cache, and transpose all values that are not stored so.
        dtype = CACHE_TYPES[self.options.cache_precision or ("fp16" if self._npu else "fp32")]
        return StateLayout(
            dtype, rings=True, shared=True, transposed_values=bool(self._npu), hidden_output="hidden_out"
        )

    def checking_for(self, program: Program, build: Build) -> Checking:
        return self._npu.checking(self.checking(), program, build.entry) if self._npu else self.checking()

    def tool_versions(self) -> dict[str, str]:
        return {"intel-npu-compiler": self._npu.compiler.version} if self._npu else {}

    def engine_memory(self, stage: Stage) -> int:
        return self.device_memory(stage) + (self._npu.emulation_memory(stage) if self._npu else 0)

    def device_memory(self, stage: Stage) -> int:
        return costs.PLUGIN_MEMORY + costs.stage_memory(stage)

    def build(self, program: Program) -> Build:
        precision = self.options.precision
        masked = arithmetic.MASKED_IN_FLOAT32 if precision == Precision.FP32 else arithmetic.MASKED_IN_FLOAT16
        # The flexible graph stacks matrices that share an input, because a CPU gains from fewer, larger products.
        merged = program.map_graphs(merge_linears)
        interfaces = stage_interfaces(program, self.state_layout())
        variables = replace(arithmetic.variable_layout(self.options), rings=True, shared=True)
        whole = stateful_interface(whole_interface(program, variables, self.options.shapes), cuts_rows=True)
        graphs: dict[str, GraphWriter] = {
            FLEXIBLE_FILE: partial(flexible_graph, merged, whole, arithmetic.MASKED_IN_FLOAT32)
        }
        files = WeightsFile(WEIGHTS_FILE, merged, program)
        folding = Folding(program, interfaces, files) if self._npu else None
        stages = []
        for stage in program.stages:
            listed, interface = [], interfaces[stage.name]
            for shape in stage.shapes:
                name = f"{graph_name(stage, shape.tokens, shape.cache)}.xml"
                graphs[name] = partial(static_graph, stage, shape, interface, masked)
                calls = folding.calls.get((stage.name, shape), []) if folding else []
                listed.append(GraphFile(shape.tokens, shape.cache, self.path(name), calls=calls))
            stages.append(stage_entry(stage, listed, interface))
        off_npu = [graph.file for stage in stages for graph in stage.graphs if _stays_on_cpu(stage, graph)]
        properties = arithmetic.device_properties(self.options, program) | {"npu": PROPERTIES}
        settings = {"weights": self.path(WEIGHTS_FILE), "properties": properties, "pageable": pageable(program)}
        settings |= {"off_npu": off_npu, "float16_checked": bool(self._npu)}
        computes = arithmetic.computes(precision, WEIGHT_FORMAT.of(self.options))
        entry = TargetEntry("openvino", computes, "returned", stages, self.path(FLEXIBLE_FILE), settings, whole)
        jobs = [ir_job(program, files, graphs, arithmetic.runtime_options(self.options, program))]
        if self._npu and folding:
            entry = replace(entry, functions=function_entries(folding, self._npu.chips, self.path))
            jobs += [graphs_job(folding), *blob_jobs(folding, self._npu.chips, self._npu.compiler)]
        return with_adapter_files(Build(entry, jobs), self, program)


def _stays_on_cpu(stage: StageEntry, graph: GraphFile) -> bool:
    """Returns whether `--device npu` leaves a graph on the CPU.

    Compiled whole, the embedding's table would become float16, and each shape of the head would hold its weights again.
    """
    return not graph.calls and (stage.role == "embedding" or (stage.role == "head" and graph.tokens > 1))
