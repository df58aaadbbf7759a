"""Merges linears that share an input, such as the q, k and v projections, into one matrix product."""

from collections import defaultdict
from dataclasses import dataclass, replace
from itertools import accumulate

import torch

from llmc.compiler.ir import Graph, Node, Program
from llmc.compiler.pipeline import Context, Pass
from llmc.compiler.weights import ArrayWeight, concat_rows


@dataclass(frozen=True)
class MergeLinears(Pass):
    """Merges linears that share an input, so that a CPU engine quantizes the input and starts its threads once.

    q = linear(x, Wq); k = linear(x, Wk)  ->  qk = linear(x, [Wq; Wk]); q = slice(qk); k = slice(qk)
    """

    def run(self, program: Program, context: Context) -> Program:
        return program.map_graphs(merge_linears)


def merge_linears(graph: Graph) -> Graph:
    groups: dict[tuple[Node, str], list[Node]] = defaultdict(list)
    for node in graph.find("linear"):
        groups[node.inputs[0], node.weight.storage].append(node)
    merged: dict[Node, Node] = {}

    def as_slice(original: Node, node: Node) -> Node | None:
        group = groups[original.inputs[0], original.weight.storage] if original.op == "linear" else []
        if len(group) < 2:
            return None
        if group[0] not in merged:
            merged[group[0]] = _stacked(group, node.inputs[0])
        stop = list(accumulate(member.weight.rows for member in group))[group.index(original)]
        axis = len(node.shape) - 1
        part = node.beside("slice", merged[group[0]], axis=axis, start=stop - node.weight.rows, stop=stop)
        return part.replace(range=node.range)

    return graph.rebuild(as_slice)


def _stacked(group: list[Node], x: Node) -> Node:
    weights = {"weight": concat_rows([node.weight for node in group])}
    if any("bias" in node.weights for node in group):
        biases = [node.weights.get("bias") or ArrayWeight(torch.zeros(node.weight.rows)) for node in group]
        weights["bias"] = concat_rows(biases)
    module = "+".join([group[0].module, *(node.module.rpartition(".")[2] for node in group[1:])])
    placed = zip(group, accumulate((node.weight.rows for node in group), initial=0), strict=False)
    updates = tuple(replace(update, start=row + update.start) for node, row in placed for update in node.updates)
    return Node("linear", (x,), weights=weights, module=module, layer=group[0].layer, updates=updates)
