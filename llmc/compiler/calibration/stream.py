"""Runs the whole calibration set through a graph, a few nodes at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from llmc.compiler.calibration.spilled import SpilledExperts
from llmc.compiler.calibration.store import Store
from llmc.compiler.interpreter import Batch, evaluate
from llmc.compiler.ir import Graph, Node, nodes_needed
from llmc.compiler.linalg import for_repeated_products, rough_dtype
from llmc.compiler.weights import Weight

BatchObserver = Callable[[Node, Tensor, Batch], Tensor | None]


def linear_groups(graph: Graph) -> list[list[Node]]:
    """Returns the nodes that multiply by a matrix, grouped by the value that they read, in running order.

    A stack of experts is a group of its own.
    """
    groups: dict[tuple[Node, ...], list[Node]] = {}
    for node in graph:
        if node.traits.matrices:
            groups.setdefault((node, node) if node.traits.routed else node.inputs[:1], []).append(node)
    return list(groups.values())


class Stream:
    """The calibration set's activations at one point in a graph: every value that a later node still needs.

    `substitutes` are read in place of the graph's own weights.
    """

    def __init__(
        self,
        graph: Graph,
        lengths: Sequence[Sequence[int]],
        device: str,
        spill_folder: Path | None,
        substitutes: Mapping[Weight, Weight] | None = None,
        scratch: Path | None = None,
    ) -> None:
        self.graph = graph
        self.lengths = lengths  # of each batch's sequences
        self.device = device
        self.substitutes = {} if substitutes is None else substitutes
        self.positions: Sequence[Tensor] = ()  # of each batch's tokens, where sequences do not count up from 0
        self.rough = False  # allows bfloat16 matrix products
        self.values: dict[Node, Store] = {}
        self._spill_folder = spill_folder
        self._scratch = scratch  # for stacks of experts, which are never held in memory
        self._computed: set[Node] = set()
        self._fed: dict[Node, Store] = {}

    def feed(self, node: Node, batches: Iterator[Tensor]) -> None:
        """Sets the value of a further input. Call it before `start_at`."""
        self._fed[node] = self._stored(batches)

    def start_at(self, node: Node, batches: Iterator[Tensor]) -> None:
        """Starts the stream at `node`, with these values. Later nodes may depend only on it and on further inputs."""
        self.values = {**self._fed, node: self._stored(batches)}
        self._computed = set(nodes_needed([node], ()))

    def is_ahead(self, node: Node) -> bool:
        """Returns whether the node has yet to be computed."""
        return node not in self._computed

    def read(self, node: Node) -> Iterator[Tensor]:
        return (value.to(self.device) for value in self.values[node])

    def replay(self, node: Node, observe: BatchObserver) -> None:
        """Calls `observe` on the stored batches of an input, which `advance` never computes and so never reports."""
        for index, value in enumerate(self.read(node)):
            observe(node, value, self._batch(index, {}, {}))

    def advance(self, *targets: Node, observe: BatchObserver | None = None) -> None:
        """Computes `targets` for every batch, loading only the weights that this needs."""
        needed = nodes_needed(targets, self.values)
        if not needed:
            return
        self._computed.update(needed)
        live = [
            node
            for node in (*self.values, *needed)
            if node in targets or not (node.is_table or self._computed.issuperset(self.graph.users[node]))
        ]
        fresh = {node: Store(self._spill_folder) for node in live if node not in self.values}
        read = {item for node in needed for item in node.inputs} & self.values.keys()
        held = {
            weight: self._load(weight, as_matrix=role in node.traits.matrices)
            for node in needed
            for role, weight in node.weights.items()
            if role not in node.traits.lookup_tables and not (node.traits.routed and role in node.traits.matrices)
        }
        stacks = {node.weight: self._stack(node) for node in needed if node.traits.routed}
        with torch.no_grad():
            for index in range(len(self.lengths)):
                batch = self._batch(index, held, stacks)
                known = {node: self.values[node][index].to(self.device) for node in read}
                observer = partial(_observe, observe, batch) if observe else None
                for store, value in zip(fresh.values(), evaluate(list(fresh), known, batch, observer), strict=True):
                    store.append(value)
        self.values = {node: fresh[node] if node in fresh else self.values[node] for node in live}

    def _batch(self, index: int, held: Mapping[Weight, Tensor], stacks: Mapping[Weight, Weight]) -> Batch:
        positions = self.positions[index] if self.positions else None
        substitutes = {**self.substitutes, **stacks}
        return Batch(self.lengths[index], held, self.device, substitutes=substitutes, positions=positions)

    def _stack(self, node: Node) -> Weight:
        weight = self.substitutes.get(node.weight, node.weight)
        dtype = rough_dtype(self.device) if self.rough else torch.float32
        return (
            SpilledExperts(weight, node.experts, self._scratch, dtype) if self._scratch and self.lengths[1:] else weight
        )

    def _stored(self, batches: Iterator[Tensor]) -> Store:
        store = Store(self._spill_folder)
        for value in batches:
            store.append(value)
        return store

    def _load(self, weight: Weight, as_matrix: bool) -> Tensor:
        values = self.substitutes.get(weight, weight).read().to(self.device)
        return for_repeated_products(values) if self.rough and as_matrix else values


def _observe(observe: BatchObserver, batch: Batch, node: Node, value: Tensor) -> Tensor | None:
    return observe(node, value, batch)
