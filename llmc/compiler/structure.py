"""Finds where a decoder can be cut into stages, from the graph's structure alone."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import pairwise

import torch

from llmc.compiler.ir import MAIN, Graph, GraphError, Node, Program, nodes_needed
from llmc.compiler.ir.graph import Rule
from llmc.compiler.weights import ArrayWeight, ComputedWeight, Weight, slice_rows
from llmc.errors import UnsupportedError


@dataclass(frozen=True)
class Sections:
    """A model cut into graphs, each of which feeds the next."""

    embedding: Graph  # ids to hidden
    layers: tuple[Graph, ...]
    final: Graph  # after the last layer, up to the head's input: usually one norm
    head: Graph  # one linear, then elementwise ops

    @property
    def all(self) -> list[Graph]:
        return [self.embedding, *self.layers, self.final, self.head]


def chain(graphs: Sequence[Graph]) -> Graph:
    """Returns one graph that runs these in turn. Each input reads the latest earlier output of its name, if any."""
    outputs, inputs = dict(graphs[0].outputs), graphs[0].further_inputs
    for graph in graphs[1:]:
        if twice := outputs.keys() & graph.further_outputs.keys():
            raise GraphError(f"two of the chained graphs have an output named {min(twice)}")
        rebuilt = {node: outputs.get(name) or inputs.setdefault(name, node) for name, node in graph.inputs.items()}
        for node in graph:
            if node not in rebuilt:
                rebuilt[node] = node.replace(inputs=tuple(rebuilt[item] for item in node.inputs))
        outputs |= {name: rebuilt[node] for name, node in graph.outputs.items()}
    return Graph(outputs[MAIN], outputs)


def _main_path(graph: Graph) -> list[Node]:
    """Returns the nodes that the main output depends on, except tables and further inputs, which any stage can read."""
    further = set(graph.further_inputs.values())
    return [node for node in nodes_needed([graph.output]) if not node.is_table and node not in further]


def cut_points(graph: Graph) -> list[Node]:
    """Returns the nodes at which only one vector is live: the residual stream, between blocks."""
    flowing = _main_path(graph)
    index = {node: number for number, node in enumerate(flowing)}
    cuts, furthest = [], 0
    for number, node in enumerate(flowing):
        if furthest <= number and len(node.shape) == 1 and node.dtype == "float":
            cuts.append(node)
        furthest = max([furthest, *(index.get(user, 0) for user in graph.users[node])])
    return cuts


def per_token_nodes(graph: Graph) -> set[Node]:
    """Returns the nodes whose value varies by token, which excludes constants and what is computed only from them."""
    varying: set[Node] = set()
    for node in graph:
        if node.op == "input" or node.position_tables or not varying.isdisjoint(node.inputs):
            varying.add(node)
    return varying


def tail_inputs(graph: Graph) -> list[Node]:
    """Returns the vectors after which no op mixes tokens. Prefill drops all rows but the last there.

    In a decoder they are the last attention's result, and the residual stream beside it. Further outputs keep all rows.
    """
    varying, whole = per_token_nodes(graph), set(graph.further_outputs.values())
    tail: set[Node] = set()
    for node in reversed(graph.nodes):
        on_vectors = node.inputs and all(len(item.shape) == 1 for item in (node, *node.inputs))
        needs_all_rows = node.states or node.position_tables or node in whole
        if on_vectors and not needs_all_rows and tail.issuperset(graph.users[node]):
            tail.add(node)
    edge = [node for node in graph if node is graph.output or not tail.isdisjoint(graph.users[node])]
    return [node for node in edge if node in varying and node not in tail]


def routers(graph: Graph) -> set[Node]:
    """Returns the nearest linear nodes that the scores of a top-k come from."""
    return _nearest_linears(graph.find("top_k"), lambda node: () if node.op.endswith("_norm") else node.inputs)


def key_value_output_projections(graph: Graph) -> set[Node]:
    """Returns the linear nodes that give attention its keys and values, and those that read its result."""
    attention = graph.find("attention")
    writers = _nearest_linears([item for node in attention for item in node.inputs[1:]], lambda node: node.inputs)
    results = [user for node in attention for user in graph.users[node]]
    return writers | _nearest_linears(results, graph.users.__getitem__)


def _nearest_linears(starts: Sequence[Node], neighbours: Callable[[Node], Sequence[Node]]) -> set[Node]:
    found, pending, seen = set(), list(starts), set(starts)
    while pending:
        node = pending.pop()
        if node.op == "linear":
            found.add(node)
        elif not (node.matrices or node.states):
            pending += (unseen := set(neighbours(node)) - seen)
            seen |= unseen
    return found


def matrix_nodes(program: Program | Graph) -> list[Node]:
    """Returns the nodes that multiply by a matrix: linears and experts."""
    return [node for node in program.find() if node.traits.matrices]


def active_elements(node: Node) -> int:
    """Returns how many of a matrix node's weights one token is multiplied by."""
    return node.weight.size // node.experts * (node.inputs[1].size if node.traits.routed else 1)


def head_of(graph: Graph) -> Node:
    """Returns the linear node that makes the logits."""
    heavy = [node for node in _main_path(graph) if not node.traits.elementwise]
    if heavy[-1].op != "linear":
        raise UnsupportedError(f"The model's logits come from {heavy[-1]}, and llmc needs them from a linear layer.")
    return heavy[-1]


def section_ends(graph: Graph) -> list[Node]:
    """Returns the last node of the embedding, of each layer, and of what comes before the head."""
    head = head_of(graph)
    cuts = cut_points(graph)
    order = {node: number for number, node in enumerate(graph)}
    layered = [node for node in _main_path(graph) if node.layer is not None]
    before = [node for node in cuts if not layered or order[node] < order[layered[0]]]
    if not layered or not before or head.inputs[0] not in cuts:
        raise UnsupportedError("The model is not an embedding, then a list of layers, then a head: llmc cannot cut it.")

    last_of_layer = {node.layer: node for node in layered}
    ends = [node for node in cuts if last_of_layer.get(node.layer) is node]
    if not ends or ends[-1] is not layered[-1]:
        ends.append(next(node for node in cuts if order[node] >= order[layered[-1]]))
    return [before[-1], *ends, head.inputs[0]]


def split_sections(graph: Graph) -> Sections:
    ends = section_ends(graph)
    spans = list(pairwise([*ends, graph.output]))
    first, *later = _outputs_by_section(graph, [*ends, graph.output])
    *layers, final, head = (graph.between(*span, outputs) for span, outputs in zip(spans, later, strict=True))
    return Sections(Graph(ends[0], first), tuple(layers), final, head)


def split_layers(chunk: Graph) -> list[Graph]:
    """Returns a chunk's layers, and then what follows them. Layers that share a further value stay in one graph."""
    layered = [node for node in _main_path(chunk) if node.layer is not None]
    last_of_layer = {node.layer: node for node in layered}
    ends = [node for node in cut_points(chunk) if last_of_layer.get(node.layer) is node and node is not chunk.output]
    ends = [chunk.input, *ends, chunk.output]
    try:
        early, *outputs = _outputs_by_section(chunk, ends)
    except UnsupportedError:
        return [chunk]
    outputs[0] |= early
    return [chunk.between(*span, further) for span, further in zip(pairwise(ends), outputs, strict=True)]


def _outputs_by_section(graph: Graph, ends: Sequence[Node]) -> list[dict[str, Node]]:
    """Returns the further outputs of each section. Each belongs to the first section that can compute it."""
    found: list[dict[str, Node]] = [{} for _ in ends]
    if not graph.further_outputs:
        return found
    path = {node: number for number, node in enumerate(_main_path(graph))}
    edges = [path[end] for end in ends]
    for name, output in graph.further_outputs.items():
        branch = nodes_needed([output], path)
        read = [path[item] for item in (output, *(item for node in branch for item in node.inputs)) if item in path]
        section = bisect_left(edges, max(read, default=0))
        if section and min(read) < edges[section - 1]:
            raise UnsupportedError(f"The output {name} reads values of several layers, so llmc cannot cut the model.")
        found[section][name] = output
    return found


def slice_head(head: Graph, start: int, stop: int) -> Graph:
    """Returns the head for one range of the vocabulary."""
    vocabulary = head.output.shape[0]

    def part(weight: Weight) -> Weight:
        return slice_rows(weight, start, stop) if weight.rows == vocabulary else weight

    def sliced(node: Node) -> Node:
        weights = {role: part(item) for role, item in node.weights.items()}
        return node.replace(weights=weights, updates=tuple(update.sliced(start, stop) for update in node.updates))

    return head.rewrite(sliced)


def even_ranges(total: int, parts: int, multiple: int = 1) -> list[tuple[int, int]]:
    """Returns `parts` ranges that cover `total`, the longer ones first, each starting on a multiple."""
    units = -(-total // multiple)
    sizes = [units // parts + (part < units % parts) for part in range(parts)]
    edges = [min(total, multiple * sum(sizes[:part])) for part in range(parts + 1)]
    return [(start, stop) for start, stop in pairwise(edges) if start < stop]


def position_switch(program: Program | Graph) -> int:
    """Returns the sequence length past which position tables give their long rows (LongRoPE), or 0 if they never do."""
    return max((node.attrs.get("switch", 0) for node in program.find() if node.traits.position_tables), default=0)


def table_positions(graph: Graph) -> int:
    """Returns the longest sequence that the graph's position tables cover, or 0 if it has none."""
    tables = [node.weights[role] for node in graph for role in node.traits.position_tables]
    return min((table.rows for table in tables), default=0) - position_switch(graph)


def crop_positions(positions: int) -> Rule:
    """Returns a rule that drops the table rows, LongRoPE switch and windows that only longer sequences would use.

    Shared tables stay shared.
    """

    @cache
    def cropped(table: Weight, rows: int) -> Weight:
        if isinstance(table, ArrayWeight):
            return ArrayWeight(table.values[:rows], table.name)
        return ComputedWeight(torch.clone, slice_rows(table, 0, min(rows, table.rows)))

    def crop(node: Node) -> Node | None:
        if roles := node.traits.position_tables:
            if positions <= node.attrs.get("switch", 0):
                node = node.with_attrs(switch=0)
            rows = node.attrs.get("switch", 0) + positions
            return node.with_weights(**{role: cropped(node.weights[role], rows) for role in roles})
        if node.states and node.attrs.get("window", 0) >= positions:
            return node.with_attrs(window=0)
        return None

    return crop
