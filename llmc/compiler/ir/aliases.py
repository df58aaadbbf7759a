"""Finds the nodes that hold equal values, even across being packed into the hidden state and sliced out again."""

from __future__ import annotations

from collections.abc import Hashable, Iterable

from llmc.compiler.ir.graph import Graph
from llmc.compiler.ir.node import Node
from llmc.compiler.weights import ArrayWeight

# A flattened value, as ranges (computation number, start, stop) of the results that it was sliced or joined from.
Pieces = tuple[tuple[int, int, int], ...]


def value_identities(graphs: Iterable[Graph]) -> dict[Node, Hashable]:
    """Returns an identity for each node. Equal identities guarantee equal values. Each graph feeds the next."""
    pieces: dict[Node, Pieces] = {}
    computations: dict[Hashable, int] = {}
    incoming: Pieces = ()
    for graph in graphs:
        for node in graph:
            operands = [pieces[item] for item in node.inputs]
            if node is graph.input and incoming:
                pieces[node] = incoming
            elif node.op == "reshape":
                pieces[node] = operands[0]
            elif node.op == "concat" and len(node.shape) == 1:
                pieces[node] = tuple(piece for operand in operands for piece in operand)
            elif node.op == "slice" and len(node.shape) == 1:
                pieces[node] = _sliced(operands[0], node.attrs["start"], node.attrs["stop"])
            else:
                number = computations.setdefault(_computation(node, operands), len(computations))
                pieces[node] = ((number, 0, node.size),)
        incoming = pieces[graph.output]
    return {node: (found, node.shape) for node, found in pieces.items()}


def _computation(node: Node, operands: list[Pieces]) -> Hashable:
    # Other weights are compared as objects, because computing their keys would read files.
    weights = {role: item.key if isinstance(item, ArrayWeight) else item for role, item in node.weights.items()}
    shapes = tuple(item.shape for item in node.inputs)
    return node.op, repr(node.attrs), tuple(operands), shapes, frozenset(weights.items()), node.updates


def _sliced(pieces: Pieces, start: int, stop: int) -> Pieces:
    kept, offset = [], 0
    for number, first, last in pieces:
        low, high = max(start - offset, 0), min(stop - offset, last - first)
        if low < high:
            kept.append((number, first + low, first + high))
        offset += last - first
    return tuple(kept)


def state_identities(graphs: Iterable[Graph]) -> dict[Node, Hashable]:
    """Returns an identity for each stateful node. Nodes with equal identities can share one copy of the state."""
    values = value_identities(graphs)
    return {
        node: tuple((spec.role, values[node if spec.recurrent else spec.source], spec.window) for spec in node.states)
        for node in values
        if node.states
    }
