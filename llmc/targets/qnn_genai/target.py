"""The `qnn-genai` target."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from llmc.bundle.manifest import TargetEntry
from llmc.bundle.ports import Interface, PortEntry
from llmc.compiler.capabilities import Capabilities
from llmc.compiler.ir import Program
from llmc.errors import InputError
from llmc.inputs.options import ExportOptions
from llmc.runtime.engines.qnn_support import FINALIZATION_MODE, PERFORMANCE_MODE, provider_options
from llmc.targets.base import Build, Checking, Job
from llmc.targets.interface import ATTENTION_FEATURES, StateLayout
from llmc.targets.onnx_genai.config import SEARCH_KEYS, tokenizer_trial_memory, write_config
from llmc.targets.qnn.target import QnnTarget
from llmc.targets.qnn_genai.limits import check_stages, prompt_shape
from llmc.targets.qnn_genai.pipeline import connecting_graphs, describe_pipeline

# The runtime counts a prompt's padding towards both lengths, so the model's own values would not mean the same.
_SEARCH_KEYS = tuple(key for key in SEARCH_KEYS if key not in ("min_length", "max_length"))


class QnnGenAiTarget(QnnTarget):
    name = "qnn-genai"
    copies_text_files = True
    one_cache_size = True
    engine = "qnn_genai"
    keys_shaped_as_values = True

    def __init__(self, options: ExportOptions) -> None:
        self.prompt = prompt_shape(options)
        super().__init__(options)
        if len(self.chosen_socs) > 1:
            raise InputError(
                "A qnn-genai folder is for one chip, because onnxruntime-genai does not choose between binaries. "
                f"Export once for each of {', '.join(self.chosen_socs)}, or leave out --soc."
            )

    def capabilities(self) -> Capabilities:
        """Excludes LongRoPE: the KV cache must be recomputed at its switch, and the stock runtime does not do that."""
        usual = super().capabilities()
        ops = usual.ops - {"causal_conv", "linear_attention"}  # its pipeline carries no recurrent state
        return replace(usual, ops=ops, features=ATTENTION_FEATURES - {"position_switch"})

    def state_layout(self) -> StateLayout:
        """Turns off rings, because the stock runtime allocates every KV cache at one length."""
        return replace(super().state_layout(), rings=False)

    def interfaces(self, program: Program) -> dict[str, Interface]:
        """Names each head slice's output after its stage, because the pipeline passes values by name."""
        interfaces = super().interfaces(program)
        for head in program.with_role("head"):
            logits = PortEntry(f"{head.name}_logits", "logits")
            interfaces[head.name] = replace(interfaces[head.name], outputs=[logits, *interfaces[head.name].outputs[1:]])
        return interfaces

    def build(self, program: Program) -> Build:
        check_stages(program)
        build = super().build(program)
        graphs = connecting_graphs(program, build.entry, self.prompt.cache)
        files = {name: graph.model.SerializeToString(deterministic=True) for name, graph in graphs.items()}
        config_bytes = len(json.dumps({"model": self._model(program, build.entry)}, indent=1))
        write = Job(
            "pipeline graphs",
            partial(_write_files, files),
            tuple(files),
            memory=tokenizer_trial_memory(program.vocabulary),
            size=sum(map(len, files.values())) + config_bytes,
            work=0.1,
        )
        return replace(build, jobs=[*build.jobs, write])

    def complete(self, program: Program, build: Build, bundle: Path) -> Build:
        write_config(bundle, bundle / self.name, self._model(program, build.entry), _SEARCH_KEYS)
        return super().complete(program, build, bundle)

    def checking(self) -> Checking:
        checking = super().checking()
        return replace(checking, note=f"{checking.note} llmc ran the stages one by one, without onnxruntime-genai.")

    def _model(self, program: Program, entry: TargetEntry) -> dict[str, Any]:
        options = {
            "backend_type": "htp",
            **provider_options(next(iter(self.chosen_socs), None)),
            PERFORMANCE_MODE: entry.settings["performance"],
            FINALIZATION_MODE: self.finalization,
        }
        return describe_pipeline(program, entry, self.prompt, options)


def _write_files(files: Mapping[str, bytes], folder: Path) -> None:
    for name, content in files.items():
        (folder / name).write_bytes(content)
