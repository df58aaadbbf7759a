"""Rotates the inputs of 4-bit matrices with one scale a row at run time, with a block Hadamard transform.

One scale must cover a whole row, so its columns should be alike. Rotating the residual stream cannot achieve that: it
folds each norm's gain into the matrices, and it does not reach the inside of an MLP. Groups need no such help.

linear(rms_norm(x, g), W)  ->  linear(H rms_norm(x, g * d), W diag(1 / d) H), where d is the size of each column of W
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from functools import partial

import torch
from torch import Tensor

from llmc.compiler.ir import Graph, Node
from llmc.compiler.weights import ArrayWeight, ComputedWeight, Grid, MappedWeight, Weight
from llmc.compiler.weights.signs import hadamard
from llmc.passes.quantize import Format

_BLOCK = 64  # a power of four, for which `hadamard` is orthogonal


def rotated_inputs(graph: Graph, formats: Mapping[Weight, Format]) -> dict[Node, list[Node]]:
    """Returns the values to rotate, each with its readers: the results of norms, and an MLP's inner activations.

    Rotating a norm's result rules out rotating the residual stream, so it must serve most of the 4-bit weights.
    """
    readers = defaultdict(list)
    for node in graph.find("linear"):
        grid, x = formats.get(node.weight), node.inputs[0]
        by_row = isinstance(grid, Grid) and grid.bits == 4 and grid.group_size is None
        inner = x.traits.elementwise and x.size > node.size
        if by_row and node.layer is not None and x.shape == (x.size,) and x.size % _BLOCK == 0:  # noqa: SIM102
            if inner or x.op in ("rms_norm", "layer_norm"):
                readers[x].append(node)
    served = sum(node.weight.size for nodes in readers.values() for node in nodes)
    whole = sum(weight.size for weight, grid in formats.items() if isinstance(grid, Grid) and grid.bits == 4)
    return {x: nodes for x, nodes in readers.items() if 2 * served >= whole or x.traits.elementwise}


def rotate_online(graph: Graph, readers: Mapping[Node, list[Node]]) -> Graph:
    signs, mixed = ArrayWeight(hadamard(_BLOCK), "hadamard"), {}
    sizes = {
        x: _ColumnSizes([node.weight for node in nodes])
        for x, nodes in readers.items()
        if "weight" in x.weights and set(graph.users[x]) == set(nodes) and x not in graph.outputs.values()
    }

    def rule(original: Node, node: Node) -> Node | None:
        if original in sizes:
            return node.with_weights(
                **{role: ComputedWeight(torch.mul, weight, sizes[original]) for role, weight in node.weights.items()}
            )
        if original.op != "linear" or original not in readers.get(source := original.inputs[0], ()):
            return None
        if source not in mixed:
            blocks, module = node.inputs[0].reshaped((source.size // _BLOCK, _BLOCK)), f"{node.module}_hadamard"
            product = Node("linear", (blocks,), weights={"weight": signs}, module=module, layer=node.layer)
            mixed[source] = product.reshaped(source.shape)
        rotated = partial(MappedWeight, _rotated_columns, whole=[sizes[source]] if source in sizes else [])
        return (
            node.with_weights(weight=rotated(node.weight)).with_factors(down=rotated).replace(inputs=(mixed[source],))
        )

    return graph.rebuild(rule)


class _ColumnSizes(Weight):
    """The size of each column of some matrices, relative to their rows' sizes. Every matrix counts equally."""

    def __init__(self, matrices: list[Weight]) -> None:
        self.matrices, self.shape, self.name = matrices, matrices[0].shape[1:], f"{matrices[0].name}_columns"
        self._values: Tensor | None = None

    def read_rows(self, start: int, stop: int) -> Tensor:
        if self._values is None:
            squares = torch.zeros(self.shape)
            for matrix in self.matrices:
                for tile in matrix.tiles():
                    squares += torch.nn.functional.normalize(matrix.read_rows(*tile)).square().sum(0) / matrix.rows
            self._values = (squares / squares.mean().clamp(min=1e-20)).sqrt().clamp(min=0.01)
        return self._values[start:stop]

    def identity(self) -> tuple[str, ...]:
        return tuple(matrix.key for matrix in self.matrices)


def _rotated_columns(rows: Tensor, *sizes: Tensor) -> Tensor:
    return (rows / sizes[0] if sizes else rows).reshape(-1, _BLOCK) @ hadamard(_BLOCK)
