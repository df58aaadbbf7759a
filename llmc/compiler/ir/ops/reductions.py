"""Reductions along one axis, which stays with size 1."""

from __future__ import annotations

from llmc.compiler.ir.node import Op, define
from llmc.compiler.ir.signature import REQUIRED, Dims, Signature, resized


def _shape(given: Signature) -> Dims:
    return resized(given.inputs[0], given.attrs["axis"], 1)


define("mean", Op(1, _shape, lambda _, node, x: x.mean(node.attrs["axis"] + 1, keepdim=True), {"axis": REQUIRED}))
