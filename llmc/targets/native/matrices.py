"""The rules for the ops that read a matrix."""

from __future__ import annotations

import math
from functools import partial

import torch
from torch import Tensor

from llmc.compiler.ir import Node
from llmc.compiler.weights import ComputedWeight, HalfWeight, QuantizedWeight, Weight, concat_rows
from llmc.targets.native.builder import Builder
from llmc.targets.native.format import PANEL_ROWS, REDUCTIONS, Kind
from llmc.targets.native.views import View

ADDEND = 2  # among a product's inputs


def embedding(builder: Builder, node: Node) -> View:
    """A table that the head shares is stored as the head reads it. In any other, each row is in one piece."""
    height = PANEL_ROWS if node.weight in builder.multiplied else 1
    return builder.emit(Kind.LOOKUP, node.shape, matrix=builder.shared.storage.matrix(node.weight, 1, height))


def _product(
    builder: Builder,
    x: View,
    weight: Weight,
    bias: View | None = None,
    addend: View | None = None,
    chosen: View | None = None,
    experts: int = 1,
) -> View:
    matrix = builder.shared.storage.matrix(weight, experts, PANEL_ROWS)
    leading = chosen.shape if chosen else x.shape[:-1]
    return builder.emit(
        Kind.LINEAR,
        (*leading, matrix.rows),
        *(x, bias, addend, chosen),
        variant=builder.shared.planes if isinstance(weight, QuantizedWeight) else 1,
        dims=(math.prod(leading), len(x.shape) > 1),
        factors=(1,),
        matrix=matrix,
    )


def linear(builder: Builder, node: Node) -> View:
    x = builder.dense(node.inputs[0])
    change = _adapter_change(builder, node, x)
    result = _product(builder, x, node.weight, builder.constant(node, "bias"), change)
    builder.offer_for_fusion(node)
    return result


def _adapter_change(builder: Builder, node: Node, x: View) -> View | None:
    """Returns what the program's adapter adds. All of a merged matrix's updates go through two products."""
    name = builder.adapter
    updates = [(item.start, item.factors[name]) for item in node.updates if name is not None and name in item.factors]
    if not updates:
        return None
    down = concat_rows([ComputedWeight(torch.clone, factors.down) for _, factors in updates])
    place = partial(_side_by_side, node.weight.rows, tuple(start for start, _ in updates))
    up = ComputedWeight(place, *(factors.up for _, factors in updates), shape=(node.weight.rows, down.rows))
    for factor in (down, up):
        x = _product(builder, x, HalfWeight(factor) if builder.shared.factor_bits == 16 else factor)
    return x


def _side_by_side(rows: int, starts: tuple[int, ...], *factors: Tensor) -> Tensor:
    pairs = zip(starts, factors, strict=True)
    return torch.cat([torch.nn.functional.pad(up, (0, 0, start, rows - start - len(up))) for start, up in pairs], 1)


def expert_linear(builder: Builder, node: Node) -> View:
    x, chosen = map(builder.dense, node.inputs[:2])
    return _product(builder, x, node.weight, builder.constant(node, "bias"), None, chosen, node.experts)


def expert_sum(builder: Builder, node: Node) -> View:
    each, routing = expert_linear(builder, node), builder.dense(node.inputs[2])
    return builder.emit(Kind.REDUCE, node.shape, each, routing, variant=REDUCTIONS.index("sum"), dims=(1, *each.shape))
