"""Predicted sizes, memory and time, fitted to chunks of 135M and 3B models under onnxruntime-qnn 2.7."""

from __future__ import annotations

from collections.abc import Sequence

from llmc.compiler.ir import Stage
from llmc.compiler.weights import QuantizedWeight, Weight
from llmc.shapes import Shape
from llmc.targets.tables import embedding_memory
from llmc.units import KIB, MIB


def _scores(stage: Stage, shape: Shape) -> int:
    """Returns the number of attention scores in one step. The compiler tiles them, so its work grows with them."""
    return sum(node.shape[0] for node in stage.graph.find("attention")) * shape.tokens * (shape.cache + shape.tokens)


def graph_bytes(stage: Stage, shape: Shape) -> int:
    layers = stage.graph.find("attention")
    kv_heads = sum(node.inputs[1].shape[0] for node in layers)
    products = kv_heads if shape.tokens == 1 else sum(node.shape[0] for node in layers)
    zero_points = {node.weight.rows for node in stage.graph.find("linear")}
    return 1200 + 312 * len(stage.graph.nodes) + sum(zero_points) + 610 * products + 600 * kv_heads


def binary_bytes(stage: Stage, shapes: Sequence[Shape]) -> int:
    rows = sum(node.weight.rows for node in stage.graph.find("linear"))
    scores_a_byte = 22 if any(node.attrs["softcap"] for node in stage.graph.find("attention")) else 39
    fixed = 56 * KIB + 450 * len(stage.graph.nodes) + 26 * rows
    code = sum(fixed + _scores(stage, shape) // scores_a_byte for shape in shapes)
    return sum(map(_compiled_bytes, stage.graph.weights)) + code


def _compiled_bytes(weight: Weight) -> int:
    """Returns a weight's size in a binary, where a group's scale takes one byte and a float becomes 16 bits."""
    if not isinstance(weight, QuantizedWeight):
        return 2 * weight.size
    return weight.size * weight.bits // 8 + weight.rows * weight.grid.groups(weight.shape[1])


def compiler_memory(stage: Stage, shapes: Sequence[Shape]) -> int:
    copies = 8.5 + 1.5 * len(shapes)
    return int(205 * MIB + copies * stage.weight_bytes + sum(5 * _scores(stage, shape) for shape in shapes))


def compiler_seconds(stage: Stage, shapes: Sequence[Shape]) -> float:
    return 1 + sum(6e-8 * stage.elements + 2e-7 * _scores(stage, shape) for shape in shapes)


def emulator_memory(stage: Stage) -> int:
    """Returns the bytes that the emulator takes to compile and run one graph, which is more than the CPU takes."""
    if stage.role == "embedding":
        return 16 * MIB + embedding_memory(stage, 10)
    return int(150 * MIB + 4.6 * stage.weight_bytes + 6 * max(_scores(stage, shape) for shape in stage.shapes))


def emulator_seconds(stage: Stage, tokens: int) -> float:
    """Returns the time to load every shape, and to run `tokens` through the widest and a few through each other."""
    widest, seconds = max(shape.tokens for shape in stage.shapes), compiler_seconds(stage, stage.shapes)
    for shape in stage.shapes:
        steps = max(2, -(-tokens // widest)) if shape.tokens == widest else -(-4 // shape.tokens)
        seconds += steps * (stage.elements * (6e-8 + 1.3e-9 * shape.tokens) + 4.5e-7 * _scores(stage, shape))
    return seconds
