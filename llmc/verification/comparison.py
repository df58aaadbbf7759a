"""Error metrics between two results. Logits are compared block by block, and never held whole."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from llmc.runtime.self_test.probe import LEAST_UPDATE

BLOCK_ELEMENTS = 2**19


@dataclass(frozen=True)
class Logits:
    """Logits that are computed on demand from the head's input."""

    final: Tensor  # [tokens, width]
    columns: int
    head: Callable[[Tensor, int, int], Tensor]  # (rows of `final`, first column, end column)

    def block(self, rows: slice, start: int, stop: int) -> Tensor:
        return self.head(self.final[rows], start, stop)


def column_ranges(rows: int, columns: int) -> Iterator[tuple[int, int]]:
    step = min(max(BLOCK_ELEMENTS // rows, 256), 4096)
    return ((start, min(start + step, columns)) for start in range(0, columns, step))


class _Softmax:
    """An online softmax.

    For each token it tracks the max, the argmax, the sum of exponentials and the label's logit.
    """

    def __init__(self, labels: Tensor) -> None:
        self.labels = labels
        self.top = torch.full(labels.shape, -math.inf, dtype=torch.float64)
        self.best = torch.zeros_like(labels)
        self.total, self.label_logit = torch.zeros(2, len(labels), dtype=torch.float64)

    def add(self, rows: slice, start: int, logits: Tensor) -> tuple[Tensor, Tensor]:
        """Adds a block of columns. Returns its exponentials, and the factor that rescales earlier sums to match."""
        top, best = logits.max(1)
        self.best[rows] = torch.where(top > self.top[rows], best + start, self.best[rows])
        top = torch.maximum(top.double(), self.top[rows])
        rescale = (self.top[rows] - top).exp()
        # The floor avoids subnormal numbers, which are slow.
        exponentials = (logits - top.float()[:, None]).clamp_(min=-60).exp_()
        self.top[rows], self.total[rows] = top, self.total[rows] * rescale + exponentials.sum(1)
        column = self.labels[rows] - start
        inside = column.clamp(0, logits.shape[1] - 1)
        self.label_logit[rows] += torch.where(column == inside, logits.gather(1, inside[:, None])[:, 0], 0)
        return exponentials, rescale

    @property
    def log_total(self) -> Tensor:
        return self.top + self.total.log()

    @property
    def surprise(self) -> Tensor:
        """Returns the negative log-likelihood of each true next token."""
        return (self.log_total - self.label_logit)[self.labels >= 0]


class Loss:
    """KL(expected ‖ actual), top-1 agreement and both perplexities, over sequences `ids` [sequences, tokens]."""

    def __init__(self, ids: Tensor) -> None:
        labels = torch.nn.functional.pad(ids[:, 1:], (0, 1), value=-1).flatten()
        self._expected, self._actual = _Softmax(labels), _Softmax(labels)
        self._gap = torch.zeros(len(labels), dtype=torch.float64)

    def add(self, rows: slice, start: int, expected: Tensor, actual: Tensor) -> None:
        """Adds a block of logits. Each column of each row must be added exactly once, in any order."""
        weights, rescale = self._expected.add(rows, start, expected)
        self._actual.add(rows, start, actual)
        self._gap[rows] = self._gap[rows] * rescale + weights.mul_(expected - actual).sum(1)

    def by_token(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        expected, actual = self._expected, self._actual
        kl = self._gap / expected.total - expected.log_total + actual.log_total
        return kl, (expected.best == actual.best).double(), actual.surprise, expected.surprise


def summarize(losses: Sequence[Loss]) -> dict[str, Any]:
    kl, agrees, surprise, expected_surprise = map(torch.cat, zip(*(loss.by_token() for loss in losses), strict=True))
    return {
        "tokens": len(kl),
        "kl": float(kl.mean().clamp(min=0)),
        "top1": float(agrees.mean()),
        "perplexity": float(surprise.mean().exp()),
        "reference_perplexity": float(expected_surprise.mean().exp()),
    }


class LogitError:
    """Each token's logit error, relative to the spread of its logits. Both are centred, as softmax ignores a shift."""

    def __init__(self, tokens: int) -> None:
        self._columns = torch.zeros(tokens, dtype=torch.float64)
        self._sums, self._squares = torch.zeros(2, 2, tokens, dtype=torch.float64)

    def add(self, rows: slice, start: int, expected: Tensor, actual: Tensor) -> None:
        self._columns[rows] += expected.shape[1]
        for index, values in enumerate((actual - expected, expected)):
            self._sums[index, rows] += values.sum(1)
            self._squares[index, rows] += values.square().sum(1)

    def by_token(self, whole_rows: bool = True) -> Tensor:
        """Returns each token's error. That of a head slice is not centred, as shifting one slice changes softmax."""
        error, spread = (self._squares - self._sums.square() / self._columns.clamp(min=1)).clamp(min=0).sqrt()
        return _share(error, spread) if whole_rows else _share(*self._squares.sqrt())


def compare(expected: Logits, rows: slice, start: int, actual: Tensor, measure: Loss | LogitError) -> None:
    """Adds a block of logits, whose first column is `start`, to a measure."""
    for first, last in column_ranges(*actual.shape):
        measure.add(rows, start + first, expected.block(rows, start + first, start + last), actual[:, first:last])


def logit_error(expected: Logits, actual: Logits) -> LogitError:
    tokens = len(expected.final)
    rows, error = slice(0, tokens), LogitError(tokens)
    for start, stop in column_ranges(tokens, expected.columns):
        error.add(rows, start, expected.block(rows, start, stop), actual.block(rows, start, stop))
    return error


def stage_error(given: Tensor, expected: Tensor, actual: Tensor) -> Tensor:
    """Returns each token's error, relative to the stage's update to that token.

    Relative to the whole output, a massive first token or the residual stream passing through would hide a fault.
    """
    scale = expected.double().norm(dim=1)
    if given.shape == expected.shape:
        scale = (expected - given).double().norm(dim=1).clamp(LEAST_UPDATE * scale, scale)
    return _share((actual - expected).double().norm(dim=1), scale)


def drift(expected: Tensor, actual: Tensor) -> float:
    """Returns the RMS relative error of hidden states, weighting tokens equally and ignoring a common scale."""
    size = expected.double().norm(dim=1, keepdim=True).clamp(min=1e-30)
    expected, actual = expected / size, actual / size
    scale = actual.norm(dim=1).median().clamp(min=1e-30)
    return rms((actual / scale - expected).norm(dim=1))


def rms(errors: Tensor) -> float:
    """Returns the root mean square, or infinity if any error is NaN, so that it fails every tolerance."""
    value = float(errors.square().mean().sqrt())
    return math.inf if math.isnan(value) else value


def _share(error: Tensor, scale: Tensor) -> Tensor:
    """Returns `error / scale`, with the scale floored by the median's, since a padding token can be all zeros."""
    return error / scale.clamp(min=max(1e-3 * float(scale.median()), 1e-30))
