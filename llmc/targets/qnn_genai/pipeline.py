"""The `model` section of `genai_config.json`: which graphs run for a prompt and for a token, and on which device."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from pathlib import PurePosixPath
from typing import Any

from llmc.bundle.manifest import GraphFile, StageEntry, TargetEntry
from llmc.compiler.ir import Program
from llmc.shapes import Shape
from llmc.targets.onnx.builder import OnnxBuilder
from llmc.targets.qnn_genai import host_graphs
from llmc.targets.qnn_genai.cache_graph import cache_update
from llmc.targets.qnn_genai.host_graphs import (
    IDS,
    LAST_HIDDEN,
    LOGITS,
    PAST_KEYS,
    PAST_VALUES,
    PRESENT_KEYS,
    PRESENT_VALUES,
)

INPUTS_FILE, LAST_TOKEN_FILE, LOGITS_FILE = "inputs.onnx", "last_token.onnx", "logits.onnx"
PROMPT_CACHE_FILE, TOKEN_CACHE_FILE = "cache_prompt.onnx", "cache_token.onnx"
_HIDDEN = "hidden"  # the input of every chunk and head slice

# Optimization is off because the graphs are already in the form that Qualcomm's compiler wants, and because it would
# expand the embedding. One thread is enough for the CPU's stages, and idle ones would spin while the NPU works.
_COMMON_OPTIONS = {"graph_optimization_level": "ORT_DISABLE_ALL", "intra_op_num_threads": 1}
_ON_CPU = {"session_options": {**_COMMON_OPTIONS, "provider_options": []}}


def connecting_graphs(program: Program, entry: TargetEntry, context: int) -> dict[str, OnnxBuilder]:
    """Returns the graphs that the pipeline runs besides the stages, by file name."""
    heads = program.with_role("head")
    interfaces = {stage.name: stage.interface for stage in entry.stages}
    slices = {interfaces[head.name].main_output: head.graph.output.size for head in heads}
    return {
        INPUTS_FILE: host_graphs.step_inputs(list(interfaces.values()), context, program.vocabulary),
        PROMPT_CACHE_FILE: cache_update(list(interfaces.values()), context, for_prompt=True),
        TOKEN_CACHE_FILE: cache_update(list(interfaces.values()), context, for_prompt=False),
        LAST_TOKEN_FILE: host_graphs.last_token(_HIDDEN, heads[0].graph.input.size),
        LOGITS_FILE: host_graphs.joined_logits(slices),
    }


def describe_pipeline(
    program: Program, entry: TargetEntry, prompt: Shape, provider_options: Mapping[str, str]
) -> dict[str, Any]:
    layers = program.find("attention")
    query, key, _ = layers[0].inputs
    return {
        "type": "decoder-pipeline",
        "context_length": prompt.cache,
        "vocab_size": program.vocabulary + 1,
        "pad_token_id": program.vocabulary,  # past the real logits, so that no prompt can contain it
        "decoder": {
            "session_options": {
                **_COMMON_OPTIONS,
                "session.disable_cpu_ep_fallback": "1",
                "provider_options": [{"QNN": dict(provider_options)}],
            },
            "hidden_size": program.stages[0].graph.output.size,
            "head_size": key.shape[1],
            "num_attention_heads": query.shape[0],
            "num_key_value_heads": key.shape[0],
            "num_hidden_layers": len(layers),
            # This is the runtime's name for taking a prompt in steps. It has nothing to do with the model's attention.
            "sliding_window": {"window_size": prompt.tokens, "alignment": "left", "slide_key_value_cache": False},
            "inputs": {"input_ids": IDS, "past_key_names": PAST_KEYS, "past_value_names": PAST_VALUES},
            "outputs": {"logits": LOGITS, "present_key_names": PRESENT_KEYS, "present_value_names": PRESENT_VALUES},
            "pipeline": [_steps(entry, connecting_graphs(program, entry, prompt.cache))],
        },
    }


def _steps(entry: TargetEntry, connecting: Mapping[str, OnnxBuilder]) -> dict[str, Any]:
    """Returns the pipeline's models in running order. Those marked `is_lm_head` run only for a prompt's last step."""

    def connection(file: str, **more: Any) -> dict[str, Any]:
        graph = connecting[file].graph
        return _step(file, graph.input, graph.output, **_ON_CPU, **more)

    steps = [connection(INPUTS_FILE)]
    for stage in (stage for stage in entry.stages if stage.role != "head"):
        for graph in stage.graphs:
            roles = {"run_on_prompt": graph.tokens > 1, "run_on_token_gen": graph.tokens == 1}
            forward = {stage.interface.main_output: _HIDDEN}
            steps.append(_stage_step(stage, graph, output_names_forwarder=forward, **roles))
    steps.append(connection(PROMPT_CACHE_FILE, run_on_token_gen=False))
    steps.append(connection(TOKEN_CACHE_FILE, run_on_prompt=False))
    steps.append(connection(LAST_TOKEN_FILE, output_names_forwarder={LAST_HIDDEN: _HIDDEN}, is_lm_head=True))
    for stage in (stage for stage in entry.stages if stage.role == "head"):
        steps += [_stage_step(stage, graph, is_lm_head=True) for graph in stage.graphs if graph.tokens == 1]
    steps.append(connection(LOGITS_FILE, is_lm_head=True))
    return {step["filename"].partition(".")[0]: step for step in steps}


def _stage_step(stage: StageEntry, graph: GraphFile, **more: Any) -> dict[str, Any]:
    file = PurePosixPath(next(iter(graph.compiled.values()), graph.file)).name
    device = _ON_CPU if stage.role == "embedding" else {}
    return _step(file, stage.interface.inputs, stage.interface.outputs, **device, **more)


def _step(file: str, inputs: Iterable[Any], outputs: Iterable[Any], **more: Any) -> dict[str, Any]:
    names = {"inputs": [port.name for port in inputs], "outputs": [port.name for port in outputs]}
    return {"filename": file, **names, **more}
