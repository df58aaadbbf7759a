"""Finds out whether a pass changed the program."""

from __future__ import annotations

from typing import Any

import torch

from llmc.compiler.ir import Program
from llmc.compiler.weights import Weight


def same_program(before: Program, after: Program, read_weights: bool) -> bool:
    """Returns whether two programs have the same stages, nodes and weights.

    With `read_weights`, a new weight with the old values counts as unchanged. Reading stops at the first difference.
    """
    (old_structure, old), (new_structure, new) = _parts(before), _parts(after)
    pairs = zip(old, new, strict=True)
    return old_structure == new_structure and all(a is b or (read_weights and _same_values(a, b)) for a, b in pairs)


def _parts(program: Program) -> tuple[list[Any], list[Weight]]:
    """Returns the program's structure without weight values, and its distinct weights in order of first use."""
    weights: dict[Weight, int] = {}

    def described(weight: Weight) -> Any:
        return weights.setdefault(weight, len(weights)), weight.shape, weight.bits, getattr(weight, "grid", None)

    structure = [
        (
            (stage.name, stage.role, stage.shapes),
            stage.graph.fingerprint(lambda weight: repr(described(weight))),
            [(node.module, node.layer, node.range) for node in stage.graph],
        )
        for stage in program.stages
    ]
    return structure, list(weights)


def _same_values(a: Weight, b: Weight) -> bool:
    tiles = a.tiles(max(a.tile_rows, b.tile_rows))
    return all(torch.equal(a.read_rows(start, stop), b.read_rows(start, stop)) for start, stop in tiles)
