"""The `native` target."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from llmc.bundle.manifest import TargetEntry
from llmc.compiler.adapters import adapter_names
from llmc.compiler.capabilities import Capabilities
from llmc.compiler.ir import Node, Program, Stage
from llmc.compiler.pipeline import Pass
from llmc.compiler.structure import crop_positions, matrix_nodes
from llmc.compiler.weights import Weight
from llmc.inputs.options import ExportOptions
from llmc.inputs.precision import Precision
from llmc.passes.merge_linears import MergeLinears
from llmc.passes.staging import AssignCache
from llmc.runtime.engines.native.library import load_library
from llmc.shapes import flexible_limits
from llmc.targets.base import Build, Checking, Job, Target
from llmc.targets.interface import ATTENTION_FEATURES, CACHE_TYPES, StateLayout, whole_interface
from llmc.targets.native.model_file import MODEL_FILE, ModelFile, Settings, write_model
from llmc.targets.native.rules import RULES
from llmc.targets.tables import large_tables
from llmc.targets.weight_files import writing_memory, writing_seconds
from llmc.units import MIB

_SPAN = 64
_STREAMED_WEIGHTS = 40 * MIB  # the most that the runtime keeps mapped when it streams them


class NativeTarget(Target):
    name = "native"
    cache_precisions = ("fp32", "fp16", "int8")
    attends_whole_cache = False

    def __init__(self, options: ExportOptions) -> None:
        super().__init__(options)
        if options.verify:
            load_library()  # the closing check needs it, so its absence is reported before the work
        self.limits = flexible_limits(options.shapes)

    @property
    def computes(self) -> str:
        precision = self.options.precision
        if precision.quantized:
            products = f"matrix products take {precision.activation_bits}-bit integers, scaled on the fly per block"
            return f"int{precision.weight_bits} weights; {products}; the rest is float32"
        return "float16 weights, widened to float32" if precision == Precision.FP16 else "float32"

    def capabilities(self) -> Capabilities:
        return Capabilities(
            ops=frozenset({"input", *RULES}),
            groups={4: (64, 32, 128, 256, None), 8: (None, 128, 64, 32, 256)},
            features=ATTENTION_FEATURES | {"channel_decay", "adapters"},
            zero_points=True,
        )

    def objection(self, node: Node) -> str | None:
        if node.op != "embedding" and any(item.op == "input" for item in node.inputs):
            return "the runtime takes only token ids, and uses them only to look up rows"
        return None

    def state_layout(self) -> StateLayout:
        default = "fp32" if self.options.precision == Precision.FP32 else "fp16"
        return StateLayout(CACHE_TYPES[self.options.cache_precision or default], in_place=True, rings=True, shared=True)

    def passes(self) -> list[Pass]:
        return [*self.cache_passes(), MergeLinears(), AssignCache(shared=True)]

    def build(self, program: Program) -> Build:
        program, precision = program.rewrite(crop_positions(self.limits.cache)), self.options.precision
        states = whole_interface(program, self.state_layout(), self.options.shapes).states
        planes, factor_bits = 1 if precision.activation_bits == 8 else 2, 32 if precision == Precision.FP32 else 16
        settings = Settings(self.limits.cache, self.limits.tokens, planes, factor_bits, tuple(states))
        file, tables = ModelFile(program.graph, settings), large_tables(program)
        own, stored = set(program.graph.weights), file.storage.stored_bytes()
        rows: dict[Weight | str, int] = {weight: size for weight, size in stored.items() if weight in own}
        job = Job(
            MODEL_FILE,
            partial(write_model, program.graph, settings),
            makes=(MODEL_FILE,),
            memory=writing_memory(stored),
            size=file.size,
            stored=rows,
            work=writing_seconds(sum(weight.size for weight in stored)),
            mapped_tables=[
                {"file": MODEL_FILE, "offset": file.first_weight + item.offset, "size": item.nbytes, "tied": False}
                for item in file.storage.matrices()
                if tables.get(item.weight) is False
            ],
        )
        entry = TargetEntry("native", self.computes, "state", [], self.path(MODEL_FILE))
        interface = replace(entry.interface, states=states)
        adapters = dict.fromkeys(adapter_names(program), entry.flexible)
        return Build(replace(entry, interface=interface, adapters=adapters), [job])

    def checking(self) -> Checking:
        if self.options.precision.activation_bits == 8:
            return Checking(0.05, int8_block=_SPAN)
        return Checking(0.001 if self.options.precision == Precision.FP32 else 0.01)

    def engine_memory(self, stage: Stage) -> int:
        return stage.weight_bytes + self._buffer_bytes(stage)

    def streaming_memory(self, body: Stage) -> int:
        return _STREAMED_WEIGHTS + self._buffer_bytes(body)

    def _buffer_bytes(self, stage: Stage) -> int:
        """About the widest product's result and its input, in floats and rounded, and the residual stream."""
        tokens = max((shape.tokens for shape in stage.shapes), default=0)
        nodes = matrix_nodes(stage.graph)
        widest = max((node.size + node.inputs[0].size for node in nodes), default=0)
        return 4 * tokens * 2 * widest
