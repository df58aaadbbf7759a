"""Recognizes GELU and SiLU by running each candidate subgraph on probe values."""

import math

import torch

from llmc.compiler.interpreter import run_graph
from llmc.compiler.ir import Graph, Node
from llmc.passes.fuse.norms import scalar
from llmc.passes.fuse.regions import Replacement, replace_regions

_PROBE = torch.cat([torch.linspace(-8, 8, 257), torch.logspace(1, 6, 16), -torch.logspace(1, 6, 16)])


def fuse_activations(graph: Graph) -> Graph:
    return replace_regions(graph, _is_pointwise, _recognize, {"tanh", "erf", "sigmoid"})


def square_as_product(node: Node) -> Node | None:
    """Rewrites `x ** 2` as `x * x`: a general power is slow on a CPU, and an NPU may not have one."""
    if node.op == "pow" and scalar(node.inputs[1]) == 2:
        return node.beside("mul", node.inputs[0], node.inputs[0])
    return None


def _is_pointwise(node: Node) -> bool:
    return node.traits.elementwise or scalar(node) is not None


def _recognize(region: Graph) -> Replacement | None:
    tokens = math.ceil(len(_PROBE) / region.input.size)
    x = _PROBE[torch.arange(tokens * region.input.size) % len(_PROBE)].reshape(tokens, *region.input.shape)
    values = run_graph(region, x)
    for op in ("gelu_tanh", "gelu", "silu"):
        if torch.allclose(values, run_graph(Graph(Node(op, (region.input,))), x), rtol=1e-6, atol=2e-6):
            return lambda end, start: end.beside(op, start)
    return None
