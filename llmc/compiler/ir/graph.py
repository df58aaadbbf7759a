"""A graph: its named outputs, and everything that they depend on."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from typing import Any

from llmc.compiler.ir.node import GraphError, Node, nodes_needed, structure_of
from llmc.compiler.ir.ops.sources import MAIN
from llmc.compiler.weights import Weight
from llmc.compiler.work_cache import digest

Rule = Callable[[Node], Node | None]


class Graph:
    """The nodes that the outputs depend on, in topological order.

    The input and the output named `MAIN` carry the ids, the hidden state or the logits. `outputs` adds others.
    """

    def __init__(self, output: Node, outputs: Mapping[str, Node] | None = None) -> None:
        self.outputs = {MAIN: output} | {name: node for name, node in (outputs or {}).items() if name != MAIN}
        if wrong := [name for name in self.outputs if not name.isidentifier()]:
            raise GraphError(f"an output's name must be an identifier, not {wrong[0]!r}")
        self.nodes = tuple(nodes_needed(self.outputs.values()))

    @property
    def output(self) -> Node:
        return self.outputs[MAIN]

    @cached_property
    def inputs(self) -> dict[str, Node]:
        """The input nodes by name, the main one first."""
        nodes = self.find("input")
        names = [node.attrs["name"] for node in nodes]
        for name in (MAIN, *names):
            if (count := names.count(name)) != 1:
                named = "" if name == MAIN else f" named {name}"
                raise GraphError(f"the graph that ends in {self.output} has {count} inputs{named}, and must have one")
        return dict(sorted(zip(names, nodes, strict=True), key=lambda item: item[0] != MAIN))

    @property
    def input(self) -> Node:
        return self.inputs[MAIN]

    @property
    def further_inputs(self) -> dict[str, Node]:
        return {name: node for name, node in self.inputs.items() if name != MAIN}

    @property
    def further_outputs(self) -> dict[str, Node]:
        return {name: node for name, node in self.outputs.items() if name != MAIN}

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
        return {"nodes": self.nodes, "outputs": self.outputs}  # in this order, pickling a deep graph does not recurse

    def find(self, op: str | None = None, module: str | None = None) -> list[Node]:
        return [node for node in self.nodes if node.matches(op, module)]

    def rewrite(self, rule: Rule) -> Graph:
        """Returns the graph with `rule` applied to each node, inputs first. It gives a replacement or None."""
        return self.rebuild(lambda _original, node: rule(node))

    def rebuild(self, rule: Callable[[Node, Node], Node | None]) -> Graph:
        """Works like `rewrite`, but calls `rule(original, node)`, so that it can look up results keyed by old nodes."""
        rebuilt: dict[Node, Node] = {}
        for original in self.nodes:
            inputs = tuple(rebuilt[item] for item in original.inputs)
            node = original if inputs == original.inputs else original.replace(inputs=inputs)
            result = rule(original, node)
            if result is not None and not isinstance(result, Node):
                raise GraphError(f"the rule for {node} returned {type(result).__name__}, not a Node or None")
            rebuilt[original] = result or node
        return self.with_outputs(rebuilt.__getitem__)

    def with_outputs(self, replacement: Callable[[Node], Node]) -> Graph:
        """Returns the graph that ends in each output's replacement, under the same names."""
        outputs = {name: replacement(node) for name, node in self.outputs.items()}
        return Graph(outputs[MAIN], outputs)

    def between(self, start: Node, end: Node, outputs: Mapping[str, Node] | None = None) -> Graph:
        """Returns the part that computes `end`, and any further `outputs`, from `start` and the further inputs."""
        rebuilt = {start: Node("input", attrs={"shape": start.shape, "dtype": start.dtype}, range=start.range)}
        for node in nodes_needed([end, *(outputs or {}).values()], [start]):
            rebuilt[node] = node.replace(inputs=tuple(rebuilt[item] for item in node.inputs))
        return Graph(rebuilt[end], {name: rebuilt[node] for name, node in (outputs or {}).items()})

    @cached_property
    def key(self) -> str:
        return self.fingerprint()

    def fingerprint(self, weight_key: Callable[[Weight], Any] = lambda weight: weight.key) -> str:
        """Returns a hash of all that determines the outputs."""
        places = [(name, self.nodes.index(node)) for name, node in self.outputs.items()]
        return digest(structure_of(self.nodes, weight_key), places)
