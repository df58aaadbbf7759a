"""Removes large biases from attention's keys, where they would use up float16's precision in keys and scores."""

from __future__ import annotations

import torch

from llmc.compiler.interpreter import Batch, evaluate
from llmc.compiler.ir import Graph, Node
from llmc.compiler.structure import position_switch
from llmc.compiler.weights import ArrayWeight

_HARMLESS_BIAS = 16
_ON_THE_WAY = ("rope", "reshape", "transpose")


def centre_key_biases(graph: Graph) -> tuple[Graph, list[str]]:
    """Returns the graph without its large key biases, and the modules that had one.

    k = rope(linear(x) + b)  ->  k = rope(linear(x)) + position[rope(b) - rope(b) at position 0]

    Subtracting one vector from every key shifts all of a query's scores alike, which softmax ignores. That does not
    hold with a soft cap or sinks, so those layers keep their bias. Models put such biases in the RoPE channels that
    rotate slowest, so the table's values are small.
    """
    paths = {node: path for node in graph.find("attention") if (path := _path_from_bias(graph, node))}
    switch = position_switch(graph)
    linears = {path[0] for path in paths.values()}

    def centre(original: Node, node: Node) -> Node | None:
        if original in linears:
            return node.with_weights(bias=None)
        if original not in paths or not (table := _rotated_bias(paths[original], switch)):
            return None
        query, key, value = node.inputs
        offsets = node.beside("position", weights={"weight": table}, switch=switch)
        return node.replace(inputs=(query, node.beside("add", key, offsets), value))

    return graph.rebuild(centre), [path[0].where for path in paths.values()]


def _path_from_bias(graph: Graph, attention: Node) -> list[Node]:
    """Returns the nodes from a linear with a large bias to the keys, or [] if that bias cannot be removed."""
    path = [attention.inputs[1]]
    while path[0].op in _ON_THE_WAY:
        path.insert(0, path[0].inputs[0])
    private = attention.inputs.count(path[-1]) == 1 and all(len(graph.users[node]) == 1 for node in path)
    bias = path[0].weights.get("bias") if path[0].op == "linear" else None
    large = bias is not None and bias.read().abs().max() > _HARMLESS_BIAS
    ignores_shifts = not attention.attrs["softcap"] and "sinks" not in attention.weights
    return path if large and private and ignores_shifts else []


def _rotated_bias(path: list[Node], switch: int) -> ArrayWeight | None:
    """Returns a table of the bias after RoPE, minus its value at position 0, or None if there is no RoPE."""
    rows = [node.weights["cos"].rows for node in path if node.op == "rope"]
    if not rows:
        return None
    linear, parts = path[0], []
    for length in [switch, min(rows) - switch] if switch else [min(rows)]:
        bias = linear.weights["bias"].read().expand(length, *linear.shape)
        (rotated,) = evaluate([path[-1]], {linear: bias}, Batch([length]))
        parts.append(rotated - rotated[0])
    return ArrayWeight(torch.cat(parts), "key_bias")
