"""Predicts the file's size, the memory and time of writing it, and the memory of running it. Fitted to measurements."""

from __future__ import annotations

from llmc.compiler.ir import Graph
from llmc.compiler.weights import QuantizedWeight, Weight
from llmc.shapes import Shape
from llmc.targets import weight_files
from llmc.targets.executorch_llm.model_file import TOKEN_ID_ROOM
from llmc.units import KIB, MIB

_FLOAT = 4
_NODE_BYTES, _NODE_MEMORY = 1000, 12 * KIB
_RUNTIME = 30 * MIB
# The process that tries the tokenizer.
_TRIAL_MEMORY, _TRIAL_MEMORY_PER_TOKEN = 30 * MIB, 600


def stored_bytes(graph: Graph) -> dict[Weight | str, int]:
    tables = {node.weight for node in graph.find("embedding")}
    return {weight: weight.nbytes + _wide_scale_bytes(weight, weight in tables) for weight in graph.weights}


def file_bytes(graph: Graph, limits: Shape) -> int:
    norm_widths = {node.inputs[0].shape[-1] for node in graph if node.op in ("rms_norm", "layer_norm", "mean")}
    made_here = _FLOAT * (sum(norm_widths) + limits.cache * any(node.attrs.get("window") for node in graph))
    return sum(stored_bytes(graph).values()) + made_here + _NODE_BYTES * len(graph.nodes) + TOKEN_ID_ROOM


def writing_memory(graph: Graph) -> int:
    """One tile of a weight and the description of the graph, or the tokenizer's trial if that takes more."""
    trial = _TRIAL_MEMORY + _TRIAL_MEMORY_PER_TOKEN * graph.output.size
    return max(weight_files.writing_memory(graph.weights), trial) + _NODE_MEMORY * len(graph.nodes)


def writing_seconds(graph: Graph) -> float:
    return 1e-3 * len(graph.nodes) + weight_files.writing_seconds(sum(weight.size for weight in graph.weights))


def running_memory(graph: Graph, limits: Shape) -> int:
    """XNNPACK's packed weights, the matrix that it is packing, and one step's activations."""
    matrices = [node.weight for node in graph.find("linear")]
    packed = sum(weight.nbytes * (2 if weight.bits == 16 else 1) for weight in graph.weights)
    widths = [limits.cache if node.attrs.get("window") else node.size for node in graph]
    return (
        _RUNTIME
        + packed
        + max((weight.nbytes for weight in matrices), default=0)
        + 6 * _FLOAT * limits.tokens * max(widths)
    )


def _wide_scale_bytes(weight: Weight, looked_up: bool) -> int:
    """`Weight.nbytes` counts 2 bytes a scale. Row scales take 4, and a look-up has its own group scales of 4."""
    if not isinstance(weight, QuantizedWeight):
        return 0
    if not weight.grid.group_size:
        return 2 * weight.rows
    return _FLOAT * weight.rows * weight.grid.groups(weight.shape[1]) if looked_up else 0
