"""The `openvino-genai` target."""

from __future__ import annotations

from functools import partial
from importlib.util import find_spec
from pathlib import Path

from llmc.compiler.capabilities import Capabilities
from llmc.compiler.ir import Program
from llmc.compiler.pipeline import Pass
from llmc.compiler.structure import crop_positions
from llmc.errors import UnsupportedError
from llmc.inputs.options import ExportOptions
from llmc.passes.staging import AssignCache
from llmc.runtime.manifest import TargetEntry
from llmc.targets.base import Build, Target
from llmc.targets.openvino import arithmetic
from llmc.targets.openvino.files import ir_job
from llmc.targets.openvino.stateful_graph import stateful_graph
from llmc.targets.openvino_genai.text_models import write_generation_config, write_tokenizer

_MODEL_FILE, _WEIGHTS_FILE = "openvino_model.xml", "openvino_model.bin"


class OpenVinoGenAiTarget(Target):
    name = "openvino-genai"
    packages = ("openvino", "openvino-tokenizers")

    def __init__(self, options: ExportOptions) -> None:
        super().__init__(options)
        if not find_spec("openvino_tokenizers"):
            raise UnsupportedError(
                "Target openvino-genai needs the package openvino-tokenizers, which is not installed. "
                'Run `pip install ".[openvino-genai]"` in llmc\'s source folder.'
            )
        self.context = max(shape.cache for shape in options.shapes)

    def capabilities(self) -> Capabilities:
        return arithmetic.CAPABILITIES

    def passes(self) -> list[Pass]:
        return [AssignCache()]

    def build(self, program: Program) -> Build:
        precision = self.options.precision
        program = program.rewrite(crop_positions(self.context))
        # The pipeline cuts the head's rows itself, where it finds a matrix product at the graph's end.
        graph = partial(stateful_graph, program, arithmetic.MASKED_IN_FLOAT16, cut_rows=False)
        settings = {"weights": self.path(_WEIGHTS_FILE), "properties": arithmetic.device_properties(precision)}
        entry = TargetEntry("openvino", arithmetic.computes(precision), "state", [], self.path(_MODEL_FILE), settings)
        job = ir_job(program, _WEIGHTS_FILE, {_MODEL_FILE: graph}, arithmetic.runtime_options(precision))
        return Build(entry, [job])

    def finish(self, bundle: Path) -> None:
        write_generation_config(bundle, bundle / self.name, self.context)
        write_tokenizer(bundle, bundle / self.name)
