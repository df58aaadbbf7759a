"""Adapters that are chosen at run time, as updates on a program's linear nodes."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Mapping
from functools import partial

from llmc.compiler.adapters.fitting import AdaptedMatrix, Adapter
from llmc.compiler.ir import Graph, Node, Program, Update
from llmc.compiler.weights import AdaptedWeight, TransposedWeight, made_from
from llmc.errors import UnsupportedError

log = logging.getLogger("llmc")


def attach_adapters(program: Program, adapters: Mapping[str, Adapter]) -> Program:
    """Returns the traced program with an update on each linear node that an adapter changes."""
    for adapter in adapters.values():
        _check_reach(program.graph, adapter)
    calls: Counter[str] = Counter()

    def attach(node: Node) -> Node | None:
        found = {name: adapter.matrices.get(node.module) for name, adapter in adapters.items()}
        factors = {name: matrix.factors for name, matrix in found.items() if matrix and _multiplies_by(node, matrix)}
        if not factors:
            return None
        # Passes may change the factors of each call of a module in another way.
        calls[node.module] += 1
        name = node.module if calls[node.module] == 1 else f"{node.module}.call_{calls[node.module]}"
        return node.replace(updates=(Update(name, factors),))

    return program.rewrite(attach)


def _multiplies_by(node: Node, matrix: AdaptedMatrix) -> bool:
    if node.op != "linear":
        return False
    weight = node.weight
    return (weight.source if matrix.transposed and isinstance(weight, TransposedWeight) else weight) is matrix.base


def _check_reach(graph: Graph, adapter: Adapter) -> None:
    """Refuses a matrix that the model uses other than as a linear layer, and warns of those that text never reaches."""
    matrices = adapter.matrices
    reached = {node.module for node in graph if node.module in matrices and _multiplies_by(node, matrices[node.module])}
    others = [module for module in matrices if module not in reached]
    used = {part for weight in graph.weights for part in made_from(weight)} if others else set()
    for module in others:
        if matrices[module].base in used:
            raise UnsupportedError(
                f"{adapter.folder} adapts {module}, which this model does not run as a plain linear layer, so it "
                "cannot be switched at run time. Use --merge-adapter."
            )
    if not reached:
        raise UnsupportedError(f"{adapter.folder} adapts nothing that text reaches, only {others[0]} and the like.")
    if others:
        log.warning("%s also adapts %d module(s) that text never reaches: %s.", adapter.folder, len(others), others[0])


def updates_of(program: Program | Graph) -> list[Update]:
    return list({update.name: update for node in program.find() for update in node.updates}.values())


def adapter_names(program: Program | Graph) -> list[str]:
    return list(dict.fromkeys(name for update in updates_of(program) for name in update.factors))


def graph_with_adapter(graph: Graph, adapter: str) -> Graph:
    """Returns what the graph computes with one adapter, for the interpreter. Its nodes match the graph's in order."""

    def merge(node: Node) -> Node | None:
        changes = [(update.start, update.factors[adapter]) for update in node.updates if adapter in update.factors]
        return node.replace(updates=()).with_weights(weight=AdaptedWeight(node.weight, changes)) if changes else None

    return graph.rewrite(merge)


def with_adapter(program: Program, adapter: str) -> Program:
    return program.map_graphs(partial(graph_with_adapter, adapter=adapter))
