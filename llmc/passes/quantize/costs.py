"""Estimates the memory that calibrated quantization needs, in bytes, from a graph's shapes."""

from llmc.compiler.calibration.costs import KERNEL_BYTES, body_groups
from llmc.compiler.calibration.data import BATCH_TOKENS
from llmc.compiler.ir import Graph, Node
from llmc.compiler.structure import split_sections
from llmc.passes.quantize.gptq.experts import experts_at_once
from llmc.passes.quantize.gptq.fitting import ROWS_AT_ONCE


def fitting_bytes(graph: Graph) -> int:
    return KERNEL_BYTES + 4 * max(_fitting_elements(group) for group in body_groups(graph))


def _fitting_elements(group: list[Node]) -> int:
    if (node := group[0]).traits.routed:
        statistics = 2 * experts_at_once(node) * node.weight.shape[1] ** 2
        return statistics + max(7 * BATCH_TOKENS * node.inputs[0].size, 7 * node.weight.size // node.experts)
    width, largest = group[0].inputs[0].shape[-1], max(node.weight.size for node in group)
    drift = largest if len(group) == 1 and group[0].size < width else width * width
    accumulating = 7 * BATCH_TOKENS * width
    solving = max(5 * min(largest, ROWS_AT_ONCE), width * width // 4)
    return width * width + drift + largest + max(accumulating, solving, largest)


def sensitivity_bytes(graph: Graph) -> int:
    """Returns the memory for one layer's matrices, plus the larger of its saved activations and one Hessian."""
    layer = max(split_sections(graph).layers, key=lambda part: sum(weight.size for weight in part.weights))
    matrices = sum(weight.size // node.experts for node in layer for weight in node.weights.values())
    values = 2 * BATCH_TOKENS * sum(node.size for node in layer if node.op != "reshape")
    widest = max(
        max(node.size, node.inputs[0].size) for group in body_groups(graph) for node in group if node.experts == 1
    )
    return KERNEL_BYTES + 4 * (matrices + max(values, 5 * widest**2 // 4))
