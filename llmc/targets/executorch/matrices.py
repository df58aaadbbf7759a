"""Lowers the two ops that read a matrix. The quantizer's integers and scales reach the file unchanged."""

from __future__ import annotations

import torch

from llmc.compiler.ir import Node
from llmc.compiler.weights import QuantizedWeight, Weight, origin
from llmc.targets.executorch import values
from llmc.targets.executorch.constants import Constants
from llmc.targets.executorch.form import HOST_ROWS
from llmc.targets.executorch.lowering import Lowering
from llmc.targets.executorch.quantization import through_int8
from llmc.targets.executorch.values import Value, binary, constant, narrow, permute, unary, view


def linear(lowering: Lowering, node: Node, x: Value) -> Value:
    bias = [lowering.constants.floats(node.weights["bias"])] if "bias" in node.weights else []
    return view(product(lowering, node.weight, view(x, -1, x.shape[-1]), *bias), *x.shape[:-1], node.weight.rows)


def product(lowering: Lowering, weight: Weight, rows: Value, *bias: Value) -> Value:
    form = lowering.form
    if form.kernels == "portable":
        # `linear` has no portable kernel. Transposing the activations is far cheaper than transposing the matrix.
        y = permute(values.matmul(_matrix(lowering, weight), permute(rows, 1, 0)), 1, 0)
        return binary("add", y, *bias) if bias else y
    matrix = _matrix(lowering, weight)
    if padding := matrix.shape[1] - weight.shape[1]:
        rows = values.concat([rows, narrow(rows, 1, 0, padding)], 1)
    if form.activations == "dynamic int8" and isinstance(weight, QuantizedWeight):
        # A partitioner expects a separate quantize and dequantize chain before each matmul.
        rows = lowering.once(through_int8, rows) if form.kernels == "xnnpack" else through_int8(rows)
    return values.linear(rows, matrix, *bias)


def _matrix(lowering: Lowering, weight: Weight) -> Value:
    constants, kernels = lowering.constants, lowering.form.kernels
    if not isinstance(weight, QuantizedWeight):
        return constants.matrix(weight) if kernels == "xnnpack" else _widened(constants.matrix(weight))
    if kernels == "portable" and weight.bits == 4:
        # The only portable kernel for packed 4-bit weights is the embedding look-up, so look up every row.
        every_row = Value("aten.arange.start_step", (weight.rows,), torch.int64, (0, weight.rows))
        return _look_up(constants, weight, every_row)
    grid = weight.grid
    # XNNPACK gives wrong results for 4-bit rows of odd width.
    integers, scales = constants.integers(weight, weight.shape[1] % 2 if grid.bits == 4 else 0)
    zeros = constant(torch.zeros(scales.shape, dtype=torch.int8 if grid.group_size else torch.int64))
    limits = (grid.lowest, grid.highest, torch.int8)
    args: tuple[object, ...]
    if grid.group_size:
        op, args = "dequantize_per_channel_group", (zeros, *limits, grid.group_size, torch.float32)
    else:
        op, args = "dequantize_per_channel", (None if kernels == "portable" else zeros, 0, *limits)
    return Value(f"quantized_decomposed.{op}.default", integers.shape, args=(integers, scales, *args))


def embedding(lowering: Lowering, node: Node, ids: Value) -> Value:
    """Lowers a look-up. A table stored in parts is looked up in each, and `where` picks the part that has the id."""
    if node.weight.name.startswith(HOST_ROWS):
        return lowering.input(node.weight.name, (*ids.shape, node.size))
    first, *others = lowering.constants.parts(node.weight)
    if not others:
        return _look_up(lowering.constants, first, ids)
    found = _look_up(lowering.constants, first, unary("clamp", ids, 0, first.rows - 1))
    for part in others:
        start = origin(part)[1]
        rows = _look_up(lowering.constants, part, unary("clamp", binary("sub", ids, start), 0, part.rows - 1))
        inside = Value("aten.ge.Scalar", (*ids.shape, 1), torch.bool, (view(ids, -1, 1), start))
        found = Value("aten.where.self", rows.shape, args=(inside, rows, found))
    return found


def _look_up(constants: Constants, table: Weight, rows: Value) -> Value:
    if not isinstance(table, QuantizedWeight):
        return _widened(values.gather(constants.matrix(table), rows))
    if table.bits == 4:
        op, stored, width = "embedding_4bit", constants.nibbles(table), table.shape[1] + table.shape[1] % 2
    else:
        op, stored, width = "embedding_byte", constants.integers(table), table.shape[1]
    args = (*stored, None, table.grid.lowest, table.grid.highest, rows)
    return narrow(Value(f"quantized_decomposed.{op}.default", (*rows.shape, width), args=args), 1, 0, table.shape[1])


def _widened(x: Value) -> Value:
    return values.converted(x, torch.float32)
