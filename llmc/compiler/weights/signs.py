"""Sign matrices, such as Hadamard's. Their entries are plus or minus one power of two, which any grid holds exactly."""

from __future__ import annotations

import torch
from torch import Tensor

from llmc.compiler.weights.base import ArrayWeight, Weight
from llmc.compiler.weights.quantized import Grid, QuantizedArray, QuantizedTile

_LEVEL = 4  # the largest power of two that a 4-bit integer holds with either sign


def hadamard(size: int) -> Tensor:
    """Returns Sylvester's matrix for a size that is a power of two, scaled by the power of two nearest 1 / √size."""
    matrix = torch.ones(1, 1)
    while len(matrix) < size:
        matrix = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), matrix)
    return matrix / 2 ** ((size.bit_length() - 1) // 2)


def is_sign_matrix(weight: Weight) -> bool:
    if type(weight) is not ArrayWeight:
        return False
    sizes = weight.values.abs().unique()
    return len(sizes) == 1 and float(torch.frexp(sizes).mantissa) == 0.5 and 2**-8 <= float(sizes) <= 1


def exactly_quantized(signs: Weight, grid: Grid) -> QuantizedArray:
    values = signs.read()
    scales = torch.full((signs.rows, grid.groups(signs.shape[1])), float(values.abs().max()) / _LEVEL)
    return QuantizedArray(QuantizedTile((values.sign() * _LEVEL).to(torch.int8), scales), grid, signs.name)
