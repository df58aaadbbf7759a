"""Lowers the two ops that read a matrix, in the pattern that the plugins fuse into kernels on compressed weights."""

from __future__ import annotations

from collections.abc import Callable

from llmc.compiler.ir import Node
from llmc.compiler.weights import QuantizedWeight, Weight
from llmc.targets.openvino.adapters import with_updates
from llmc.targets.openvino.builder import IrBuilder, Value
from llmc.targets.openvino.lowering import Lowering
from llmc.targets.openvino.storage import stored_columns


def adapted_product(lowering: Lowering, node: Node, x: Value) -> Value:
    y = product(lowering, node, x)
    return with_updates(lowering.builder, node, x, y) if node.updates else y


def linear(lowering: Lowering, node: Node, multiply: Callable[..., Value] = adapted_product) -> Value:
    builder, source = lowering.builder, node.inputs[0]
    x = lowering.value(source)
    if len(source.shape) > 1:  # the compressed kernels take three axes at most
        x = builder.reshape(x, 0, -1, node.weight.shape[1])
    y = biased(lowering, node, multiply(lowering, node, x))
    return builder.reshape(y, 0, -1, *node.shape) if len(source.shape) > 1 else y


def product(lowering: Lowering, node: Node, x: Value, label: str = "") -> Value:
    """Returns `x` times the linear node's matrix, without its bias and its adapters."""
    builder, weight, name = lowering.builder, node.weight, label or node.module
    return builder.matmul(padded(builder, x, weight), matrix(lowering, weight), transpose_b=True, name=name)


def biased(lowering: Lowering, node: Node, y: Value) -> Value:
    bias = node.weights.get("bias")
    return y if bias is None else lowering.builder.op("Add", y, lowering.floats(bias, rank=3))


def embedding(lowering: Lowering, node: Node) -> Value:
    builder, weight, ids = lowering.builder, node.weight, lowering.value(node.inputs[0])
    if not isinstance(weight, QuantizedWeight):
        return lowering.rows(weight, ids)
    rows = builder.gather(matrix(lowering, weight), ids)
    return builder.slice(rows, 2, 0, node.size) if padding_of(weight) else rows


def padding_of(weight: Weight) -> int:
    return stored_columns(weight) - weight.shape[1] if isinstance(weight, QuantizedWeight) else 0


def padded(builder: IrBuilder, x: Value, weight: Weight, rank: int = 3) -> Value:
    """Returns `x` with zeros for the columns that fill up the matrix's last group."""
    if not (padding := padding_of(weight)):
        return x
    before, after = builder.constant([0] * rank), builder.constant([0] * (rank - 1) + [padding])
    return builder.op("Pad", x, before, after, pad_mode="constant")


def matrix(lowering: Lowering, weight: Weight, experts: int = 0) -> Value:
    """Returns the float32 matrix [rows, columns], or a stack [experts, rows, columns]."""
    rows = (experts, weight.rows // experts) if experts else (weight.rows,)
    if not isinstance(weight, QuantizedWeight):
        return lowering.floats(weight, shape=(*rows, weight.shape[1]))
    builder, (integers, scales, *points) = lowering.builder, lowering.files.regions(weight)
    columns, groups = stored_columns(weight), scales.shape[1]
    leading = (*rows, groups) if groups > 1 else rows
    element_type = "nf4" if weight.grid.normal_float else f"{'u' if points else 'i'}{weight.bits}"
    values = builder.dequantized(integers, scales, (*leading, columns // groups), element_type, *points)
    return builder.convert(builder.reshape(values, *rows, columns) if groups > 1 else values, "f32")
