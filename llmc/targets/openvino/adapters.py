"""Adds an adapter's low-rank products to a linear. The factors are inputs, padded to the largest adapter's rank."""

from __future__ import annotations

from itertools import pairwise

from llmc.bundle.adapters import factor_ports
from llmc.compiler.ir import Node, Update
from llmc.targets.openvino.builder import IrBuilder, Value


def with_updates(builder: IrBuilder, node: Node, x: Value, y: Value) -> Value:
    """Returns `y` plus the node's updates of `x`. Both are [batch, rows, size]."""
    edges = sorted({0, node.weight.rows, *(row for update in node.updates for row in (update.start, update.stop))})
    sizes = [stop - start for start, stop in pairwise(edges)]
    parts = dict(zip(edges, builder.split(y, 2, sizes) if sizes[1:] else [y], strict=False))
    for update in node.updates:
        parts[update.start] = builder.op("Add", parts[update.start], _change(builder, update, x))
    return builder.concat(list(parts.values()), 2)


def _change(builder: IrBuilder, update: Update, x: Value) -> Value:
    ports = zip(factor_ports(update.name), (update.inputs, update.outputs), strict=True)
    down, up = (builder.input(name, "f32", (update.largest_rank, width)) for name, width in ports)
    return builder.matmul(builder.matmul(x, down, transpose_b=True), up)
