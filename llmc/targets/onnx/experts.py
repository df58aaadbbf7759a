"""Lowers a mixture's experts: to `QMoE` where it takes them, and else to one product for each expert's own tokens."""

from __future__ import annotations

import math

import numpy as np

from llmc.compiler.ir import Node
from llmc.compiler.weights import QuantizedWeight, slice_rows
from llmc.targets.onnx import matrices
from llmc.targets.onnx.builder import MICROSOFT, OnnxBuilder
from llmc.targets.onnx.lowering import Lowering
from llmc.targets.onnx.storage import block_count, block_size


def fits_kernel(first: Node, second: Node) -> bool:
    """Returns whether `QMoE` takes these two matrices. Its 8-bit form always rounds activations, so it is not used."""
    weights = [node.weight for node in (first, second) if isinstance(node.weight, QuantizedWeight)]
    whole = [weight for weight in weights if weight.bits == 4 and weight.shape[1] % block_size(weight) == 0]
    distinct = first.inputs[1].op == "top_k"  # the kernel picks experts again, so none may be chosen twice
    return distinct and len(whole) == 2 and block_size(whole[0]) == block_size(whole[1])


def fused_product(second: Node) -> Node | None:
    """Returns the first product of the experts that end in this `expert_sum`, if one kernel computes both."""
    activation = second.inputs[0]
    first = activation.inputs[0] if activation.op == "swiglu" else activation
    same = first.op == "expert_linear" and first.inputs[1] is second.inputs[1] and first.inputs[0].shape == second.shape
    return first if first is not activation and same and fits_kernel(first, second) else None


def expert_sum(lowering: Lowering, node: Node) -> str:
    builder, routing = lowering.builder, lowering.value(node.inputs[2])
    if (first := fused_product(node)) is None:
        weighted = builder.op("MatMul", lowering.shaped(routing, (1, -1)), expert_linear(lowering, node))
        return lowering.shaped(weighted, node.shape)
    picks = builder.cast(_picks(lowering, node), np.float32)
    shares = builder.reshape(builder.op("MatMul", builder.reshape(routing, -1, 1, node.inputs[1].size), picks), 0, -1)
    scores = builder.op("ReduceSum", picks, builder.constant([1]), keepdims=0)
    activation = node.inputs[0].attrs
    assert isinstance(node.weight, QuantizedWeight)
    return builder.op(
        "QMoE",
        *(
            lowering.value(first.inputs[0]),
            scores,
            *_stack(lowering, first),
            *_stack(lowering, node),
            *[""] * 3,
            *(_zero_points(lowering, item) for item in (first, node)),
            "",
            shares,
        ),
        domain=MICROSOFT,
        k=node.inputs[1].size,
        block_size=block_size(node.weight),
        expert_weight_bits=4,
        activation_type="swiglu",
        swiglu_fusion=1,
        activation_alpha=activation["alpha"],
        activation_beta=activation["beta"],
        **({"swiglu_limit": activation["limit"]} if activation["limit"] < math.inf else {}),
        normalize_routing_weights=0,
        accuracy_level=matrices.accuracy_level(lowering),
    )


def swiglu(lowering: Lowering, node: Node) -> str:
    """Lowers a SwiGLU that `QMoE` does not absorb."""
    builder, x = lowering.builder, lowering.value(node.inputs[0])
    alpha, beta, limit = (
        builder.constant(node.attrs[name], lowering.float_type) for name in ("alpha", "beta", "limit")
    )
    gate, up = (builder.op("Slice", x, *(builder.constant([n]) for n in (first, 2**31, -1, 2))) for first in (0, 1))
    gate, up = builder.op("Min", gate, limit), builder.op("Clip", up, builder.op("Neg", limit), limit)
    gate = builder.op("Mul", gate, builder.op("Sigmoid", builder.op("Mul", gate, alpha)))
    return builder.op("Mul", gate, builder.op("Add", up, beta))


def _stack(lowering: Lowering, node: Node) -> list[str]:
    """Returns the integers, scales and bias of the node's experts, each with a leading axis for the expert."""
    builder, weight, outer = lowering.builder, node.weight, (node.experts, node.shape[-1])
    assert isinstance(weight, QuantizedWeight)
    integers, stored_scales, *_ = lowering.files.regions(weight)
    scales = builder.cast(builder.stored(stored_scales, (*outer, stored_scales.shape[1])), np.float32)
    if weight.grid.group_size is None:
        scales = builder.op("Expand", scales, builder.constant([1, 1, block_count(weight)]))
    bias = builder.reshape(lowering.floats(node.weights["bias"]), *outer) if "bias" in node.weights else ""
    return [builder.stored(integers, (*outer, weight.shape[1] // 2)), scales, bias]


def _zero_points(lowering: Lowering, node: Node) -> str:
    points = lowering.files.regions(node.weight)[2:]
    return lowering.builder.stored(points[0], (node.experts, node.shape[-1], points[0].shape[1])) if points else ""


def expert_linear(lowering: Lowering, node: Node) -> str:
    """Returns [batch, tokens, k, outputs]. The rows are sorted by expert, so that each multiplies one run of them."""
    builder, (source, chosen, *_), outputs = lowering.builder, node.inputs, node.shape[-1]
    op, constant, choices = builder.op, builder.constant, lowering.value(chosen)
    order = _ascending(builder, builder.reshape(choices, -1))
    rows = order if len(source.shape) == 2 else op("Div", order, constant(chosen.size))
    x = op("Gather", builder.reshape(lowering.value(source), 1, -1, source.shape[-1]), rows, axis=1)
    counts = op("ReduceSum", builder.cast(_picks(lowering, node), np.int64), constant([0, 1]), keepdims=0)
    parts = [
        matrices.product(lowering, slice_rows(node.weight, expert * outputs, (expert + 1) * outputs), part)
        for expert, part in enumerate(builder.outputs("Split", x, counts, count=node.experts, axis=1))
    ]
    places = op("Reshape", _ascending(builder, order), op("Shape", choices))
    y = op("Gather", builder.reshape(op("Concat", *parts, axis=1), -1, outputs), places)
    if "bias" not in node.weights:
        return y
    return op("Add", y, op("Gather", builder.reshape(lowering.floats(node.weights["bias"]), -1, outputs), choices))


def _picks(lowering: Lowering, node: Node) -> str:
    """Returns booleans [batch * tokens, k, experts], true at each chosen expert."""
    builder, chosen = lowering.builder, node.inputs[1]
    choices = builder.reshape(lowering.value(chosen), -1, chosen.size, 1)
    return builder.op("Equal", choices, builder.constant(np.arange(node.experts)))


def _ascending(builder: OnnxBuilder, integers: str) -> str:
    """Returns the indices that sort a vector."""
    return builder.outputs("TopK", integers, builder.op("Shape", integers), count=2, largest=0)[1]
