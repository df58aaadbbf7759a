"""Predicts a graph's size, and the memory that OpenVINO's CPU plugin takes to run it. Fitted on x86-64 Linux."""

from __future__ import annotations

from llmc.compiler.ir import Stage
from llmc.compiler.weights import QuantizedWeight
from llmc.targets.tables import embedding_memory
from llmc.units import MIB

PLUGIN_MEMORY = 90 * MIB  # the libraries and their generated kernels, once a process

_FLOAT = 4
_PER_NODE = 40_000


def xml_bytes(stage: Stage) -> int:
    """Returns the size of one graph of the stage."""
    quantized = sum(node.weight.bits <= 8 for node in stage.graph.find("linear"))
    sliding = sum(bool(node.attrs["window"]) for node in stage.graph.find("attention"))
    updates = sum(len(node.updates) for node in stage.graph)
    return 5500 + 1320 * len(stage.graph.nodes) + 680 * quantized + 6000 * sliding + 2000 * updates


def stage_memory(stage: Stage, float16_factor: float = 3.0) -> int:
    """Returns the memory to run a stage. Only a static graph converts float16 weights to float32 at load."""
    if stage.role == "embedding":
        # The plugin reads all of a table's float16 scales at load, and keeps a float32 copy.
        tables = [node.weight for node in stage.graph.find("embedding") if isinstance(node.weight, QuantizedWeight)]
        scales = sum(table.rows * table.grid.groups(table.shape[1]) for table in tables)
        return embedding_memory(stage, float16_factor) + (2 + _FLOAT) * scales
    # The plugin repacks each matrix, and the pages of the mapped file stay resident beside the copy.
    weights = sum(weight.nbytes * (float16_factor if weight.bits == 16 else 2.15) for weight in stage.graph.weights)
    attention = stage.graph.find("attention")
    heads, widest = max((node.shape[0] for node in attention), default=0), max(node.size for node in stage.graph)
    largest = max(
        (shape.tokens * max(widest, heads * (shape.cache + shape.tokens)) for shape in stage.shapes), default=0
    )
    return int(weights) + _PER_NODE * len(stage.graph.nodes) + (3 if attention else 1) * _FLOAT * largest
