"""Chooses each matrix's storage format, from those that every chosen target represents exactly."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from llmc.compiler.capabilities import Capabilities
from llmc.compiler.ir import Graph, Node
from llmc.compiler.structure import key_value_output_projections, routers
from llmc.compiler.weights import Grid, QuantizedWeight, Weight
from llmc.compiler.weights.signs import is_sign_matrix
from llmc.errors import InputError, UnsupportedError

GroupSize = int | Literal["channel"] | None  # None uses the targets' default
Format = Grid | int  # a grid, or the width of a float

_SMALL_BESIDE_EXPERTS = 0.05


@dataclass(frozen=True)
class WeightRule:
    """An override of the storage format, for the modules that match a glob."""

    pattern: str
    bits: int
    group_size: GroupSize = None


def matrix_users(graph: Graph) -> dict[Weight, list[Node]]:
    """Returns the nodes that read each matrix. A tied embedding and head are two nodes with one matrix."""
    users = defaultdict(list)
    for node in graph:
        for weight in node.matrices.values():
            users[weight].append(node)
    return users


def gates(graph: Graph) -> set[Node]:
    """Returns the routers, and the matrices of one row that weigh a shared expert."""
    routing = routers(graph)
    return routing | {node for node in graph.find("linear") if routing and node.weight.rows == 1}


def layer_matrices(graph: Graph) -> set[Weight]:
    """Returns the matrices in the layers that are quantized by default."""
    spared = gates(graph)
    return {
        weight
        for weight, (node, *_) in matrix_users(graph).items()
        if node.layer is not None and node not in spared and not is_sign_matrix(weight)
    }


def _worth_8_bits(graph: Graph) -> set[Node]:
    """Returns a mixture's key, value and output projections, if they are small beside its experts.

    They then cause about half of the loss at 4 bits, since every token reads them.
    """
    experts = sum(node.weight.size for node in graph if node.traits.routed)
    nodes = key_value_output_projections(graph) if experts else set()
    return nodes if sum(node.weight.size for node in nodes) <= _SMALL_BESIDE_EXPERTS * experts else set()


@dataclass(frozen=True)
class Formats:
    bits: int
    group_size: GroupSize = None
    rules: tuple[WeightRule, ...] = ()  # the last that matches wins

    def assign(self, graph: Graph, capabilities: Capabilities) -> dict[Weight, Format]:
        """Returns the format of each float matrix. Those outside the layers get 8 bits or more by default.

        Routers stay floats by default: they are small, and an error in one sends a token to other experts.
        A matrix that an earlier pass has quantized keeps its grid, which is checked against `capabilities`.
        """
        users = matrix_users(graph)
        for rule in self.rules:
            if not any(node.matches(module=rule.pattern) for nodes in users.values() for node in nodes):
                names = dict.fromkeys(node.module.rpartition(".")[2] for nodes in users.values() for node in nodes)
                raise InputError(
                    f"Override {rule.pattern!r} matches no module with a matrix. Their paths end in {', '.join(names)}."
                )
        formats: dict[Weight, Format] = {}
        routing = gates(graph)
        precise = _worth_8_bits(graph) if self.bits < 8 and capabilities.groups.get(8) else set()
        for weight, nodes in users.items():
            if isinstance(weight, QuantizedWeight):
                check_grid(weight.grid, nodes[0], weight, capabilities)
                continue
            usual = nodes[0].layer is not None and nodes[0] not in precise
            bits, group_size = (self.bits, self.group_size) if usual else (max(self.bits, 8), None)
            if nodes[0] in routing:
                bits, group_size = max(self.bits, min(capabilities.float_bits, default=8)), None
            if is_sign_matrix(weight):  # small, and exact in any format
                bits, group_size = (
                    8 if capabilities.static_activations else max(capabilities.float_bits, default=8),
                    None,
                )
            elif match := self.rule_for(nodes):
                bits = match.bits
                group_size = match.group_size or (self.group_size if bits == self.bits else None)
            formats[weight] = choose_format(nodes[0], bits, group_size, capabilities, weight)
        return formats

    def rule_for(self, nodes: list[Node]) -> WeightRule | None:
        matching = [rule for rule in self.rules if any(node.matches(module=rule.pattern) for node in nodes)]
        return matching[-1] if matching else None


def choose_format(
    node: Node, bits: int, group_size: GroupSize, capabilities: Capabilities, weight: Weight | None = None
) -> Format:
    """Returns a format that the targets hold exactly, for `node.weight` or for another `weight` of the node."""
    weight = weight or node.weight
    if bits > 8:
        if bits not in capabilities.float_bits:
            raise UnsupportedError(f"The chosen targets cannot all store {node.where} as {bits}-bit floats. Use int8.")
        return bits
    sizes, columns = capabilities.groups.get(bits, ()), weight.shape[1]
    if not sizes:
        raise UnsupportedError(
            f"The chosen targets share no {bits}-bit format for {node.where}. "
            "Choose another precision, or export for them one at a time."
        )
    if group_size is None:
        smallest = weight.size / capabilities.most_scales if capabilities.most_scales else 0
        grouped = [size for size in sizes if size and columns % size == 0 and size >= smallest]
        # At 4 bits a short last group costs far less accuracy than one scale for the whole row.
        if sizes[0] is None or (not grouped and not capabilities.short_groups and None in sizes):
            size = None
        else:
            size = grouped[0] if grouped else _short_group_size(sizes, smallest)
    else:
        size = None if group_size == "channel" else group_size
    signed, stepped = capabilities.signed_scales and bits == 4, capabilities.stepped_scales and size is not None
    grid = Grid(4 if bits == 4 else 8, size, signed, capabilities.bfloat16_scales, stepped)
    check_grid(grid, node, weight, capabilities)
    return grid


def check_grid(grid: Grid, node: Node, weight: Weight, capabilities: Capabilities) -> None:
    """Refuse a grid that a chosen target cannot hold exactly for this matrix of the node."""
    sizes, columns = capabilities.groups.get(grid.bits, ()), weight.shape[1]
    if not sizes:
        widths = " or ".join(str(bits) for bits, held in capabilities.groups.items() if held)
        raise UnsupportedError(f"The chosen targets cannot hold {node.where} in {grid.bits} bits. Use {widths}.")
    if grid.normal_float and (grid.bits != 4 or grid.group_size not in capabilities.normal_float_groups):
        raise UnsupportedError(
            f"The chosen targets cannot hold {node.where} as {grid}. NF4 is a 4-bit format that only OpenVINO holds, "
            "and Intel's NPUs only per channel, from npu4000 on. Use a Grid without `normal_float`."
        )
    if grid.zero_points and (grid.normal_float or not capabilities.zero_points):
        raise UnsupportedError(
            f"The chosen targets cannot hold {node.where} as {grid}. Use a Grid without `zero_points`."
        )
    choices = ", ".join(str(size or "channel") for size in sizes)
    if grid.group_size not in sizes:
        raise UnsupportedError(
            f"The chosen targets cannot hold {node.where} in {grid.bits}-bit groups of "
            f"{grid.group_size or 'a channel'}. Set --group-size to one of: {choices}."
        )
    if grid.group_size and columns % grid.group_size and not capabilities.short_groups:
        raise UnsupportedError(
            f"{node.where} is {columns} wide, and a chosen target needs a group size that divides that. "
            f"Set --group-size, or an override for the module, to a divisor out of: {choices}."
        )
    negative = grid.signed_scales and grid.bits == 4 and not capabilities.signed_scales
    unstepped = capabilities.stepped_scales and grid.group_size and not grid.stepped_scales
    if negative or unstepped or (capabilities.bfloat16_scales and not grid.bfloat16_scales):
        raise UnsupportedError(
            f"A pass quantized {node.where} with scales that a chosen target cannot hold. "
            "Build its Grid with `signed_scales`, `bfloat16_scales` and `stepped_scales` from `context.capabilities`."
        )


def _short_group_size(sizes: Sequence[int | None], smallest: float) -> int:
    """Returns the smallest group size that is at least `smallest`, or else the largest."""
    offered = [size for size in sizes if size]
    return min((size for size in offered if size >= smallest), default=max(offered))
