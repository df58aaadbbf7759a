"""Predicted memory, size and time of one compile, fitted to chunks of 135M and 8B models under OpenVINO 2026.4."""

from __future__ import annotations

from llmc.compiler.ir import Stage
from llmc.shapes import Shape
from llmc.units import KIB, MIB

_WORKER = 250 * MIB  # the worker with torch, and Wine's server
_COMPILER = 240 * MIB


def _products(stage: Stage) -> int:
    """The compiler makes one of every group of every matrix."""
    grids = ((node.weight, getattr(node.weight, "grid", None)) for node in stage.graph.find("linear"))
    return sum(grid.groups(weight.shape[1]) if grid else 1 for weight, grid in grids)


def memory(stage: Stage) -> int:
    return _WORKER + _COMPILER + 5 * stage.weight_bytes + 400 * KIB * _products(stage)


def size(stage: Stage, shape: Shape) -> int:
    code_per_product = 20 * KIB if shape.tokens == 1 else 70 * KIB
    return int(1.03 * stage.weight_bytes) + code_per_product * _products(stage)


def seconds(stage: Stage) -> float:
    return 3 + 0.04 * _products(stage) + 1e-7 * stage.elements
