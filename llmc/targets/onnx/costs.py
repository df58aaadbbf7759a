"""What ONNX Runtime takes to run a stage, fitted to measurements on x86-64 Linux."""

from __future__ import annotations

from llmc.compiler.ir import Stage
from llmc.units import MIB

_SESSION = 20 * MIB
_FLOAT = 4
_LIVE_ACTIVATIONS = 5


def engine_memory(stage: Stage) -> int:
    if stage.role == "embedding":
        return _SESSION + stage.weight_bytes  # a mapped table, of which a few lookups can touch nearly all
    # Integers are repacked beside float32 scales. Float16 is widened, and floats are packed from the mapped file.
    weights = sum(weight.nbytes * {16: 3.2, 32: 1.2}.get(weight.bits, 1.15) for weight in stage.graph.weights)
    packing = max(
        (node.weight.size * (_FLOAT if node.weight.bits > 8 else 0) for node in stage.graph.find("linear")), default=0
    )
    tokens = max((shape.tokens for shape in stage.shapes), default=1)
    activations = _LIVE_ACTIVATIONS * _FLOAT * tokens * max(node.size for node in stage.graph)
    return _SESSION + int(weights) + packing + activations
