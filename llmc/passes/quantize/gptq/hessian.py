"""The Hessian of a linear's input and its Cholesky factor, computed block by block and in place."""

from __future__ import annotations

import torch
from torch import Tensor

from llmc.compiler.linalg import linear, matmul

_BLOCK = 256
_DAMPING, _DAMPING_PER_CHANNEL_OVER_TOKEN = 0.03, 2.0  # fractions of the Hessian's typical diagonal entry


def blocks(size: int, block: int = _BLOCK) -> list[slice]:
    return [slice(start, min(start + block, size)) for start in range(0, size, block)]


class Hessian:
    """The sum of x xᵀ over tokens. Only its lower triangle is computed."""

    def __init__(self, width: int, device: str) -> None:
        self.matrix = torch.zeros(width, width, device=device)
        self.tokens = 0
        self._bands = blocks(width, 192 if width < 2048 else 512)  # taller bands are faster, but waste more work

    def add(self, channels: Tensor) -> None:
        """Accumulates one batch of inputs, given as a contiguous [width, tokens]."""
        for rows in self._bands:
            self.matrix[rows, : rows.stop] += linear(channels[rows], channels[: rows.stop])
        self.tokens += channels.shape[1]

    def factor(self) -> Factor:
        """Returns the Cholesky factor of the damped Hessian, which overwrites the matrix.

        Damping grows as tokens get scarce, so GPTQ tends towards round-to-nearest when there is little data.
        """
        matrix, width = self.matrix, len(self.matrix)
        del self.matrix
        diagonal = matrix.diagonal().clone()
        order = diagonal.argsort(stable=True)
        # Outlier channels can be a million times the rest, so they are clamped before they set the damping.
        typical = float(diagonal.clamp(max=100 * float(diagonal.median())).mean() or diagonal.mean()) or 1.0
        share = _DAMPING + _DAMPING_PER_CHANNEL_OVER_TOKEN * width / self.tokens
        damping = share * typical + 1e-5 * diagonal[order]
        for rows in self._bands:
            matrix[rows, rows.stop :] = matrix[rows.stop :, rows].T
        _permute(matrix, order)
        while not _cholesky(matrix, diagonal[order] + damping):
            damping *= 10
        return Factor(matrix, order)


def _permute(matrix: Tensor, order: Tensor) -> None:
    for part in blocks(len(matrix)):
        matrix[part] = matrix[part].index_select(1, order)
    for part in blocks(len(matrix)):
        matrix[:, part] = matrix[:, part].index_select(0, order)


def _cholesky(matrix: Tensor, diagonal: Tensor) -> bool:
    """Factors the matrix in place with this diagonal, and returns whether it was positive definite.

    It reads above the diagonal and writes on and below it, so a failed attempt can be retried with more damping.
    """
    for part in blocks(len(matrix)):
        size, done = part.stop - part.start, slice(0, part.start)
        column = matrix[part, part.start :].T.clone(memory_format=torch.contiguous_format)
        column[:size].diagonal().copy_(diagonal[part])
        if part.start:
            column -= linear(matrix[part.start :, done], matrix[part, done].contiguous())
        corner, failed = torch.linalg.cholesky_ex(column[:size])
        if failed:
            return False
        matrix[part, part] = corner + matrix[part, part].triu(1)
        matrix[part.stop :, part] = linear(column[size:], _inverse(corner))
    return True


def _inverse(lower: Tensor) -> Tensor:
    identity = torch.eye(len(lower), device=lower.device)
    return torch.linalg.solve_triangular(lower, identity, upper=False).contiguous()


class Factor:
    """The Cholesky factor L of the damped Hessian L Lᵀ. Its channels are in `order`: least active first."""

    def __init__(self, lower: Tensor, order: Tensor) -> None:
        self.lower = lower.tril_()
        self.order = order
        self._corners = [(part, _inverse(lower[part, part])) for part in blocks(len(lower))]

    @property
    def residual_variances(self) -> Tensor:
        """The cost of each channel's squared rounding error after GPTQ's compensation, in the original order."""
        return self.lower.diagonal().square()[self.order.argsort()]

    def solve_(self, values: Tensor) -> Tensor:
        """Overwrites `values` [width, n], whose rows are in the factor's order, with H⁻¹ `values`, and returns it."""
        for part, corner in self._corners:
            if part.start:
                values[part] -= matmul(self.lower[part, : part.start], values[: part.start])
            values[part] = matmul(corner, values[part])
        for part, corner in reversed(self._corners):
            if part.stop < len(values):
                values[part] -= matmul(self.lower[part.stop :, part].T, values[part.stop :])
            values[part] = matmul(corner.T, values[part])
        return values
