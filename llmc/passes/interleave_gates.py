"""Puts a mixture's experts in the form that a fused kernel takes."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import product
from typing import Any

import torch

from llmc.compiler.interpreter import run_graph
from llmc.compiler.ir import Graph, Node, Program, nodes_needed
from llmc.compiler.ir.ops.swiglu import swiglu
from llmc.compiler.pipeline import Context, Pass
from llmc.compiler.weights import pick_expert_rows
from llmc.passes.fuse.norms import scalar

Form = tuple[list[int], dict[str, Any]]  # an expert's rows in interleaved order, and the attributes of `swiglu`


@dataclass(frozen=True)
class InterleaveGates(Pass):
    """Interleaves each expert's gate and up rows, where the activation between its two matrices is a SwiGLU.

    y = expert_linear(x); silu(y[:n]) * y[n:]  ->  swiglu(expert_linear(x, interleaved rows))

    The activation is recognized by running it on probe values. `fits(first, second)` says whether the kernel takes the
    two matrices' formats.
    """

    fits: Callable[[Node, Node], bool]

    def run(self, program: Program, context: Context) -> Program:
        return program.map_graphs(self._interleaved)

    def _interleaved(self, graph: Graph) -> Graph:
        forms: dict[str, Form | None] = {}

        def rule(second: Node) -> Node | None:
            first = _first_product(second) if second.op == "expert_sum" else None
            if first is None or not self.fits(first, second):
                return None
            activation = graph.between(first, second.inputs[0])
            if activation.key not in forms:
                forms[activation.key] = _recognize(activation)
            if (form := forms[activation.key]) is None:
                return None
            rows = {role: pick_expert_rows(weight, first.experts, form[0]) for role, weight in first.weights.items()}
            return second.replace(
                inputs=(first.beside("swiglu", first.with_weights(**rows), **form[1]), *second.inputs[1:])
            )

        return graph.rewrite(rule)


def _first_product(second: Node) -> Node | None:
    """Returns the product with the same experts that the input is a fixed function of, if there is one."""
    firsts, pending, seen = set(), [second.inputs[0]], set()
    while pending:
        if (node := pending.pop()) in seen:
            continue
        seen.add(node)
        if node.op == "expert_linear":
            firsts.add(node)
        elif node.traits.elementwise or node.traits.moves_values or scalar(node) is not None:
            pending += node.inputs
        else:
            return None
    if len(firsts) != 1:
        return None
    first = firsts.pop()
    gated = first.size == 2 * second.inputs[0].size and len(first.inputs[0].shape) == 1
    return first if gated and first.inputs[1] is second.inputs[1] else None


def _recognize(activation: Graph) -> Form | None:
    size, generator = activation.output.shape[-1], torch.Generator().manual_seed(0)
    numbers = {abs(value) for node in nodes_needed([activation.output]) if (value := scalar(node))}
    # One token for each order of magnitude, so that any clamp is reached.
    spreads = torch.tensor([0.3, 1, 3, 10, 100, 1e4, 1e6, *(3 * number for number in sorted(numbers))])
    x = torch.randn(len(spreads), *activation.input.shape, generator=generator) * spreads[:, None, None]
    expected = run_graph(activation, x)
    halves = [row for pair in zip(range(size), range(size, 2 * size), strict=True) for row in pair]
    for rows, alpha, beta, limit in product(
        (halves, list(range(2 * size))), (1.0, *sorted(numbers)), (0.0, *sorted(numbers)), (math.inf, *sorted(numbers))
    ):
        if torch.allclose(swiglu(x[..., rows[0::2]], x[..., rows[1::2]], alpha, beta, limit), expected, 1e-5, 1e-6):
            return rows, {"alpha": alpha, "beta": beta, "limit": limit}
    return None
