"""Mixed precision: spends a size budget on the finer formats that lower the KL divergence most per byte."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from llmc.compiler.capabilities import Capabilities
from llmc.compiler.ir import Graph, Node
from llmc.compiler.pipeline import Context
from llmc.compiler.weights import Grid, Weight
from llmc.compiler.weights.signs import is_sign_matrix
from llmc.passes.quantize.formats import Format, Formats, choose_format, matrix_users
from llmc.passes.quantize.sensitivity import rounding_costs

_FINEST_GROUP = 32  # the engines have no fast kernels for smaller groups


def spend(
    graph: Graph,
    formats: Mapping[Weight, Format],
    settings: Formats,
    spare_bytes: int,
    calibrated: bool,
    context: Context,
) -> dict[Weight, Format]:
    """Returns new formats for the layers' 4-bit matrices, within `spare_bytes`. Overridden ones stay as they are."""
    choices: dict[Node, list[Grid]] = {}
    for weight, (node, *others) in matrix_users(graph).items():
        grid = formats.get(weight)
        free = node.op == "linear" and node.layer is not None and not others and not settings.rule_for([node])
        if free and isinstance(grid, Grid) and grid.bits == 4 and not is_sign_matrix(weight):
            choices[node] = [grid, *_finer_grids(node, grid, settings, context.capabilities)]
    if context.planning or sum(_price(node, grids[0], grids[-1]) for node, grids in choices.items()) <= spare_bytes:
        # Skip measuring: a plan reads no weight, and a budget that covers every upgrade needs no ranking.
        costs = {node: [1.0] * (len(grids) - 1) + [0.0] for node, grids in choices.items()}
    else:
        costs = rounding_costs(graph, choices, calibrated, context.calibration)
    together = _across_layers(choices) if context.capabilities.folds_layers else [[node] for node in choices]
    return {node.weight: grid for node, grid in allocate(together, choices, costs, spare_bytes).items()}


def _across_layers(choices: Mapping[Node, list[Grid]]) -> list[list[Node]]:
    """Groups the matrices that have the same place in layers of the same shapes, such as every `v_proj`."""
    layers: dict[int | None, list[Node]] = defaultdict(list)
    for node in choices:
        layers[node.layer].append(node)
    groups: dict[object, list[Node]] = defaultdict(list)
    for nodes in layers.values():
        form = tuple((node.weight.shape, *choices[node]) for node in nodes)
        for place, node in enumerate(nodes):
            groups[form, place].append(node)
    return list(groups.values())


def _finer_grids(node: Node, grid: Grid, settings: Formats, capabilities: Capabilities) -> list[Grid]:
    columns = node.weight.shape[1]
    sizes = [size for size in capabilities.groups[4] if size and size >= _FINEST_GROUP and columns % size == 0]
    smaller = sorted((size for size in sizes if size < (grid.group_size or columns)), reverse=True)
    # Smaller groups would enlarge a folded layer's binary, by more than the budget counts.
    regroups = settings.group_size is None and not capabilities.folds_layers
    finer = [replace(grid, group_size=size) for size in smaller] if regroups else []
    wider = choose_format(node, 8, None, capabilities) if capabilities.groups.get(8) else None
    return [*finer, wider] if isinstance(wider, Grid) else finer


def _price(node: Node, current: Grid, better: Grid) -> int:
    return better.nbytes(*node.weight.shape) - current.nbytes(*node.weight.shape)


def allocate(
    together: Sequence[Sequence[Node]],
    choices: Mapping[Node, list[Grid]],
    costs: Mapping[Node, list[float]],
    spare_bytes: int,
) -> dict[Node, Grid]:
    """Returns a grid for each node, by greedily taking the affordable upgrade with the most gain per byte.

    The nodes of each group in `together` have the same shape and choices, and are upgraded at once.
    """
    groups = {nodes[0]: nodes for nodes in together}
    summed = {first: [*map(sum, zip(*(costs[node] for node in nodes), strict=True))] for first, nodes in groups.items()}
    level = dict.fromkeys(groups, 0)
    while True:
        steps = [
            ((summed[node][now] - summed[node][better]) / max(price, 1), node, better, price)
            for node, now in level.items()
            for better in range(now + 1, len(choices[node]))
            if (price := len(groups[node]) * _price(node, choices[node][now], choices[node][better])) <= spare_bytes
        ]
        best = max(steps, key=lambda step: step[0], default=None)
        if best is None or best[0] <= 0:
            return {node: choices[node][index] for first, index in level.items() for node in groups[first]}
        _, node, level[node], price = best
        spare_bytes -= price
