"""Collects one program's instructions, as the rules emit them."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from llmc.compiler.ir import Graph, Node
from llmc.compiler.weights import Weight
from llmc.targets.native.format import UNARY, Kind
from llmc.targets.native.instructions import Instruction
from llmc.targets.native.storage import Storage
from llmc.targets.native.views import Buffer, Dims, View


@dataclass
class Shared:
    """What the programs of the base model and of its adapters have in common."""

    planes: int  # of int8 that activations are rounded to: two give 16 bits
    factor_bits: int  # of an adapter's floats
    first_states: Mapping[int, int]  # slot -> the index of its first state
    storage: Storage = field(default_factory=Storage)
    derived: dict[Weight, Weight] = field(default_factory=dict)


class Builder:
    def __init__(self, graph: Graph, shared: Shared, adapter: str | None) -> None:
        self.graph, self.shared, self.adapter = graph, shared, adapter
        self.instructions: list[Instruction] = []
        self.values: dict[Node, View] = {}
        self.stored_slots: set[int] = set()
        self.recurred: dict[int, View] = {}  # the result for each recurrent slot, which equal nodes share
        self.multiplied = {node.weight for node in graph.find("linear")}
        self._last: dict[Node, Instruction] = {}  # the instruction that gives a node's value, if it can take on more

    def emit(self, kind: Kind, shape: Dims, *inputs: View | None, **fields: Any) -> View:
        result = self.new(shape)
        self.instructions.append(Instruction(kind, result, list(inputs), **fields))
        return result

    def new(self, shape: Dims) -> View:
        return View.whole(Buffer(math.prod(shape)), shape)

    def copy(self, source: View, place: View) -> View:
        self.instructions.append(Instruction(Kind.UNARY, place, [source], UNARY.index("copy")))
        return place

    def dense(self, node: Node) -> View:
        if not self.values[node].is_dense:
            self.values[node] = self.copy(self.values[node], self.new(node.shape))
        return self.values[node]

    def dense_rows(self, node: Node) -> View:
        return self.values[node] if self.values[node].has_dense_rows else self.dense(node)

    def constant(self, node: Node, role: str) -> View | None:
        return self.shared.storage.constant(node.weights[role]) if role in node.weights else None

    def state(self, node: Node) -> int:
        return self.shared.first_states[node.attrs["slot"]]

    def offer_for_fusion(self, node: Node) -> None:
        """Lets the node's only user extend the latest instruction, instead of adding one."""
        if len(self.graph.users[node]) == 1 and node is not self.graph.output:
            self._last[node] = self.instructions[-1]

    def fusable(self, node: Node, user: Node, fits: Callable[[Instruction], bool]) -> Instruction | None:
        found = self._last.get(node)
        return found if found and fits(found) and node.shape == user.shape and user.inputs.count(node) == 1 else None

    def fuse(self, extended: Instruction, user: Node) -> View:
        """Moves an extended instruction to the end, after any input that it has gained, and returns its result."""
        self.instructions.remove(extended)
        self.instructions.append(extended)
        self.offer_for_fusion(user)
        assert extended.result
        return extended.result
