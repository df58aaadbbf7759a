"""Rescales layers of one structure alike, so that a compiler that folds equal layers sees few different ones."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import pairwise

from llmc.compiler.ir import Graph, Node, nodes_needed
from llmc.compiler.structure import section_ends
from llmc.errors import UnsupportedError
from llmc.passes.half_safety import limits
from llmc.passes.half_safety.meter import NORMS, Figures, worst_of
from llmc.passes.half_safety.rescaling import Rescaling, norm_factor

Layer = list[Node]

# A factor that only another layer needs must leave a typical value this large, which is 128 times float16's smallest
# normal number.
_SMALLEST_TYPICAL = 2.0**-7


def uniform_rescaling(graph: Graph, figures: Mapping[Node, Figures]) -> Rescaling:
    """Returns a rescaling in which layers of one structure share their factors, unless that would lose precision.

    A value gets the smallest factor that it needs in any layer. Norms share a factor through each run of layers that
    one factor suits, which is usually two runs: the layers before the first massive activation, and those after it.
    """
    own = Rescaling(graph, figures)
    with suppress(UnsupportedError):
        shared = _shared_rescaling(graph, figures)
        smaller = (node for node in graph if shared.factors[node] < own.factors[node] and figures[node].typical)
        if all(figures[node].typical * shared.factors[node] >= _SMALLEST_TYPICAL for node in smaller):
            return shared
    return own


def _shared_rescaling(graph: Graph, figures: Mapping[Node, Figures]) -> Rescaling:
    ends, pooled = section_ends(graph)[:-1], dict(figures)
    peaks: dict[Node, float] = {}
    by_structure: dict[tuple[object, ...], list[Layer]] = defaultdict(list)
    for start, end in pairwise(ends):
        layer = [node for node in nodes_needed([end], [start]) if not node.is_table]
        by_structure[tuple((node.op, node.shape) for node in layer)].append(layer)
    for layers in by_structure.values():
        for nodes in zip(*layers, strict=True):
            peaks |= dict.fromkeys(nodes, max(figures[node].peak for node in nodes))
        for run in _runs(layers, figures):
            for nodes in zip(*run, strict=True):
                pooled |= dict.fromkeys(nodes, _pooled(nodes, figures))
    # The embedding applies the residual stream's last factor. Otherwise the first layer would, and so would differ.
    residual = Rescaling(graph, pooled, peaks).factors[ends[-1]]
    return Rescaling(graph, pooled, peaks | {ends[0]: max(figures[ends[0]].peak, limits.LARGEST_VALUE / residual)})


def _runs(layers: Sequence[Layer], figures: Mapping[Node, Figures]) -> Iterator[list[Layer]]:
    """Yields the longest runs of layers whose corresponding norms can be rescaled in one way."""
    run: list[Layer] = []
    for layer in layers:
        places = zip(*run, layer, strict=True)
        if not all(_rescale_alike(nodes, figures) for nodes in places if nodes[0].op in NORMS):
            yield run
            run = []
        run.append(layer)
    yield run


def _rescale_alike(norms: Sequence[Node], figures: Mapping[Node, Figures]) -> bool:
    """Returns whether one factor suits all these norms, or each must scale itself by token anyway."""

    def has_factor(nodes: Sequence[Node]) -> bool:
        source = _pooled([node.inputs[0] for node in nodes], figures)
        return norm_factor(_pooled(nodes, figures), source.peak, nodes[0].attrs["eps"]) is not None

    return has_factor(norms) or not any(has_factor([norm]) for norm in norms)


def _pooled(nodes: Sequence[Node], figures: Mapping[Node, Figures]) -> Figures:
    return worst_of([figures[node] for node in nodes])
