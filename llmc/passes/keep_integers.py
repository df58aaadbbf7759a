"""Gives each matrix of an already quantized checkpoint its own integers, so that nothing rounds it again."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from llmc.compiler.capabilities import Capabilities
from llmc.compiler.checkpoint.quantized import IntegerTensor
from llmc.compiler.ir import Graph, Node, Program
from llmc.compiler.pipeline import Context, Pass
from llmc.compiler.trace.parameters import joined_stacks
from llmc.compiler.weights import (
    ExpertwiseWeight,
    Grid,
    MappedWeight,
    QuantizedWeight,
    StackedWeight,
    TransposedWeight,
    Weight,
    concat_rows,
    made_from,
    slice_rows,
)
from llmc.compiler.weights.imported import ColumnOrder, KeptWeight, PackedWeight
from llmc.errors import UnsupportedError
from llmc.passes.quantize.formats import matrix_users

REQUANTIZE = "Add --requantize, and llmc quantizes the model again from the checkpoint's values."


@dataclass(frozen=True)
class KeepIntegers(Pass):
    """Replaces the decoded values of a checkpoint's integer matrices with the integers themselves.

    linear(x, weight=f32[1536,576])  ->  linear(x, weight=i4g64z[1536,576])

    With activation order, the matrix's columns are sorted by group, and a `permute` sorts its input to match.
    """

    def run(self, program: Program, context: Context) -> Program:
        capabilities, kept, orders, rounded = context.capabilities, {}, {}, False
        for weight, nodes in matrix_users(program.graph).items():
            if not has_integers(weight):
                continue
            parts = _own_integers(weight, capabilities)
            leaves = [leaf for part in parts or () for leaf in made_from(part) if isinstance(leaf, KeptWeight)]
            if reason := _objection(nodes, parts, leaves, capabilities):
                raise UnsupportedError(f"The integers of {nodes[0].where} cannot be kept: {reason}. {REQUANTIZE}")
            assert parts is not None
            kept[weight] = parts[0] if len(parts) == 1 else concat_rows(parts)
            if leaves[0].tensor.reordered:
                orders[weight] = ColumnOrder(leaves[0].source, leaves[0].tensor)
            exact = (torch.bfloat16,) if capabilities.bfloat16_scales else (torch.bfloat16, torch.float16)
            rounded |= any(leaf.tensor.parts["scales"].dtype not in exact for leaf in leaves)
        context.findings["kept_integers"] = {"matrices": len(kept), "rounded_scales": rounded}

        def rule(node: Node) -> Node | None:
            changed = {role: kept[weight] for role, weight in node.matrices.items() if weight in kept}
            if changed and (order := orders.get(node.weight)):
                node = node.replace(inputs=(node.beside("permute", node.inputs[0], weights={"weight": order}),))
                node = node.with_factors(down=partial(MappedWeight, _sorted_columns, whole=[order]))
            return node.with_weights(**changed) if changed else None

        return program.rewrite(rule)


def has_integers(weight: Weight) -> bool:
    """Returns whether the weight is made from a checkpoint's integers, and is not yet quantized."""
    sources = (item.tensor for item in made_from(weight) if isinstance(item, PackedWeight))
    return not isinstance(weight, QuantizedWeight) and any(isinstance(tensor, IntegerTensor) for tensor in sources)


def graph_has_integers(graph: Graph) -> bool:
    return any(map(has_integers, matrix_users(graph)))


def _sorted_columns(rows: torch.Tensor, order: torch.Tensor) -> torch.Tensor:
    return rows[:, order.long()]


def _own_integers(weight: Weight, capabilities: Capabilities) -> list[Weight] | None:
    """Returns the weight as blocks of kept rows, or None unless it only rearranges the rows of integer matrices."""

    def each(parts: list[Any], keep: Callable[..., list[Weight] | None]) -> list[Weight] | None:
        found = [keep(part) for part in parts]
        return None if None in found else [block for blocks in found for block in blocks or ()]

    def span(span: tuple[Weight, int, int]) -> list[Weight] | None:
        blocks = _own_integers(span[0], capabilities)
        return [slice_rows(blocks[0], *span[1:])] if blocks and len(blocks) == 1 else None

    match weight:
        case PackedWeight(tensor=IntegerTensor() as tensor):
            bits, signed, zeros = tensor.bits, capabilities.signed_scales, not tensor.symmetric
            grid = Grid(
                4 if bits == 4 else 8, tensor.group_size, signed, capabilities.bfloat16_scales, zero_points=zeros
            )
            return [KeptWeight(weight, tensor, grid)]
        case TransposedWeight(source=TransposedWeight(source=source)):
            return _own_integers(source, capabilities)
        case ExpertwiseWeight(function=torch.detach, source=stack):
            stacks = joined_stacks(stack)
            if all(isinstance(item, StackedWeight) for item in stacks):
                experts = zip(*(item.sources for item in stacks if isinstance(item, StackedWeight)), strict=True)
                return each([part for expert in experts for part in expert], lambda m: _own_integers(m, capabilities))
    return each(list(weight.spans), span) if hasattr(weight, "spans") else None


def _objection(
    nodes: list[Node], parts: list[Weight] | None, leaves: list[KeptWeight], capabilities: Capabilities
) -> str | None:
    if parts is None:
        return "the model's code or a pass changes that matrix"
    if len({part.storage for part in parts}) > 1:
        return "its parts are quantized in different ways"
    tensor, grid = leaves[0].tensor, leaves[0].grid
    sizes = capabilities.groups.get(grid.bits, ())
    if grid.group_size not in sizes:
        held = ", ".join(str(size or "a whole row") for size in sizes) or "none"
        return (
            f"they have {grid.bits} bits in groups of {grid.group_size or 'a whole row'}, and the targets hold {held}"
        )
    if grid.group_size and tensor.shape[1] % grid.group_size and not capabilities.short_groups:
        return f"a row's last group has fewer than {grid.group_size}, and a chosen target needs whole groups"
    if grid.zero_points and not capabilities.zero_points:
        return "they have zero points, and a chosen target holds only symmetric weights"
    if tensor.signed_scales and not capabilities.signed_scales:
        return "some of their scales are negative, and a chosen target holds only positive ones"
    if grid.group_size and capabilities.stepped_scales:
        return "a chosen target holds a row's scales only as sixteenths of its largest"
    if any(leaf.tensor.reordered for leaf in leaves):
        if len(leaves) > 1 or any(node.op != "linear" for node in nodes):
            return "they are in activation order, which llmc keeps only for plain linear layers"
        if "permute" not in capabilities.ops:
            return "they are in activation order, and a chosen target cannot reorder its activations"
    return None
