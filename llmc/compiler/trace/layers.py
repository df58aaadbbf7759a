"""Numbers a model's layers, and rewrites the graph so that each layer reads only the output of the one before."""

from __future__ import annotations

from collections import defaultdict

from llmc.compiler.ir import Graph, Node

_BEFORE_LAYERS = -1


def list_of(module: str) -> str | None:
    """Returns the path of the outermost list of modules that this module is in."""
    parts = module.split(".")
    return next((".".join(parts[:depth]) for depth, part in enumerate(parts) if part.isdigit()), None)


def layer_lists(graph: Graph) -> set[str]:
    """Returns the paths of the module lists that hold a token-mixing op. Each call of an entry is a layer."""
    return {path for node in graph if node.states and (path := list_of(node.module)) is not None}


def as_chain(graph: Graph) -> Graph:
    """Returns a graph in which exactly one vector passes from each layer to the next, so that it can be cut there.

    Whatever else a later layer needs (its own embedding, an earlier layer's keys and values) is joined to the hidden
    state at the end of a layer, and sliced off it in the next.
    """
    stages = _stages(graph)
    last_read = {node: max((stages[user] for user in graph.users[node]), default=stages[node]) for node in stages}
    members: dict[int, list[Node]] = defaultdict(list)
    for node, stage in stages.items():
        members[stage].append(node)
    order = sorted(members)
    leaving = {stage: [node for node in stages if stages[node] <= stage < last_read[node]] for stage in order[:-1]}
    if all(_is_hidden_state(nodes, stage) for stage, nodes in leaving.items()):
        return graph

    rebuilt: dict[Node, Node] = {}
    for stage, following in zip(order, [*order[1:], None], strict=True):
        layer = None if stage == _BEFORE_LAYERS else stage
        for node in members[stage]:
            inputs = tuple(rebuilt.get(item, item) for item in node.inputs)
            rebuilt[node] = node.replace(inputs=inputs, layer=node.layer if following is None else layer)
        if following is not None:
            nodes = leaving[stage]
            rebuilt.update(zip(nodes, _carried([rebuilt[node] for node in nodes], layer, following), strict=True))
    return Graph(rebuilt[graph.output])


def _stages(graph: Graph) -> dict[Node, int]:
    """Returns the layer of each node. A node outside the layers joins the last layer that it depends on.

    Embedding lookups, and values computed from positions alone, go before the first layer.
    """
    stages: dict[Node, int] = {}
    positional: set[Node] = set()
    for node in graph:
        if node.op != "input" and positional.issuperset(node.inputs):
            positional.add(node)
        if not node.is_table:
            early = node in positional or (node.traits.lookup_tables and node.inputs[0].op == "input")
            own = _BEFORE_LAYERS if early or node.layer is None else node.layer
            stages[node] = max([own, *(stages[item] for item in node.inputs if not item.is_table)])
    return stages


def _is_hidden_state(nodes: list[Node], stage: int) -> bool:
    layer = None if stage == _BEFORE_LAYERS else stage
    return len(nodes) == 1 and len(nodes[0].shape) == 1 and nodes[0].layer == layer


def _carried(nodes: list[Node], layer: int | None, following: int) -> list[Node]:
    """Returns the same values as nodes of the following layer, passed to it in one concatenated vector."""
    flat = [_reshaped(node, (node.size,), layer) for node in nodes]
    if len(flat) == 1:
        return [_reshaped(flat[0], nodes[0].shape, following)]
    joined = Node("concat", tuple(flat), {"axis": 0}, layer=layer)
    parts, start = [], 0
    for node in nodes:
        part = Node("slice", (joined,), {"axis": 0, "start": start, "stop": start + node.size}, layer=following)
        parts.append(part.reshaped(node.shape))
        start += node.size
    return parts


def _reshaped(node: Node, shape: tuple[int, ...], layer: int | None) -> Node:
    return node if node.shape == shape else Node("reshape", (node,), {"shape": shape}, layer=layer)
