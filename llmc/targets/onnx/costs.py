"""Predicts a graph's size, and the memory that ONNX Runtime takes to run it. Fitted to measurements on x86-64 Linux."""

from __future__ import annotations

from llmc.compiler.ir import Stage
from llmc.targets.onnx.experts import fused_product
from llmc.targets.tables import embedding_memory
from llmc.units import MIB

_SESSION = 20 * MIB
_FLOAT = 4
_LIVE_ACTIVATIONS = 5


def graph_bytes(stage: Stage, int8_activations: bool) -> int:
    """Returns the size of one graph of the stage. An 8-bit matrix takes more nodes where activations are floats."""
    per_matrix = {4: 150, 8: 150 if int8_activations else 450}
    matrices = sum(per_matrix.get(node.weight.bits, 0) for node in stage.graph.find("linear"))
    fused = {
        item for node in stage.graph.find("expert_sum") if (first := fused_product(node)) for item in (first, node)
    }
    for node in stage.graph:
        if node.traits.routed:
            matrices += 500 if node in fused else 400 + node.experts * (140 + per_matrix.get(node.weight.bits, 0))
    updates = sum(250 + 8 * len(update.name) for node in stage.graph for update in node.updates)
    return 300 + 85 * len(stage.graph.nodes) + matrices + updates


def engine_memory(stage: Stage) -> int:
    if stage.role == "embedding":
        return _SESSION + embedding_memory(stage, 3.2)
    # Integers are repacked beside float32 scales. Float16 is widened, and floats are packed from the mapped file.
    weights = sum(weight.nbytes * {16: 3.2, 32: 1.2}.get(weight.bits, 1.15) for weight in stage.graph.weights)
    packing = max(
        (node.weight.size * (_FLOAT if node.weight.bits > 8 else 0) for node in stage.graph.find("linear")), default=0
    )
    tokens = max((shape.tokens for shape in stage.shapes), default=1)
    activations = _LIVE_ACTIVATIONS * _FLOAT * tokens * max(node.size for node in stage.graph)
    return _SESSION + int(weights) + packing + activations
