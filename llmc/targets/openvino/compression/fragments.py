"""Cuts a layer into the smallest parts on which NNCF does what it would do on the whole model.

Scale estimation looks at one product and its input. AWQ also reaches back over a gate or an activation.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from llmc.compiler.ir import Graph, Node
from llmc.compiler.weights import Grid

ACTIVATIONS = ("relu", "silu", "gelu", "gelu_tanh")


@dataclass(frozen=True)
class Fragment:
    nodes: tuple[Node, ...]  # in running order, ending in a linear
    grid: Grid

    @property
    def linears(self) -> list[Node]:
        return [node for node in self.nodes if node.op == "linear"]

    @property
    def inputs(self) -> list[Node]:
        return list(dict.fromkeys(item for node in self.nodes for item in node.inputs if item not in self.nodes))


def fragments(graph: Graph, nodes: Sequence[Node], grids: Mapping[Node, Grid]) -> list[Fragment]:
    def feeds_only(node: Node, user: Node) -> bool:
        return graph.users[node] == [user]

    found: list[Fragment] = []
    taken: set[Node] = set()
    for node in reversed([node for node in nodes if node in grids]):
        if node in taken:
            continue
        source, parts = node.inputs[0], [node]
        if source.op in ACTIVATIONS and feeds_only(source, node):
            parts = [source, node]
        elif source.op == "mul" and feeds_only(source, node) and len({item.shape for item in source.inputs}) == 1:
            for item in source.inputs:
                same_grid = item in nodes and grids.get(item) == grids[node]
                if same_grid and feeds_only(item, source) and "bias" not in item.weights:
                    parts = [item, source, node]
        if any(item.is_table for part in parts for item in part.inputs):
            parts = [node]
        taken.update(parts)
        found.append(Fragment(tuple(parts), grids[node]))
    return found[::-1]
