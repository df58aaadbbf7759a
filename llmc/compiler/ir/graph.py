"""A graph: everything that one output node depends on."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

from llmc.compiler.cache import digest
from llmc.compiler.ir.node import GraphError, Node
from llmc.compiler.weights import Weight

Rule = Callable[[Node], Node | None]


class Graph:
    """Nodes in running order. It has one input and one output, and never holds a dead node."""

    def __init__(self, output: Node) -> None:
        self.nodes = _in_running_order(output)

    @property
    def output(self) -> Node:
        return self.nodes[-1]

    @cached_property
    def input(self) -> Node:
        inputs = self.find("input")
        if len(inputs) != 1:
            raise GraphError(f"the graph that ends in {self.output} has {len(inputs)} inputs, and must have one")
        return inputs[0]

    @cached_property
    def users(self) -> dict[Node, list[Node]]:
        users: dict[Node, list[Node]] = {node: [] for node in self.nodes}
        for node in self.nodes:
            for item in dict.fromkeys(node.inputs):
                users[item].append(node)
        return users

    @property
    def weights(self) -> list[Weight]:
        return list(dict.fromkeys(weight for node in self.nodes for weight in node.weights.values()))

    @property
    def layers(self) -> list[int]:
        return sorted({node.layer for node in self.nodes if node.layer is not None and not node.is_table})

    def __iter__(self) -> Iterator[Node]:
        return iter(self.nodes)

    def __getstate__(self) -> dict[str, Any]:
        return {"nodes": self.nodes}  # in running order, so that pickling a deep graph does not recurse

    def find(self, op: str | None = None, module: str | None = None) -> list[Node]:
        return [node for node in self.nodes if node.matches(op, module)]

    def rewrite(self, rule: Rule) -> Graph:
        """Offers each node, its inputs already rewritten, to `rule`, which returns a replacement or None."""
        return self.rebuild(lambda _original, node: rule(node))

    def rebuild(self, rule: Callable[[Node, Node], Node | None]) -> Graph:
        """As `rewrite`, but `rule` gets the original node first, to look up what an analysis found about it."""
        rebuilt: dict[Node, Node] = {}
        for original in self.nodes:
            inputs = tuple(rebuilt[item] for item in original.inputs)
            node = original if inputs == original.inputs else original.replace(inputs=inputs)
            result = rule(original, node)
            if result is not None and not isinstance(result, Node):
                raise GraphError(f"the rule for {node} returned {type(result).__name__}, not a Node or None")
            rebuilt[original] = result or node
        return Graph(rebuilt[self.output])

    def between(self, start: Node, end: Node) -> Graph:
        """The part that computes `end` from `start`."""
        rebuilt = {start: Node("input", attrs={"shape": start.shape}, range=start.range)}
        for node in _in_running_order(end, stop=start):
            if node is not start:
                rebuilt[node] = node.replace(inputs=tuple(rebuilt[item] for item in node.inputs))
        return Graph(rebuilt[end])

    @cached_property
    def key(self) -> str:
        return self.fingerprint()

    def fingerprint(self, weight_key: Callable[[Weight], Any] = lambda weight: weight.key) -> str:
        """A hash of all that determines the result."""
        index = {node: number for number, node in enumerate(self.nodes)}
        return digest(
            [
                (
                    node.op,
                    [index[item] for item in node.inputs],
                    sorted(node.attrs.items()),
                    [(role, weight_key(weight)) for role, weight in sorted(node.weights.items())],
                    node.range and (node.range.low, node.range.high, node.range.scores),
                )
                for node in self.nodes
            ]
        )


def _in_running_order(output: Node, stop: Node | None = None) -> tuple[Node, ...]:
    ordered: dict[Node, None] = {}
    pending = [(output, False)]
    while pending:
        node, expanded = pending.pop()
        if expanded or node is stop:
            ordered[node] = None
        elif node not in ordered:
            pending.append((node, True))
            pending.extend((item, False) for item in reversed(node.inputs))
    return tuple(ordered)
