"""The `onnx-genai` target."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from pathlib import Path

from llmc.bundle.manifest import TargetEntry
from llmc.compiler.capabilities import Capabilities
from llmc.compiler.ir import Program
from llmc.errors import UnsupportedError
from llmc.shapes import largest_cache
from llmc.targets.adapter_files import with_adapter_files
from llmc.targets.base import Build, Job
from llmc.targets.interface import StateLayout, whole_interface
from llmc.targets.onnx.attention import head_size
from llmc.targets.onnx.costs import graph_bytes
from llmc.targets.onnx.storage import ENCODING
from llmc.targets.onnx.target import OnnxTarget, write_graphs
from llmc.targets.onnx_genai.adapters import ADAPTER_FORM
from llmc.targets.onnx_genai.config import MODEL_FILE, describe_model, tokenizer_trial_memory, write_config
from llmc.targets.onnx_genai.graph import decoder_graph, decoder_interface
from llmc.targets.onnx_genai.options import ALL_LOGITS, OPTIONS
from llmc.targets.weight_files import WeightFiles


class OnnxGenAiTarget(OnnxTarget):
    name = "onnx-genai"
    copies_text_files = True
    socs = ()
    own_options = OPTIONS

    def capabilities(self) -> Capabilities:
        """Excludes LongRoPE: the KV cache must be recomputed at its switch, and the stock runtime does not do that."""
        usual = super().capabilities()
        return replace(usual, features=usual.features - {"position_switch"})

    def state_layout(self) -> StateLayout:
        """Turns off rings and sharing, because the stock runtime allocates a full-length KV cache for each layer."""
        return replace(super().state_layout(), rings=False, shared=False)

    def build(self, program: Program) -> Build:
        layers = program.find("attention")
        caches = {(node.inputs[1].shape[0], head_size(node)): node for node in layers}
        if not caches:
            raise UnsupportedError("onnxruntime-genai needs a KV cache, and this model has no attention. Use -t onnx.")
        if len(caches) != 1:
            raise UnsupportedError(
                "onnxruntime-genai needs one cache shape for all layers, and these differ: "
                f"{', '.join(node.where for node in caches.values())}. Use -t onnx."
            )
        files = WeightFiles.by_stage(program, ENCODING)
        interface = decoder_interface(whole_interface(program, self.state_layout(), self.options.shapes))
        all_logits = ALL_LOGITS.of(self.options)
        graphs = {MODEL_FILE: partial(decoder_graph, program, interface, files, self.int8_activations, all_logits)}
        size = sum(graph_bytes(stage, self.int8_activations) for stage in program.stages)
        finishing = tokenizer_trial_memory(program.vocabulary)
        write = Job("graph", partial(write_graphs, graphs), (MODEL_FILE,), memory=finishing, size=size, work=0.1)
        entry = TargetEntry("onnx_genai", self.computes, "state", [], self.path(MODEL_FILE), interface=interface)
        return with_adapter_files(Build(entry, [write, *files.jobs()]), self, program, ADAPTER_FORM)

    def complete(self, program: Program, build: Build, bundle: Path) -> Build:
        model = describe_model(program, largest_cache(self.options.shapes))
        write_config(bundle, bundle / self.name, model)
        return super().complete(program, build, bundle)
