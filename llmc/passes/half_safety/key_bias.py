"""Takes large biases out of the keys, where they would swamp both the keys and the scores."""

from __future__ import annotations

from llmc.compiler.interpreter import Batch, evaluate
from llmc.compiler.ir import Graph, Node
from llmc.compiler.weights import ArrayWeight

_HARMLESS_BIAS = 16
_ON_THE_WAY = ("rope", "reshape", "transpose")


def centre_key_biases(graph: Graph) -> tuple[Graph, list[str]]:
    """Also gives the modules that it changed.

    k = rope(linear(x) + b)  ->  k = rope(linear(x)) + position[rope(b) - rope(b) at position 0]

    Moving every key by one vector moves all of a query's scores alike, which softmax ignores. Models keep such biases
    in the channels that turn slowest, so little is left in the table.
    """
    paths = {node: path for node in graph.find("attention") if (path := _path_from_bias(graph, node))}
    linears = {path[0] for path in paths.values()}

    def centre(original: Node, node: Node) -> Node | None:
        if original in linears:
            return node.with_weights(bias=None)
        if original not in paths or not (table := _turned_bias(paths[original])):
            return None
        query, key, value = node.inputs
        offsets = node.beside("position", weights={"weight": table})
        return node.replace(inputs=(query, node.beside("add", key, offsets), value))

    return graph.rebuild(centre), [path[0].where for path in paths.values()]


def _path_from_bias(graph: Graph, attention: Node) -> list[Node]:
    """The nodes from a linear with a large bias to the keys, if nothing else reads them."""
    path = [attention.inputs[1]]
    while path[0].op in _ON_THE_WAY:
        path.insert(0, path[0].inputs[0])
    private = attention.inputs.count(path[-1]) == 1 and all(len(graph.users[node]) == 1 for node in path)
    bias = path[0].weights.get("bias") if path[0].op == "linear" else None
    large = bias is not None and bias.read().abs().max() > _HARMLESS_BIAS
    return path if large and private and not attention.attrs["softcap"] else []


def _turned_bias(path: list[Node]) -> ArrayWeight | None:
    """None where the keys do not turn, so that nothing is left."""
    lengths = [node.weights["cos"].rows for node in path if node.op == "rope"]
    if not lengths:
        return None
    linear, positions = path[0], min(lengths)
    bias = linear.weights["bias"].read().expand(positions, *linear.shape)
    (turned,) = evaluate([path[-1]], {linear: bias}, Batch([positions]))
    return ArrayWeight(turned - turned[0], "key_bias")
