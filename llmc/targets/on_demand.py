"""The walk shared by the targets that fuse ops: values are lowered on demand, so a rule can reach past its inputs."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from llmc.compiler.interpreter import nodes_needed
from llmc.compiler.ir import Graph, Node
from llmc.compiler.structure import tail_inputs

Value = TypeVar("Value")


@dataclass
class OnDemandLowering(Generic[Value]):
    rules: Mapping[str, Callable[[Any, Node], Value]]  # op -> rule(lowering, node)
    graph: Graph = field(init=False)
    _values: dict[Node, Value] = field(init=False)

    def run(self, graph: Graph, x: Value, kept_rows: Callable[[Value, int], Value] | None = None) -> Value:
        """`kept_rows(vector, size)` picks the tokens whose output is wanted. It is applied as early as it can be."""
        self.graph, self._values = graph, {graph.input: x}
        if kept_rows:
            edge = tail_inputs(graph)
            self._lower(edge)
            self._values = {node: kept_rows(self.value(node), node.size) for node in edge}
        self._lower([graph.output])
        return self.value(graph.output)

    def value(self, node: Node) -> Value:
        if node not in self._values:
            self._values[node] = self.rules[node.op](self, node)
        return self._values[node]

    def _lower(self, targets: list[Node]) -> None:
        for node in nodes_needed(targets, self._values):
            if node.op in ("add", "linear"):  # often enough to keep the recursion shallow
                self.value(node)
