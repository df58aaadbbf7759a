"""The `openvino-genai` target."""

from __future__ import annotations

import logging
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path

from llmc.bundle.manifest import TargetEntry
from llmc.compiler.capabilities import Capabilities
from llmc.compiler.heap import release_memory
from llmc.compiler.ir import Program, Stage
from llmc.compiler.pipeline import Pass
from llmc.compiler.structure import crop_positions
from llmc.errors import UnsupportedError
from llmc.inputs.options import ExportOptions
from llmc.passes.staging import AssignCache
from llmc.runtime.text import Tokenizer
from llmc.targets.base import Build, Target
from llmc.targets.interface import ATTENTION_FEATURES, StateLayout, whole_interface
from llmc.targets.openvino import arithmetic, costs
from llmc.targets.openvino.files import ir_job
from llmc.targets.openvino.options import METHODS, OPTIONS, WEIGHT_FORMAT
from llmc.targets.openvino.stateful_graph import pageable, stateful_interface
from llmc.targets.openvino.storage import WeightsFile
from llmc.targets.openvino_genai.graph import pipeline_graph
from llmc.targets.openvino_genai.text_models import (
    RUNTIME,
    conversion_memory,
    write_generation_config,
    write_tokenizer,
)
from llmc.targets.stock_text import warn_of_differences

log = logging.getLogger("llmc")

_MODEL_FILE, _WEIGHTS_FILE = "openvino_model.xml", "openvino_model.bin"


class OpenVinoGenAiTarget(Target):
    name = "openvino-genai"
    copies_text_files = True
    cache_precisions = ("fp32", "fp16", "int8")
    attends_whole_cache = False
    own_options = OPTIONS
    own_methods = METHODS
    packages = ("openvino", "openvino-genai", "openvino-tokenizers")

    def __init__(self, options: ExportOptions) -> None:
        super().__init__(options)
        if missing := [name for name in self.packages if not find_spec(name.replace("-", "_"))]:
            raise UnsupportedError(
                f"Target openvino-genai needs the package {missing[0]}, which is not installed. "
                'Run `pip install ".[openvino-genai]"` in llmc\'s source folder.'
            )
        self.context = max(shape.cache for shape in options.shapes)

    def capabilities(self) -> Capabilities:
        """The pipeline would keep its KV cache across LongRoPE's switch, where it must be computed again."""
        return replace(arithmetic.CAPABILITIES, features=ATTENTION_FEATURES - {"position_switch"})

    def state_layout(self) -> StateLayout:
        return arithmetic.variable_layout(self.options)

    def cache_passes(self) -> list[Pass]:
        return []  # the plugin scales an 8-bit cache as it goes

    def passes(self) -> list[Pass]:
        return [AssignCache()]

    def engine_memory(self, stage: Stage) -> int:
        """The model is only ever loaded whole, so the plugin is counted with its layers alone."""
        return costs.stage_memory(stage, float16_factor=2.15) + (costs.PLUGIN_MEMORY if stage.role == "chunk" else 0)

    def build(self, program: Program) -> Build:
        precision = self.options.precision
        program = program.rewrite(crop_positions(self.context))
        properties = arithmetic.device_properties(self.options, program)
        settings = {"weights": self.path(_WEIGHTS_FILE), "properties": properties, "pageable": pageable(program)}
        computes = arithmetic.computes(precision, WEIGHT_FORMAT.of(self.options))
        whole = stateful_interface(whole_interface(program, self.state_layout(), self.options.shapes), cuts_rows=False)
        entry = TargetEntry("openvino", computes, "state", [], self.path(_MODEL_FILE), settings, whole)
        graphs = {_MODEL_FILE: partial(pipeline_graph, program, whole)}
        files = WeightsFile(_WEIGHTS_FILE, program, program)
        job = ir_job(program, files, graphs, arithmetic.runtime_options(self.options, program))
        finishing = conversion_memory(program.graph.output.size)
        return Build(entry, [replace(job, memory=max(job.memory, finishing))])

    def text_bytes(self, text_folder: Path) -> int:
        """The tokenizer and the detokenizer are graphs, each with its own copy of the vocabulary."""
        return 32_000 + int(1.5 * super().text_bytes(text_folder)) if Tokenizer.exists(text_folder) else 0

    def finish(self, bundle: Path) -> None:
        folder = bundle / self.name
        write_generation_config(bundle, folder, self.context)
        log.info(
            "The openvino-genai model holds %d tokens, and LLMPipeline does not check `max_new_tokens` against that. "
            "For longer texts export with a larger cache in --shapes.",
            self.context,
        )
        if Tokenizer.exists(bundle):
            write_tokenizer(bundle, folder)
            release_memory()
            remedy = "Give it a simpler one with `set_chat_template`, or prompts that are already formatted."
            warn_of_differences(bundle, folder, "openvino_genai", RUNTIME, remedy)
