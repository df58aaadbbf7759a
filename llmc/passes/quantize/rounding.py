"""Data-free quantization."""

from collections.abc import Mapping
from dataclasses import dataclass

from llmc.compiler.ir import Graph, Node, Program
from llmc.compiler.pipeline import Context, Pass
from llmc.compiler.weights import Grid, HalfWeight, RoundedWeight, Weight
from llmc.passes.quantize.formats import Format, Formats


@dataclass(frozen=True)
class Quantize(Pass):
    """Rounds each matrix to the nearest point of its grid, lazily: nothing is read until a target writes it.

    linear(x, weight=f32[1536,576])  ->  linear(x, weight=i4g64[1536,576])
    """

    formats: Formats

    def run(self, program: Program, context: Context) -> Program:
        formats = self.formats.assign(program.graph, context.capabilities)
        return Program.of(with_matrices(program.graph, rounded(formats)))


def rounded(formats: Mapping[Weight, Format]) -> dict[Weight, Weight]:
    def stored(weight: Weight, storage: Format) -> Weight:
        if isinstance(storage, Grid):
            return RoundedWeight(weight, storage)
        return HalfWeight(weight) if storage == 16 else weight

    return {weight: stored(weight, storage) for weight, storage in formats.items()}


def with_matrices(graph: Graph, replacements: Mapping[Weight, Weight]) -> Graph:
    def replace(node: Node) -> Node | None:
        if node.op in ("linear", "embedding") and node.weight in replacements:
            return node.with_weights(weight=replacements[node.weight])
        return None

    return graph.rewrite(replace)
