"""The second moments of a linear's input, and their Cholesky factor. All in blocks, in place, on the fast kernel."""

from __future__ import annotations

import torch
from torch import Tensor

from llmc.compiler.linalg import linear, matmul

_BLOCK = 256
_DAMPING, _DAMPING_PER_CHANNEL_OVER_TOKEN = 0.03, 2.0  # shares of a typical channel's energy


def blocks(size: int, block: int = _BLOCK) -> list[slice]:
    return [slice(start, min(start + block, size)) for start in range(0, size, block)]


class Hessian:
    """The sum of x xᵀ over tokens. Only its lower triangle is computed."""

    def __init__(self, width: int, device: str) -> None:
        self.matrix = torch.zeros(width, width, device=device)
        self.tokens = 0
        self._bands = blocks(width, 192 if width < 2048 else 512)  # tall ones run faster, and waste more of a corner

    def add(self, channels: Tensor) -> None:
        """`channels` is [width, tokens], contiguous."""
        for rows in self._bands:
            self.matrix[rows, : rows.stop] += linear(channels[rows], channels[: rows.stop])
        self.tokens += channels.shape[1]

    def factor(self) -> Factor:
        """Consumes the matrix. Damping grows as tokens get scarce, which fades GPTQ into plain rounding."""
        matrix, width = self.matrix, len(self.matrix)
        del self.matrix
        diagonal = matrix.diagonal().clone()
        order = diagonal.argsort(stable=True)
        # A few channels can be a million times the rest, and must not set the damping for all.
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
    """Reads above the diagonal and writes on and below it, so a failed attempt can be repeated."""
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
    """L with L Lᵀ the damped Hessian, its channels in `order`: from the least active to the most."""

    def __init__(self, lower: Tensor, order: Tensor) -> None:
        self.lower = lower.tril_()
        self.order = order
        self._corners = [(part, _inverse(lower[part, part])) for part in blocks(len(lower))]

    @property
    def residual_variances(self) -> Tensor:
        """What each channel's rounding error costs once the channels after it have made up for it. In plain order."""
        return self.lower.diagonal().square()[self.order.argsort()]

    def solve_(self, values: Tensor) -> Tensor:
        """H⁻¹ `values`, for [width, n] in the factor's order."""
        for part, corner in self._corners:
            if part.start:
                values[part] -= matmul(self.lower[part, : part.start], values[: part.start])
            values[part] = matmul(corner, values[part])
        for part, corner in reversed(self._corners):
            if part.stop < len(values):
                values[part] -= matmul(self.lower[part.stop :, part].T, values[part.stop :])
            values[part] = matmul(corner.T, values[part])
        return values
