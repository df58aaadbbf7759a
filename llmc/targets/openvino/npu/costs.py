"""Predicts what Intel's NPU compiler costs. Fitted to layers of 135M to 8B models, with OpenVINO 2026.4."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from llmc.compiler.ir import Graph, Stage
from llmc.compiler.structure import split_layers, split_sections
from llmc.shapes import Shape
from llmc.units import KIB, MIB

# A plan comes before the float16 pass, whose factors can split one kind of layer into two, or rarely more.
FLOAT16_VARIANTS = 3

_COMPILER_MEMORY = 300 * MIB  # the worker, Wine's server, and the compiler at rest
_MEMORY_PER_SECOND = 4.5 * MIB  # the compiler's memory and time both grow with the tasks that it schedules
_EMULATED_BYTES_PER_WEIGHT = 9


class Cost(NamedTuple):
    memory: int
    size: int
    seconds: float


def compile_cost(graphs: Iterable[tuple[Graph, Shape]]) -> Cost:
    """Returns the cost of compiling graphs whose weights are inputs, one after another in one process."""
    costs = [_graph_cost(*item) for item in graphs]
    memory, size, seconds = zip(*costs, strict=True)
    return Cost(max(memory), sum(size), 1 + sum(seconds))


def _graph_cost(graph: Graph, shape: Shape) -> Cost:
    matrices = [node.weight for node in graph.find("linear")]
    weights, tokens = sum(matrix.size for matrix in matrices), shape.tokens
    groups = sum(grid.groups(matrix.shape[1]) if (grid := getattr(matrix, "grid", None)) else 1 for matrix in matrices)
    keys = shape.cache * sum(node.shape[0] for node in graph.find("attention"))
    size = 400 * KIB + (28 if tokens == 1 else 6) * KIB * groups
    size += int(weights * max(0.028, 0.00017 * tokens) + keys * (1.4 + 0.06 * tokens))
    seconds = 0.5 + 0.012 * groups + tokens * (6e-10 * weights + 2.4e-7 * keys)
    return Cost(_COMPILER_MEMORY + int(_MEMORY_PER_SECOND * seconds), size, seconds)


def emulation_memory(stage: Stage) -> int:
    """Returns the memory that the plugin's CPU mode adds. Each function keeps two float32 copies of its matrices."""
    sizes = (sum(node.weight.size for node in layer.find("linear")) for layer in split_layers(stage.graph))
    return _EMULATED_BYTES_PER_WEIGHT * sum(sorted(sizes)[-FLOAT16_VARIANTS:])


def pipeline_cost(graph: Graph, step: int, context: int) -> Cost:
    """Returns the cost of OpenVINO GenAI's pipeline. It compiles the first and last layers apart from the rest."""
    sections, steps = split_sections(graph), (Shape(step, context), Shape(1, context))
    kinds = {tuple((node.op, node.shape) for node in layer): layer for layer in sections.layers}
    layers = compile_cost((layer, shape) for layer in kinds.values() for shape in steps)
    head = compile_cost([(sections.head, Shape(1, 0))])
    return Cost(layers.memory, 2 * layers.size + head.size, 5 + layers.seconds + head.seconds)
