"""Round-to-nearest quantization, which needs no data. It is lazy: a weight is read only when a target writes it."""

from collections.abc import Mapping

from llmc.compiler.ir import Graph, Node
from llmc.compiler.weights import Grid, HalfWeight, RoundedWeight, Weight
from llmc.compiler.weights.signs import exactly_quantized, is_sign_matrix
from llmc.passes.quantize.formats import Format


def rounded(formats: Mapping[Weight, Format]) -> dict[Weight, Weight]:
    def stored(weight: Weight, storage: Format) -> Weight:
        if isinstance(storage, Grid):
            return exactly_quantized(weight, storage) if is_sign_matrix(weight) else RoundedWeight(weight, storage)
        return HalfWeight(weight) if storage == 16 else weight

    return {weight: stored(weight, storage) for weight, storage in formats.items()}


def with_matrices(graph: Graph, replacements: Mapping[Weight, Weight]) -> Graph:
    def replace(node: Node) -> Node | None:
        changed = {role: replacements[weight] for role, weight in node.matrices.items() if weight in replacements}
        return node.with_weights(**changed) if changed else None

    return graph.rewrite(replace)
