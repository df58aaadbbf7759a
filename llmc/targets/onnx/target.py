"""The `onnx` target."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import ClassVar

from llmc.bundle.manifest import GraphFile, TargetEntry
from llmc.compiler.capabilities import Capabilities
from llmc.compiler.ir import Program, Stage
from llmc.compiler.pipeline import Pass
from llmc.compiler.structure import matrix_nodes
from llmc.compiler.weights import QuantizedWeight
from llmc.inputs.options import ExportOptions
from llmc.inputs.precision import Precision
from llmc.passes.half_safety import HalfSafety
from llmc.passes.interleave_gates import InterleaveGates
from llmc.passes.merge_linears import MergeLinears
from llmc.targets.adapter_files import with_adapter_files
from llmc.targets.base import Build, Checking, Job, Target, graph_name, stage_entry
from llmc.targets.interface import ATTENTION_FEATURES, CACHE_TYPES, StateLayout, stage_interfaces, whole_interface
from llmc.targets.onnx import costs, cuda
from llmc.targets.onnx.attention import head_size
from llmc.targets.onnx.builder import OnnxBuilder
from llmc.targets.onnx.experts import fits_kernel
from llmc.targets.onnx.graphs import flexible_graph, static_graph
from llmc.targets.onnx.rules import RULES
from llmc.targets.onnx.storage import ENCODING, block_size
from llmc.targets.weight_files import WeightFiles

_FLEXIBLE = "model.onnx"


class OnnxTarget(Target):
    name = "onnx"
    packages = ("onnx", "onnxruntime")
    cache_precisions = ("fp32", "fp16", "int8")
    attends_whole_cache = False
    socs: ClassVar[tuple[str, ...]] = (cuda.CHIP,)

    def __init__(self, options: ExportOptions) -> None:
        super().__init__(options)
        self.for_cuda = cuda.CHIP in self.chosen_socs
        if self.for_cuda:
            cuda.check_options(options)

    @property
    def int8_activations(self) -> bool:
        return self.options.precision.activation_bits == 8

    @property
    def computes(self) -> str:
        precision = self.options.precision
        if self.for_cuda:
            return cuda.computes(precision)
        if precision.quantized:
            products = "int8, scaled on the fly per block" if self.int8_activations else "float32"
            return f"int{precision.weight_bits} weights; matrix products take {products}; the rest is float32"
        return "float16 weights, widened at load; float32 arithmetic" if precision == Precision.FP16 else "float32"

    def capabilities(self) -> Capabilities:
        groups = {4: (64, 32, 128, 256, 16, None), 8: (None, 128, 64, 32, 16)}
        features = ATTENTION_FEATURES | {"channel_decay", "adapters"}
        usual = Capabilities(ops=frozenset({"input", *RULES}), groups=groups, features=features, zero_points=True)
        return cuda.narrow(usual) if self.for_cuda else usual

    def state_layout(self) -> StateLayout:
        dtype = CACHE_TYPES[self.options.cache_precision or ("fp16" if self.for_cuda else "fp32")]
        rings = not self.for_cuda  # the runtime shifts a ring in host memory
        return StateLayout(dtype, in_place=True, rings=rings, shared=True, size=head_size, hidden_output="hidden_out")

    def passes(self) -> list[Pass]:
        safety = [HalfSafety()] if self.for_cuda else []
        return [*safety, *self.cache_passes(), MergeLinears(), InterleaveGates(fits_kernel), *super().passes()]

    def build(self, program: Program) -> Build:
        files = WeightFiles.by_stage(program, ENCODING)
        interfaces = stage_interfaces(program, self.state_layout())
        whole = whole_interface(program, self.state_layout(), self.options.shapes)
        graphs: dict[str, Callable[[], OnnxBuilder]] = {
            _FLEXIBLE: partial(flexible_graph, program, whole, files, self.int8_activations, self.for_cuda)
        }
        stages, size = [], 0
        for stage in program.stages:
            names = {shape: f"{graph_name(stage, shape.tokens, shape.cache)}.onnx" for shape in stage.shapes}
            for shape, name in names.items():
                graphs[name] = partial(
                    static_graph, stage, shape, interfaces[stage.name], files, self.int8_activations, self.for_cuda
                )
            listed = [GraphFile(shape.tokens, shape.cache, self.path(name)) for shape, name in names.items()]
            stages.append(stage_entry(stage, listed, interfaces[stage.name]))
            size += costs.graph_bytes(stage, self.int8_activations or self.for_cuda) * (len(names) + 1)
        entry = TargetEntry("onnx", self.computes, "in_place", stages, self.path(_FLEXIBLE), interface=whole)
        write = Job("graphs", partial(write_graphs, graphs), tuple(graphs), size=size, work=0.2)
        return with_adapter_files(Build(entry, [write, *files.jobs()]), self, program)

    def checking(self) -> Checking:
        if self.for_cuda:
            return cuda.CHECKING
        return Checking(0.05, int8_block=128) if self.int8_activations else Checking(0.001)

    def checking_for(self, program: Program, build: Build) -> Checking:
        """The kernels round activations in the weights' own blocks, and a sensitive token's error depends on which."""
        checking, weights = self.checking(), (node.weight for node in matrix_nodes(program))
        blocks = Counter(block_size(weight) for weight in weights if isinstance(weight, QuantizedWeight))
        return replace(checking, int8_block=blocks.most_common(1)[0][0]) if checking.int8_block and blocks else checking

    def engine_memory(self, stage: Stage) -> int:
        return costs.engine_memory(stage)


def write_graphs(graphs: Mapping[str, Callable[[], OnnxBuilder]], folder: Path) -> None:
    for name, make in graphs.items():
        make().save(folder / name)
