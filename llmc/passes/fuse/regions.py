"""Finds single-input regions of a graph, and replaces those that a recognizer accepts."""

from collections.abc import Callable, Iterator

from llmc.compiler.ir import Graph, Node

Replacement = Callable[[Node, Node], Node]  # (the region's last node, its input) -> the new node


def replace_regions(
    graph: Graph, allowed: Callable[[Node], bool], recognize: Callable[[Graph], Replacement | None], marker: set[str]
) -> Graph:
    """Returns the graph with each region that `recognize` accepts replaced. Equal regions are tested only once.

    A region is a subgraph of `allowed` nodes that has one input and contains a `marker` op.
    """
    order = {node: number for number, node in enumerate(graph)}
    verdicts: dict[str, Replacement | None] = {}
    found: dict[Node, tuple[Node, Replacement]] = {}
    taken: set[Node] = set()
    for end in reversed(graph.nodes):
        if end in taken or end.is_table:
            continue
        for start, inside in _regions(end, allowed, order):
            if start.size != end.size or not any(node.op in marker for node in inside):
                continue
            region = graph.between(start, end)
            if region.key not in verdicts:
                verdicts[region.key] = recognize(region)
            if replacement := verdicts[region.key]:
                found[end] = start, replacement
                taken |= inside
                break

    rebuilt: dict[Node, Node] = {}

    def substitute(original: Node, node: Node) -> Node:
        if original in found:
            start, replacement = found[original]
            node = replacement(original, rebuilt[start])
        rebuilt[original] = node
        return node

    return graph.rebuild(substitute)


def _regions(end: Node, allowed: Callable[[Node], bool], order: dict[Node, int]) -> Iterator[tuple[Node, set[Node]]]:
    """Yields each dominator of `end` (a node on every path to it), nearest first, with the nodes in between."""
    frontier, inside = {end}, set()
    while frontier and allowed(latest := max(frontier, key=order.__getitem__)):
        if not all(allowed(item) for item in latest.inputs if item.is_table):
            return
        inside |= {latest, *(item for item in latest.inputs if item.is_table)}
        frontier = (frontier | set(latest.inputs)) - inside
        if len(frontier) == 1:
            yield next(iter(frontier)), set(inside)
