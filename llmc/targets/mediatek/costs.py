"""Predicts the memory, time and size of a chunk's file, from the `executorch` target's figures."""

from __future__ import annotations

from dataclasses import replace

from llmc.compiler.ir import Graph, Node, Stage
from llmc.compiler.structure import chain
from llmc.compiler.weights import Weight
from llmc.targets.executorch import costs
from llmc.targets.executorch.form import Form
from llmc.targets.mediatek.method import ChunkFile
from llmc.units import MIB

_FLOAT = 4
_WAITING_WORKER = 300 * MIB  # while the SDK's interpreter works. What MediaTek's compiler adds there is not known


def lowering_memory(chunk: ChunkFile, form: Form) -> int:
    return costs.lowering_memory(_with_head(chunk), form) + (_WAITING_WORKER if form.kernels == "delegate" else 0)


def lowering_seconds(chunk: ChunkFile, form: Form) -> float:
    return costs.STARTING_SECONDS + costs.lowering_seconds(_with_head(chunk), form)


def weight_bytes(chunk: ChunkFile, form: Form) -> dict[Weight | str, int]:
    """Returns the bytes of each stage in the file, by its name."""
    return {stage.name: costs.weight_bytes(stage, form) for stage in (chunk.stage, *chunk.heads)}


def graph_bytes(chunk: ChunkFile, form: Form) -> int:
    stage = _with_head(chunk)
    biased = bool(chunk.interface.find("distances"))
    distances = sum(_FLOAT * shape.tokens * (shape.cache + shape.tokens) for shape in stage.shapes) if biased else 0
    share = 1 if form.static else 0.42  # floats need no quantize and dequantize ops
    return distances + int(share * costs.graph_bytes(stage, form))


def tokenizer_memory(vocabulary: int) -> int:
    """Returns the memory needed to rewrite the tokenizer and try it in the runner's library."""
    return 250 * MIB + 1000 * vocabulary


def _with_head(chunk: ChunkFile) -> Stage:
    if not chunk.heads:
        return chunk.stage
    final = chunk.heads[0].graph.input
    slices = [head.graph.rewrite(lambda node: final if node.op == "input" else None).output for head in chunk.heads]
    logits = Node("concat", tuple(slices), {"axis": 0}) if len(slices) > 1 else slices[0]
    return replace(chunk.stage, graph=chain([chunk.stage.graph, Graph(logits)]))
