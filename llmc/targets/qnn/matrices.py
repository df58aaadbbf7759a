"""Lowers the two ops that read a matrix."""

from __future__ import annotations

from typing import Any

import numpy as np
from onnx import TensorProto, helper

from llmc.compiler.ir import Node
from llmc.compiler.weights import QuantizedWeight
from llmc.targets.onnx.builder import MICROSOFT
from llmc.targets.qnn.builder import IntegerBuilder, Value
from llmc.targets.qnn.grids import Affine, activation_grid
from llmc.targets.qnn.lowering import Lowering
from llmc.targets.qnn.storage import byte_values, is_packed


def linear(lowering: Lowering, node: Node, x: Value) -> Value:
    builder, weight = lowering.builder, node.weight
    assert isinstance(weight, QuantizedWeight)
    count = lowering.shape.tokens * node.size // weight.rows

    def product(grid: Affine) -> Value:
        if weight.grid.group_size is None:
            rows = builder.reshape(x, count, weight.shape[1])
            return lowering.shaped(builder.op("Gemm", grid, rows, _per_channel(builder, weight), transB=1), node.shape)
        if len(node.shape) == 1:
            return _grouped_product(builder, grid, x, weight)
        rows = builder.reshape(x, 1, count, weight.shape[1])
        return lowering.shaped(_grouped_product(builder, grid, rows, weight), node.shape)

    return lowering.with_bias(node, product)


def _grouped_product(builder: IntegerBuilder, grid: Affine, x: Value, weight: QuantizedWeight) -> Value:
    """Returns the product as MatMulNBits, the only op with an integer kernel for groups. MatMul would use float16."""
    integers, scales = builder.files.regions(weight)
    groups = scales.shape[1]
    blocks = builder.onnx.stored(integers, (weight.rows, groups, integers.shape[1] // groups))
    inputs = x, blocks, builder.onnx.stored(scales)
    sizes: dict[str, Any] = {"K": weight.shape[1], "N": weight.rows, "block_size": weight.grid.group_size}
    return builder.op("MatMulNBits", grid, *inputs, domain=MICROSOFT, bits=weight.bits, **sizes)


def _per_channel(builder: IntegerBuilder, weight: QuantizedWeight) -> str:
    onnx, (integers, scales) = builder.onnx, builder.files.regions(weight)
    kind = TensorProto.INT4 if is_packed(weight) else TensorProto.INT8
    values = onnx.stored(integers, weight.shape)
    next(tensor for tensor in reversed(onnx.graph.initializer) if tensor.name == values).data_type = kind
    # Without explicit zero points, the compiler takes int4 for int8 and the results are noise.
    zeros = onnx.constant(np.zeros(weight.rows), helper.tensor_dtype_to_np_dtype(kind))
    return onnx.op("DequantizeLinear", values, onnx.stored(scales, (weight.rows,)), zeros, axis=0)


def embedding(lowering: Lowering, node: Node, ids: Value) -> Value:
    """Returns the tokens' rows, on the CPU. Only those rows are dequantized, so the table stays a mapped file."""
    onnx, weight = lowering.builder.onnx, node.weight
    assert isinstance(weight, QuantizedWeight)
    integers, scales = lowering.builder.files.regions(weight)
    rows = onnx.cast(onnx.op("Gather", onnx.stored(integers), ids.name), np.int32)
    values = onnx.op("Gather", onnx.constant(byte_values(weight), np.float32), rows)
    groups = onnx.reshape(values, lowering.shape.tokens, scales.shape[1], -1)
    scaled = onnx.op("Mul", groups, onnx.op("Gather", onnx.stored(scales, (*scales.shape, 1)), ids.name))
    return lowering.shaped(lowering.builder.quantize(scaled, activation_grid(node)), node.shape)
