"""The `openvino` target."""

from __future__ import annotations

from functools import partial

from llmc.compiler.capabilities import Capabilities
from llmc.compiler.ir import Program
from llmc.inputs.precision import Precision
from llmc.passes.merge_linears import merge_linears
from llmc.runtime.manifest import GraphFile, TargetEntry
from llmc.targets.base import Build, Target, graph_name, stage_entry
from llmc.targets.openvino import arithmetic
from llmc.targets.openvino.files import GraphWriter, ir_job
from llmc.targets.openvino.stateful_graph import flexible_graph, pageable
from llmc.targets.openvino.static_graph import static_graph
from llmc.targets.openvino.storage import WeightsFile

FLEXIBLE_FILE, WEIGHTS_FILE = "model.xml", "model.bin"


class OpenVinoTarget(Target):
    name = "openvino"
    packages = ("openvino",)

    def capabilities(self) -> Capabilities:
        return arithmetic.CAPABILITIES

    def build(self, program: Program) -> Build:
        precision = self.options.precision
        masked = arithmetic.MASKED_IN_FLOAT32 if precision == Precision.FP32 else arithmetic.MASKED_IN_FLOAT16
        # A CPU gains from fewer, larger products. An NPU's compiler slows down on them, so the static graphs stay.
        merged = program.map_graphs(merge_linears)
        graphs: dict[str, GraphWriter] = {FLEXIBLE_FILE: partial(flexible_graph, merged, arithmetic.MASKED_IN_FLOAT32)}
        stages = []
        for stage in program.stages:
            names = {shape: f"{graph_name(stage, shape.tokens, shape.cache)}.xml" for shape in stage.shapes}
            graphs |= {name: partial(static_graph, stage, shape, masked) for shape, name in names.items()}
            listed = [GraphFile(shape.tokens, shape.cache, self.path(name)) for shape, name in names.items()]
            stages.append(stage_entry(stage, listed))
        properties = arithmetic.device_properties(precision, program)
        settings = {"weights": self.path(WEIGHTS_FILE), "properties": properties, "pageable": pageable(program)}
        computes = arithmetic.computes(precision)
        entry = TargetEntry("openvino", computes, "returned", stages, self.path(FLEXIBLE_FILE), settings)
        files = WeightsFile(WEIGHTS_FILE, merged, program)
        return Build(entry, [ir_job(program, files, graphs, arithmetic.runtime_options(precision, program))])
