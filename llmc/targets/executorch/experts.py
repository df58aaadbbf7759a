"""Lowers a mixture's experts. Portable kernels sort the rows by expert, and one XNNPACK call multiplies every run."""

from __future__ import annotations

from dataclasses import replace

import torch

from llmc.compiler.ir import Node
from llmc.targets.executorch import matrices, values
from llmc.targets.executorch.lowering import Lowering
from llmc.targets.executorch.values import Value, binary, constant, view


def expert_linear(lowering: Lowering, node: Node, x: Value, chosen: Value) -> Value:
    (tokens, k), width, outputs = chosen.shape, x.shape[-1], node.shape[-1]
    places, inverse = lowering.once(_sorted_places, chosen, node.experts)
    pairs = view(x, -1, width) if len(x.shape) == 3 else values.gather(x, constant(torch.arange(tokens * k) // k))
    most = tokens if node.inputs[1].op == "top_k" else tokens * k  # a top-k picks an expert once for each token
    runs = [replace(values.gather(pairs, rows), shape=(most, 1, width), dynamic=True) for rows in places]
    stack = lowering.constants.experts(node.weight, node.experts)
    results = [replace(matrices.product(lowering, *pair), dynamic=True) for pair in zip(stack, runs, strict=True)]
    y = values.gather(view(_joined(results, tokens * k), -1, outputs), view(inverse, tokens, k))
    if "bias" not in node.weights:
        return y
    return binary("add", y, values.gather(view(lowering.constants.floats(node.weights["bias"]), -1, outputs), chosen))


def _sorted_places(chosen: Value, experts: int) -> tuple[list[Value], Value]:
    """Returns each expert's places [count, 1] among the flattened choices, and each choice's place in their union."""
    flat = view(chosen, -1)
    (total,), places = flat.shape, []
    for expert in range(experts):
        picked = Value("aten.eq.Scalar", flat.shape, torch.bool, (flat, expert))
        places.append(Value("aten.nonzero.default", (total, 1), torch.int64, (picked,), dynamic=True))
    order, counting = view(_joined(places, total), total), constant(torch.arange(total))
    return places, Value("aten.scatter.src", flat.shape, torch.int64, (order, 0, order, counting))


def _joined(parts: list[Value], rows: int) -> Value:
    return Value("aten.cat.default", (rows, *parts[0].shape[1:]), parts[0].dtype, (parts, 0))
