"""The `executorch-llm` target."""

from __future__ import annotations

from functools import partial
from pathlib import Path

from llmc.bundle.manifest import TargetEntry
from llmc.bundle.ports import Interface, PortEntry
from llmc.compiler.capabilities import Capabilities
from llmc.compiler.ir import Node, Program, Stage
from llmc.compiler.pipeline import Pass
from llmc.compiler.structure import crop_positions
from llmc.compiler.weights import QuantizedWeight
from llmc.inputs.options import ExportOptions
from llmc.inputs.precision import Precision
from llmc.passes.staging import AssignCache
from llmc.shapes import flexible_limits
from llmc.targets.base import WHOLE_TOKEN, Build, Checking, Job, Target
from llmc.targets.executorch_llm import costs
from llmc.targets.executorch_llm.forward import RULES
from llmc.targets.executorch_llm.model_file import MODEL_FILE, add_token_ids, write_model
from llmc.targets.executorch_llm.text import token_id_methods, tokenizer_files, write_tokenizer
from llmc.targets.interface import StateLayout, whole_interface


class ExecuTorchLlmTarget(Target):
    name = "executorch-llm"
    precisions = (Precision.A8W4, Precision.A8W8, Precision.FP16, Precision.FP32)
    packages = ("executorch",)
    copies_text_files = True
    cache_precisions = ("fp32",)
    attends_whole_cache = False

    def __init__(self, options: ExportOptions) -> None:
        super().__init__(options)
        self.require_packages(extra="executorch")
        self.limits = flexible_limits(options.shapes)

    @property
    def computes(self) -> str:
        precision = self.options.precision
        if precision.quantized:
            products = "matrix products take int8, scaled on the fly per token"
            return f"int{precision.weight_bits} weights; {products}; the rest is float32"
        return "float16 weights, widened to float32" if precision == Precision.FP16 else "float32"

    def capabilities(self) -> Capabilities:
        """It has no optional feature. The attention kernel has no sinks or ALiBi, and the runner no LongRoPE switch."""
        return Capabilities(
            ops=frozenset({"input", *RULES}),
            groups={4: (64, 32, 128, 256, None), 8: (None,)},
            signed_scales=False,
            bfloat16_scales=True,
            short_groups=False,
        )

    def objection(self, node: Node) -> str | None:
        if node.op == "attention" and node.attrs["softcap"]:
            return "the runner's attention kernel cannot soft-cap scores; -t executorch can"
        if node.op == "attention" and node.inputs[1].shape != node.inputs[2].shape:
            return "the runner's attention kernel needs keys and values of one head size; -t executorch does not"
        if node.op == "linear" and isinstance(node.weight, QuantizedWeight) and not self.options.precision.quantized:
            return "XNNPACK takes integer weights only with 8-bit activations, as in A8W8"
        return None

    def state_layout(self) -> StateLayout:
        return StateLayout("float32", shared=True)

    def passes(self) -> list[Pass]:
        return [AssignCache(shared=True)]

    def build(self, program: Program) -> Build:
        program = self._cropped(program)
        states = whole_interface(program, self.state_layout(), self.options.shapes).states
        inputs = [PortEntry("tokens", "ids"), PortEntry("start_pos", "positions")]
        interface = Interface(inputs, [PortEntry("logits", "logits")], states)
        job = Job(
            MODEL_FILE,
            partial(write_model, program.graph, self.limits),
            makes=(MODEL_FILE,),
            memory=costs.writing_memory(program.graph),
            size=costs.file_bytes(program.graph, self.limits),
            stored=costs.stored_bytes(program.graph),
            work=costs.writing_seconds(program.graph),
        )
        entry = TargetEntry("executorch_llm", self.computes, "state", [], self.path(MODEL_FILE), interface=interface)
        return Build(entry, [job])

    def complete(self, program: Program, build: Build, bundle: Path) -> Build:
        methods = token_id_methods(bundle, program.graph.output.size)
        add_token_ids(self._cropped(program).graph, self.limits, bundle / self.name, methods)
        write_tokenizer(bundle, bundle / self.name)
        return super().complete(program, build, bundle)

    def text_bytes(self, text_folder: Path) -> int:
        return sum(file.stat().st_size for file in tokenizer_files(text_folder))

    def checking(self) -> Checking:
        return Checking(0.15, int8_block=WHOLE_TOKEN) if self.options.precision.quantized else Checking(0.001)

    def engine_memory(self, stage: Stage) -> int:
        return costs.running_memory(stage.graph, self.limits)

    def _cropped(self, program: Program) -> Program:
        return program.rewrite(crop_positions(self.limits.cache))
