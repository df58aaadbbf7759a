"""The `openvino-genai` target."""

from __future__ import annotations

import logging
from dataclasses import replace
from functools import partial
from pathlib import Path

from llmc.bundle.manifest import TargetEntry
from llmc.compiler.adapters import updates_of
from llmc.compiler.capabilities import Capabilities
from llmc.compiler.heap import release_memory
from llmc.compiler.ir import Program, Stage
from llmc.compiler.pipeline import Pass
from llmc.compiler.structure import crop_positions
from llmc.errors import UnsupportedError
from llmc.inputs.options import ExportOptions
from llmc.inputs.precision import Precision
from llmc.passes.half_safety import HalfSafety
from llmc.passes.staging import AssignCache
from llmc.runtime.text import Tokenizer
from llmc.shapes import largest_cache
from llmc.targets.adapter_files import with_adapter_files
from llmc.targets.base import Build, Checking, Target
from llmc.targets.interface import StateLayout, whole_interface
from llmc.targets.openvino import arithmetic, costs
from llmc.targets.openvino.files import ir_job
from llmc.targets.openvino.npu.chips import CHIPS, Npu
from llmc.targets.openvino.options import METHODS, OPTIONS, WEIGHT_FORMAT
from llmc.targets.openvino.stateful_graph import stateful_interface
from llmc.targets.openvino.storage import WeightsFile
from llmc.targets.openvino_genai.adapters import adapter_form
from llmc.targets.openvino_genai.graph import Limit, allows_paging, pipeline_graph
from llmc.targets.openvino_genai.npu_blob import blob_file, blob_job
from llmc.targets.openvino_genai.text_models import (
    RUNTIME,
    conversion_memory,
    stop_tokens,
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
    socs = CHIPS
    own_options = OPTIONS
    own_methods = METHODS
    packages = ("openvino", "openvino-genai", "openvino-tokenizers")

    def __init__(self, options: ExportOptions) -> None:
        super().__init__(options)
        self.require_packages(extra="openvino-genai")
        self.context = largest_cache(options.shapes)
        if self.chosen_socs and options.cache_precision == "int8":
            raise UnsupportedError(
                f"{RUNTIME} keeps its KV cache in float16 on an NPU. Leave out --cache-precision, or use -t openvino."
            )
        self._npu = Npu(options, self.chosen_socs) if self.chosen_socs else None
        self._stop_tokens: list[int] = []
        self._has_tokenizer = True

    def read_text_files(self, folder: Path) -> None:
        self._stop_tokens, self._has_tokenizer = stop_tokens(folder), Tokenizer.exists(folder)

    def capabilities(self) -> Capabilities:
        # The pipeline would keep its KV cache across LongRoPE's switch, where it must be computed again.
        usual = replace(arithmetic.CAPABILITIES, features=arithmetic.CAPABILITIES.features - {"position_switch"})
        if self._npu:  # nothing here can run the NPU pipeline's rewrite of a recurrent state, to check it
            usual = replace(usual, ops=usual.ops - {"causal_conv", "linear_attention"})
        measures_text = self.options.precision != Precision.FP32 and self._has_tokenizer
        return replace(self._npu.narrow(usual) if self._npu else usual, half_activations=measures_text)

    def state_layout(self) -> StateLayout:
        return arithmetic.variable_layout(self.options)

    def cache_passes(self) -> list[Pass]:
        return []  # the plugin computes an int8 cache's scales at run time

    def passes(self) -> list[Pass]:
        """The application picks the device, so even without --soc the model is made safe for a float16 one."""
        safety = HalfSafety(uniform=True, required=bool(self._npu), random_tokens=not self._has_tokenizer)
        return [AssignCache()] if self.options.precision == Precision.FP32 else [safety, AssignCache()]

    def checking(self) -> Checking:
        note = f"The blobs for {', '.join(self.chosen_socs)} were only compiled, not run. The model was run on the CPU."
        return replace(super().checking(), note=note) if self._npu else super().checking()

    def tool_versions(self) -> dict[str, str]:
        return {"intel-npu-compiler": self._npu.compiler.version} if self._npu else {}

    def engine_memory(self, stage: Stage) -> int:
        """The model is always loaded whole, so the plugin's own memory is counted once, with the layers."""
        return costs.stage_memory(stage, float16_factor=2.15) + (costs.PLUGIN_MEMORY if stage.role == "chunk" else 0)

    def build(self, program: Program) -> Build:
        precision = self.options.precision
        program = program.rewrite(crop_positions(self.context))
        properties = arithmetic.device_properties(self.options, program)
        settings = {"weights": self.path(_WEIGHTS_FILE), "properties": properties, "pageable": allows_paging(program)}
        computes = arithmetic.computes(precision, WEIGHT_FORMAT.of(self.options))
        whole = stateful_interface(whole_interface(program, self.state_layout(), self.options.shapes), cuts_rows=False)
        if updates := updates_of(program):  # the pipeline adds their products, so the graph has no ports for them
            whole = replace(whole, inputs=[port for port in whole.inputs if port.role != "adapter"])
            settings["adapter_ranks"] = {update.name: update.largest_rank for update in updates}
        entry = TargetEntry("openvino", computes, "state", [], self.path(_MODEL_FILE), settings, whole)
        graphs = {_MODEL_FILE: partial(pipeline_graph, program, whole, self._limit(program))}
        files = WeightsFile(_WEIGHTS_FILE, program, program)
        job = ir_job(program, files, graphs, arithmetic.runtime_options(self.options, program))
        finishing = conversion_memory(program.graph.output.size)
        jobs = [replace(job, memory=max(job.memory, finishing))]
        if npu := self._npu:
            entry = replace(entry, compiled={chip: self.path(blob_file(chip)) for chip in npu.chips})
            jobs += [
                blob_job(program, self.context, _MODEL_FILE, _WEIGHTS_FILE, chip, npu.compiler) for chip in npu.chips
            ]
        return with_adapter_files(Build(entry, jobs), self, program, adapter_form(program))

    def _limit(self, program: Program) -> Limit | None:
        usable = (token for token in self._stop_tokens if 0 <= token < program.graph.output.size)
        return next((Limit(self.context, token) for token in usable), None)

    def complete(self, program: Program, build: Build, bundle: Path) -> Build:
        if not self._limit(program):
            log.warning(
                "The model has no stop token, so a large `max_new_tokens` takes %s past the context of %d tokens, "
                "where it writes nonsense. Set eos_token_id in the model's generation_config.json.",
                RUNTIME,
                self.context,
            )
        return super().complete(program, build, bundle)

    def text_bytes(self, text_folder: Path) -> int:
        """Returns the size of the tokenizer's and the detokenizer's graphs, which each hold the vocabulary."""
        return 32_000 + int(1.5 * super().text_bytes(text_folder)) if Tokenizer.exists(text_folder) else 0

    def finish(self, bundle: Path) -> None:
        folder = bundle / self.name
        write_generation_config(bundle, folder, self.context)
        log.info("The openvino-genai model holds %d tokens. For longer texts, export with --context.", self.context)
        if Tokenizer.exists(bundle):
            write_tokenizer(bundle, folder)
            release_memory()
            remedy = "Give it a simpler one with `set_chat_template`, or prompts that are already formatted."
            warn_of_differences(bundle, folder, "openvino_genai", RUNTIME, remedy)
