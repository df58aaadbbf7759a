"""Predicts the memory, time and file size of lowering a stage, and the memory of running it. Fitted to measurements."""

from __future__ import annotations

from collections.abc import Sequence

from llmc.compiler.ir import Program, Stage
from llmc.compiler.structure import matrix_nodes
from llmc.compiler.weights import QuantizedWeight, Weight
from llmc.targets.executorch.form import Form
from llmc.targets.scan_blocks import BLOCK
from llmc.units import KIB, MIB

STARTING_SECONDS = 4.0
_WORKER = 400 * MIB  # torch, ExecuTorch's compiler and the worker's guard
_RUNTIME = 30 * MIB
_FLOAT = 4

# For each IR node in each shape.
_NODE_MEMORY = {"xnnpack": 25 * KIB, "portable": 60 * KIB, "delegate": 400 * KIB}
_NODE_SECONDS = {"xnnpack": 0.003, "portable": 0.006, "delegate": 0.15}
_NODE_BYTES = {"xnnpack": 600, "portable": 1590, "delegate": 1500}


def lowering_memory(stage: Stage, form: Form) -> int:
    """Returns a worker's peak memory: the weights, their serialized copy, and temporary copies of the largest."""
    held = [_held_bytes(weight, stage, form) for weight in stage.graph.weights]
    copies = 3 if form.kernels == "delegate" else 1
    passing = max(held, default=0) * (3 if form.kernels != "portable" and stage.role != "embedding" else 1)
    nodes = _node_count(stage) * _NODE_MEMORY[form.kernels]
    return _WORKER + copies * sum(held) + stage.weight_bytes + passing + nodes


def lowering_seconds(stage: Stage, form: Form) -> float:
    return _node_count(stage) * _NODE_SECONDS[form.kernels] + 6e-9 * stage.elements


def weight_bytes(stage: Stage, form: Form, tied: Sequence[Weight] = ()) -> int:
    """Returns the bytes of weights that a stage writes. The embedding writes the values of the head's `tied` parts."""
    in_xnnpack = form.kernels != "portable" and stage.role != "embedding"
    total = 0
    for weight in stage.graph.weights:
        if stage.role == "embedding" or weight not in tied:
            total += weight.rows * -(-weight.size // weight.rows * weight.bits // 8)
        if isinstance(weight, QuantizedWeight):
            scale = 2 if in_xnnpack and weight.grid.group_size else _FLOAT
            total += scale * weight.rows * weight.grid.groups(weight.shape[1])
    return total


def embedding_bytes(stage: Stage) -> int:
    form = Form("portable", "float")
    return weight_bytes(stage, form) + graph_bytes(stage, form)


def portable_checking_seconds(program: Program) -> float:
    """Returns the check's time on the portable kernels, which decode every matrix at each step and use no SIMD."""
    stages = [stage for stage in program.stages if stage.role != "embedding"]
    return sum(stage.elements * (4e-8 + 1e-10 * max(shape.tokens for shape in stage.shapes)) for stage in stages)


def graph_bytes(stage: Stage, form: Form) -> int:
    """Returns the size of a stage's file, apart from its weights."""
    return _node_count(stage) * _NODE_BYTES[form.kernels]


def running_memory(stage: Stage, form: Form) -> int:
    tokens, cache = max((shape.tokens, shape.cache) for shape in stage.shapes)
    widths = [node.shape[0] * (cache + tokens) if node.op == "attention" else node.size for node in stage.graph]
    activations = 4 * _FLOAT * tokens * max(widths)
    # Each expert's input and result have room for every token.
    activations += (
        _FLOAT
        * tokens
        * max(
            (node.experts * (node.weight.shape[1] + node.shape[-1]) for node in stage.graph if node.traits.routed),
            default=0,
        )
    )
    matrices = [node.weight for node in matrix_nodes(stage.graph)]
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
    """Returns the nodes in all shapes. Those that are lowered to many ops count as several."""
    experts = sum(node.experts for node in stage.graph if node.traits.routed)
    scans = len(stage.graph.find("linear_attention"))
    blocks = sum(-(-shape.tokens // BLOCK) for shape in stage.shapes)
    return (len(stage.graph.nodes) + 2 * experts) * len(stage.shapes) + 20 * scans * blocks
