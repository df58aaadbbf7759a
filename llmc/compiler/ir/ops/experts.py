"""The products of a mixture of experts, in which each token reads only the matrices that its router chose.

A stack of `experts` matrices is one weight [experts * outputs, inputs], and their biases are [experts * outputs].
"""

from __future__ import annotations

import torch
from torch import Tensor

from llmc.compiler.ir.node import Node, Op, Rotation, define
from llmc.compiler.ir.signature import REQUIRED, Dims, Signature, Step, expect


def _linear_shape(given: Signature) -> Dims:
    (x, chosen, *_), weight, experts = given.inputs, given.weights["weight"], given.attrs["experts"]
    expect(len(chosen) == 1, f"the chosen experts must be a vector, not {chosen}")
    expect(len(weight.shape) == 2 and weight.rows % experts == 0, f"weight {weight} is no stack of {experts} matrices")
    expect(x in (weight.shape[1:], (*chosen, weight.shape[1])), f"weight {weight} does not fit input {x}")
    expect("bias" not in given.weights or given.weights["bias"].shape == (weight.rows,), "its bias has the wrong size")
    return *chosen, weight.rows // experts


def _sum_shape(given: Signature) -> Dims:
    expect(given.inputs[2] == given.inputs[1], "it needs one routing weight for each chosen expert")
    return _linear_shape(given)[1:]


def routed_rows(x: Tensor, chosen: Tensor, expert: int) -> tuple[Tensor, tuple[Tensor, ...]]:
    """Returns the inputs that reach this expert, and their places in `chosen` [tokens, k]."""
    places = (chosen == expert).nonzero(as_tuple=True)
    return x[places[: x.ndim - 1]], places


def _expert_linear(step: Step, node: Node, x: Tensor, chosen: Tensor) -> Tensor:
    outputs = node.shape[-1]
    y = x.new_empty(*chosen.shape, outputs)
    for expert in chosen.unique().tolist():
        rows, places = routed_rows(x, chosen, expert)
        y[places] = step.project_rows(rows, node.weight, expert * outputs, (expert + 1) * outputs)
    return y + step.read(node.weights["bias"]).view(-1, outputs)[chosen] if "bias" in node.weights else y


def _expert_sum(step: Step, node: Node, x: Tensor, chosen: Tensor, routing: Tensor) -> Tensor:
    return torch.bmm(routing[:, None], _expert_linear(step, node, x, chosen))[:, 0]


def _decomposed_sum(node: Node) -> Node:
    x, chosen, routing = node.inputs
    each = node.beside("expert_linear", x, chosen, weights=node.weights, experts=node.attrs["experts"])
    weighted = node.beside("mul", each, node.beside("reshape", routing, shape=(routing.size, 1)))
    return node.beside("sum", weighted, axis=0).reshaped(node.shape)


# (x [inputs] or [k, inputs], chosen [k]) -> [k, outputs]: the product with each chosen expert's matrix.
define(
    "expert_linear",
    Op(
        2,
        _linear_shape,
        _expert_linear,
        {"experts": REQUIRED},
        ("weight",),
        ("bias",),
        matrices=("weight",),
        routed=True,
        integer_inputs=(1,),
        rotation=Rotation(readers=("weight",)),
    ),
)
# (x, chosen [k], routing [k]) -> [outputs]: the same products, summed with the routing weights.
define(
    "expert_sum",
    Op(
        3,
        _sum_shape,
        _expert_sum,
        {"experts": REQUIRED},
        ("weight",),
        ("bias",),
        matrices=("weight",),
        routed=True,
        integer_inputs=(1,),
        decompose=_decomposed_sum,
        rotation=Rotation(writers=("weight", "bias")),
    ),
)
