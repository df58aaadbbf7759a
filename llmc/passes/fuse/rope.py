"""Recognizes RoPE by running each candidate region on a probe, and reads its cos and sin tables off the results."""

from functools import partial

import torch
from torch import Tensor

from llmc.compiler.interpreter import Batch, run_graph
from llmc.compiler.ir import Graph, Node
from llmc.compiler.structure import position_switch
from llmc.compiler.weights import ArrayWeight, Weight
from llmc.passes.fuse.regions import Replacement, replace_regions

_MOVES = {"reshape", "transpose", "slice", "concat", "neg", "add", "sub"}
_POSITIONS_AT_ONCE = 256


def fuse_rope(graph: Graph) -> Graph:
    return replace_regions(graph, _is_linear, partial(_recognize, tables={}), {"position"})


def _is_linear(node: Node) -> bool:
    if node.op == "position":
        return isinstance(node.weight, ArrayWeight)
    tables = sum(item.is_table for item in node.inputs)
    return (node.op == "mul" and tables == 1) or (node.op in _MOVES and not tables)


def _recognize(region: Graph, tables: dict[str, Weight]) -> Replacement | None:
    if len(region.output.shape) > 2:
        return None
    # A LongRoPE table is probed as one plain table, with the long rows after the short ones.
    switch = position_switch(region)
    region = region.rewrite(lambda node: node.with_attrs(switch=0) if node.op == "position" else None)
    heads = (1, *region.output.shape)[-2:]
    positions = min(node.weight.rows for node in region.find("position"))
    probe = torch.randn(heads, generator=torch.Generator().manual_seed(0))

    def responses(graph: Graph, x: Tensor, start: int) -> Tensor:
        count = min(_POSITIONS_AT_ONCE, positions - start)
        fed = x.reshape(graph.input.shape).expand(count, *graph.input.shape)
        return run_graph(graph, fed, Batch([count], start=start)).reshape(count, *heads)

    starts = range(0, positions, _POSITIONS_AT_ONCE)
    changed = (responses(region, probe, starts[-1]) != probe).flatten(0, 1).any(0).nonzero()
    turned = int(changed.max()) + 1 if len(changed) else 0
    for pairs in dict.fromkeys([turned // 2, heads[1] // 2]):
        for interleaved in (False, True) if pairs else ():
            first = slice(0, 2 * pairs, 2) if interleaved else slice(0, pairs)
            second = slice(1, 2 * pairs, 2) if interleaved else slice(pairs, 2 * pairs)
            unit = torch.zeros(heads)
            unit[:, first] = 1
            table = torch.cat([responses(region, unit, start)[:, 0].clone() for start in starts])
            if not table[:, second].any():  # a plain product with a table
                continue
            cos, sin = ArrayWeight(table[:, first], "cos"), ArrayWeight(table[:, second], "sin")
            weights = {"cos": tables.setdefault(cos.key, cos), "sin": tables.setdefault(sin.key, sin)}
            replacement = partial(_rope, heads=heads, weights=weights, interleaved=interleaved)
            fused = Graph(replacement(region.output, region.input))
            if all(
                torch.allclose(responses(region, probe, start), responses(fused, probe, start), atol=1e-5)
                for start in starts
            ):
                return partial(replacement, switch=switch)
    return None


def _rope(end: Node, start: Node, heads: tuple[int, ...], weights: dict[str, Weight], **attrs: int) -> Node:
    return end.beside("rope", start.reshaped(heads), weights=weights, **attrs).reshaped(end.shape)
