"""Estimates the memory that streaming calibration needs, in bytes, from a graph's shapes."""

from llmc.compiler.calibration.data import BATCH_TOKENS, HEAD_TILE_ROWS
from llmc.compiler.calibration.stream import linear_groups
from llmc.compiler.ir import Graph, Node
from llmc.compiler.structure import head_of
from llmc.units import MIB

KERNEL_BYTES = 48 * MIB  # the matrix kernels' code and buffers


def body_groups(graph: Graph) -> list[list[Node]]:
    head = head_of(graph)
    return [group for group in linear_groups(graph) if head not in group]


def widest_value(graph: Graph) -> int:
    """Returns the size of the largest value that a matrix reads or gives for one token."""
    return max(max(_result_size(node), node.inputs[0].size) for group in body_groups(graph) for node in group)


def _result_size(node: Node) -> int:
    return node.shape[-1] * node.inputs[1].size if node.traits.routed else node.size


def held_elements(node: Node) -> list[int]:
    """Returns the size of each matrix that the node holds at once. Of a stack of experts, that is one."""
    return [weight.size // node.experts for weight in node.matrices.values()]


def activation_bytes(graph: Graph, tokens: int) -> int:
    """Returns the size of the live activations of two streams, one float and one quantized."""
    return 4 * tokens * (2 * widest_value(graph) + 4 * head_of(graph).inputs[0].size)


def observation_bytes(graph: Graph) -> int:
    """Returns the memory for one group of matrices, a working copy of its largest, and one batch's activations."""
    groups = ([size for node in group for size in held_elements(node)] for group in body_groups(graph))
    matrices = max(sum(sizes) + max(sizes) for sizes in groups)
    scanned = max((item.size for node in graph.find("linear_attention") for item in node.inputs), default=0)
    return KERNEL_BYTES + 4 * (matrices + 5 * BATCH_TOKENS * max(widest_value(graph), scanned, HEAD_TILE_ROWS))
