"""Lowers a mixture's experts to `GroupedMatMul`, which the plugins run on compressed weights, expert by expert."""

from __future__ import annotations

import numpy as np

from llmc.compiler.ir import Node
from llmc.targets.openvino import matrices
from llmc.targets.openvino.builder import IrBuilder, Value
from llmc.targets.openvino.lowering import Lowering


def expert_linear(lowering: Lowering, node: Node) -> Value:
    """Returns [batch, tokens, k, outputs]. The rows are sorted by expert, so that each multiplies one run of them."""
    builder, (source, chosen, *_) = lowering.builder, node.inputs
    choices = lowering.value(chosen)
    flat = builder.reshape(choices, -1)
    order = _ascending(builder, flat)
    rows = order if len(source.shape) == 2 else builder.op("Divide", order, builder.constant(chosen.size, np.int32))
    x = builder.gather(builder.reshape(lowering.value(source), -1, source.shape[-1]), rows)
    reached = builder.op("LessEqual", flat, builder.constant(np.arange(node.experts)[:, None], np.int32))
    ends = builder.op("ReduceSum", builder.convert(reached, "i32"), builder.constant([1]), keep_dims=False)
    stack = matrices.matrix(lowering, node.weight, node.experts)
    y = builder.op("GroupedMatMul", matrices.padded(builder, x, node.weight, rank=2), stack, ends)
    shape = builder.op("ShapeOf", choices, output_type="i64")
    y = builder.gather(y, builder.op("Reshape", _ascending(builder, order), shape, special_zero=False))
    if "bias" not in node.weights:
        return y
    biases = builder.reshape(lowering.floats(node.weights["bias"]), node.experts, -1)
    return builder.op("Add", y, builder.gather(biases, choices))


def _ascending(builder: IrBuilder, integers: Value) -> Value:
    """Returns the indices that sort a vector."""
    count = builder.gather(builder.op("ShapeOf", integers, output_type="i64"), builder.constant(0))
    return builder.top_indices(integers, 0, count, "min")
