"""The graph walk for targets that fuse ops. Values are lowered on demand, so a rule can absorb its input nodes."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from llmc.compiler.ir import Graph, GraphError, Node, nodes_needed
from llmc.compiler.structure import tail_inputs

Value = TypeVar("Value")


@dataclass
class OnDemandLowering(Generic[Value]):
    rules: Mapping[str, Callable[[Any, Node], Value]]  # op -> rule(lowering, node)
    named: dict[str, Value] = field(init=False, default_factory=dict)  # the further inputs and outputs of stages
    graph: Graph = field(init=False)
    _values: dict[Node, Value] = field(init=False)

    def run(self, graph: Graph, x: Value, kept_rows: Callable[[Value, int], Value] | None = None) -> Value:
        """Lowers a graph and returns its main output. Further inputs and outputs go through `named`.

        `kept_rows(vector, size)` picks the tokens whose main output is wanted. It is applied as early as possible.
        """
        if unfed := graph.further_inputs.keys() - self.named.keys():
            raise GraphError(f"no earlier stage gives the input {min(unfed)}")
        self.graph = graph
        self._values = {graph.input: x} | {node: self.named[name] for name, node in graph.further_inputs.items()}
        self._lower(list(graph.further_outputs.values()))
        self.named |= {name: self.value(node) for name, node in graph.further_outputs.items()}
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

    def is_lowered(self, node: Node) -> bool:
        return node in self._values

    def _lower(self, targets: list[Node]) -> None:
        for node in nodes_needed(targets, self._values):
            if node.op in ("add", "linear"):  # lowering these in order keeps the recursion shallow
                self.value(node)
