"""Predicts the memory, time and file size of lowering a stage, and the memory of running it. Fitted to measurements."""

from __future__ import annotations

from llmc.compiler.ir import Stage
from llmc.compiler.weights import QuantizedWeight, Weight
from llmc.targets.executorch.form import Form
from llmc.units import KIB, MIB

STARTING_SECONDS = 4.0
_WORKER = 400 * MIB  # torch, ExecuTorch's compiler and the worker's guard
_RUNTIME = 30 * MIB
_FLOAT = 4

# For each IR node in each shape.
_NODE_MEMORY = {"xnnpack": 25 * KIB, "portable": 60 * KIB, "delegate": 400 * KIB}
_NODE_SECONDS = {"xnnpack": 0.003, "portable": 0.006, "delegate": 0.15}
_NODE_BYTES = {"xnnpack": 600, "portable": 1300, "delegate": 1500}


def lowering_memory(stage: Stage, form: Form) -> int:
    """The weights as they were read, their serialized copy, and the largest once more while it is packed and hashed."""
    held = [_held_bytes(weight, stage, form) for weight in stage.graph.weights]
    copies = 3 if form.kernels == "delegate" else 1
    passing = max(held, default=0) * (3 if form.kernels != "portable" and stage.role != "embedding" else 1)
    nodes = _node_count(stage) * _NODE_MEMORY[form.kernels]
    return _WORKER + copies * sum(held) + stage.weight_bytes + passing + nodes


def lowering_seconds(stage: Stage, form: Form) -> float:
    return _node_count(stage) * _NODE_SECONDS[form.kernels] + 6e-9 * stage.elements


def graph_bytes(stage: Stage, form: Form) -> int:
    """Of the file, apart from its weights."""
    return _node_count(stage) * _NODE_BYTES[form.kernels]


def running_memory(stage: Stage, form: Form) -> int:
    tokens, cache = max((shape.tokens, shape.cache) for shape in stage.shapes)
    widths = [node.shape[0] * (cache + tokens) if node.op == "attention" else node.size for node in stage.graph]
    activations = 4 * _FLOAT * tokens * max(widths)
    matrices = [node.weight for node in stage.graph.find("linear")]
    # The portable kernels widen one matrix at a time. XNNPACK maps each one while it packs its own copy.
    passing = max((_FLOAT * weight.size if form.static else weight.nbytes for weight in matrices), default=0)
    widened = sum(weight.nbytes for weight in matrices if weight.bits == 16)
    return _RUNTIME + stage.weight_bytes + widened + passing + activations


def _held_bytes(weight: Weight, stage: Stage, form: Form) -> int:
    if not isinstance(weight, QuantizedWeight):
        return weight.nbytes
    packed = form.kernels == "portable" or stage.role == "embedding"
    return (weight.nbytes if packed else weight.size) + 5 * weight.rows * weight.grid.groups(weight.shape[1])


def _node_count(stage: Stage) -> int:
    return len(stage.graph.nodes) * len(stage.shapes)
