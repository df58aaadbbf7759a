"""A program: one graph from ids to logits, until it is cut into stages."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from llmc.compiler.ir.graph import Graph, Rule
from llmc.compiler.ir.node import GraphError, Node
from llmc.compiler.weights import Weight, origin
from llmc.shapes import Shape


@dataclass(frozen=True)
class Stage:
    """A separately compiled part of the model. The embedding feeds the chunks in turn, and the last feeds each head."""

    name: str
    role: Literal["model", "embedding", "chunk", "head"]
    graph: Graph
    shapes: tuple[Shape, ...] = ()  # the static shapes to compile; their cache size is 0 outside chunks

    @property
    def weight_bytes(self) -> int:
        return sum(weight.nbytes for weight in self.graph.weights)

    @property
    def elements(self) -> int:
        return sum(weight.size for weight in self.graph.weights)


@dataclass(frozen=True)
class Program:
    stages: tuple[Stage, ...]

    @classmethod
    def of(cls, graph: Graph) -> Program:
        return cls((Stage("model", "model", graph),))

    @property
    def graph(self) -> Graph:
        if len(self.stages) != 1:
            raise GraphError("the program is already cut into stages: use `stages`, or run before `chunk`")
        return self.stages[0].graph

    @property
    def weight_bytes(self) -> int:
        """The size of all weights, counting a tied or sliced weight once."""
        stored: set[Weight] = {origin(weight)[0] for stage in self.stages for weight in stage.graph.weights}
        return sum(weight.nbytes for weight in stored)

    @property
    def vocabulary(self) -> int:
        """The number of a token's logits, over all the slices of the head."""
        return sum(stage.graph.output.size for stage in self.stages if stage.role in ("head", "model"))

    def with_role(self, role: str) -> list[Stage]:
        return [stage for stage in self.stages if stage.role == role]

    def find(self, op: str | None = None, module: str | None = None) -> list[Node]:
        return [node for stage in self.stages for node in stage.graph.find(op, module)]

    def rewrite(self, rule: Rule) -> Program:
        return self.map_graphs(lambda graph: graph.rewrite(rule))

    def map_graphs(self, function: Callable[[Graph], Graph]) -> Program:
        return self.map_stages(lambda stage: {"graph": function(stage.graph)})

    def map_stages(self, changes: Callable[[Stage], dict[str, Any]]) -> Program:
        return Program(tuple(dataclasses.replace(stage, **changes(stage)) for stage in self.stages))
