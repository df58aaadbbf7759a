"""Adds an adapter's low-rank products to a linear. The factors are inputs, which default to a rank of 0."""

from __future__ import annotations

from llmc.bundle.adapters import factor_ports
from llmc.compiler.ir import Node, Update
from llmc.targets.onnx.builder import MICROSOFT
from llmc.targets.onnx.lowering import Lowering


def with_updates(lowering: Lowering, node: Node, x: str, y: str) -> str:
    """Returns `y` plus the node's updates of `x`.

    Each part of a merged linear keeps its own products. One block-diagonal product would read half as much again.
    """
    builder, axis, updates = lowering.builder, len(node.shape) + 1, node.updates
    if sum(update.outputs for update in updates) == node.weight.rows:
        changes = [_change(lowering, update, x) for update in updates]
        return builder.op("Add", y, builder.op("Concat", *changes, axis=axis) if changes[1:] else changes[0])
    parts, done = [], 0
    for update in updates:
        parts += [builder.slice(y, axis, done, update.start)] if done < update.start else []
        parts.append(builder.op("Add", builder.slice(y, axis, update.start, update.stop), _change(lowering, update, x)))
        done = update.stop
    parts += [builder.slice(y, axis, done, node.weight.rows)] if done < node.weight.rows else []
    return builder.op("Concat", *parts, axis=axis)


def _change(lowering: Lowering, update: Update, x: str) -> str:
    builder, (down, up) = lowering.builder, factor_ports(update.name)
    for name, width in ((down, update.inputs), (up, update.outputs)):
        builder.empty_by_default(name, lowering.float_type, f"{update.name}.rank", width)
    return builder.op("MatMul", builder.op("FusedMatMul", x, down, domain=MICROSOFT, transB=1), up)
