"""Recognizes ALiBi among the biases that a model adds to its attention scores."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from llmc.compiler.trace.symbols import Recorder

OTHER_BIAS = "adds a bias other than ALiBi to its attention scores (as learned relative positions do)"

_ROWS_CHECKED = 2048
_ELEMENTS_AT_ONCE = 2**20
_ROUNDING = 4 * torch.finfo(torch.float32).eps
_BFLOAT16_MANTISSAS = torch.arange(128, 256).bfloat16()


@dataclass(frozen=True, eq=False)
class Bias:
    """A term added to attention scores: [heads, queries, keys], with size 1 on any axis that it does not vary along."""

    values: Tensor

    @classmethod
    def of(cls, values: Tensor, heads: Sequence[int]) -> Bias:
        """Returns a copy of `values`, which broadcasts to [*heads, queries, keys], with the head axes merged."""
        values = torch.atleast_2d(values)
        size = values.shape[-2:]
        if values.numel() != size.numel():
            values = values.expand(*heads, *size)
        return cls(values.reshape(-1, *size).to(torch.float32, copy=True))

    def broadcast(self, own_heads: Sequence[int], heads: Sequence[int]) -> Bias:
        """Returns the bias of a tensor whose head axes are broadcast from `own_heads` to `heads`."""
        if len(self.values) == 1 or tuple(own_heads) == tuple(heads):
            return self
        return Bias.of(self.values.unflatten(0, tuple(own_heads)), heads)


def slopes_of(recorder: Recorder, biases: Sequence[Bias], heads: int, window: int, exact: bool) -> Tensor | None:
    """Returns the ALiBi slopes [heads] that these biases add up to, or None if they have no effect on the softmax.

    Only visible keys count. Each row may have a constant added, unless `exact`. Any other bias is refused.
    """
    total = _Total(biases, heads, recorder.tokens)
    every = torch.arange(recorder.tokens)
    if exact and bool((total.at(every, every).abs() > _ROUNDING * total.magnitude(every, every)).any()):
        raise recorder.refusal("has attention sinks, and a bias on its scores that is not zero at the query's own key")
    if window == 1:
        return None
    for slopes in total.candidate_slopes(window):
        if total.is_linear(slopes, window):
            return slopes.float() if slopes.any() else None
    if total.is_separable and (rounded := _bfloat16_slopes(total.at(every[-1:], every))) is not None:
        recorder.drops_bfloat16 = True
        return rounded.float()
    raise recorder.refusal(OTHER_BIAS)


class _Total:
    """The sum of some biases, read at chosen positions so that no [queries, keys] square is made."""

    def __init__(self, biases: Sequence[Bias], heads: int, tokens: int) -> None:
        self.is_separable = all(1 in bias.values.shape[1:] for bias in biases)  # every query has the same differences
        self._terms = [bias.values.expand(heads, tokens, tokens) for bias in biases]
        self._heads, self._tokens = heads, tokens

    def at(self, queries: Tensor, keys: Tensor) -> Tensor:
        return torch.stack([term[:, queries, keys] for term in self._terms]).sum(0, dtype=torch.float64)

    def magnitude(self, queries: Tensor, keys: Tensor) -> Tensor:
        return torch.stack([term[:, queries, keys] for term in self._terms]).abs().sum(0)

    def candidate_slopes(self, window: int) -> list[Tensor]:
        """Returns two estimates of the slopes.

        The first is the step between neighbouring keys where the bias is nearest zero. For the usual implementations it
        is exact, and the same at every length. The second is the mean step along the longest row.
        """
        last = self._tokens - 1
        first = 0 if self.is_separable or not window else self._tokens - window
        pairs = [self.at(torch.tensor([query]), torch.tensor([query - 1, query])) for query in (1, last)]
        ends = self.at(torch.tensor([last]), torch.tensor([first, last]))
        return [min(pairs, key=lambda pair: float(pair.abs().sum())).diff()[:, 0], ends.diff()[:, 0] / (last - first)]

    def is_linear(self, slopes: Tensor, window: int) -> bool:
        """Returns whether each row is `slopes * (key - query)` plus a constant, within float32's rounding."""
        keys, slopes = torch.arange(self._tokens), slopes[:, None, None]
        rows = torch.linspace(0, self._tokens - 1, min(self._tokens, _ROWS_CHECKED)).round().long()
        if self.is_separable:
            rows, window = rows[-1:], 0
        for queries in rows[:, None].split(max(1, _ELEMENTS_AT_ONCE // (self._heads * self._tokens))):
            error = self.at(queries, keys) - self.at(queries, queries) - slopes * (keys - queries)
            size = self.magnitude(queries, keys) + self.magnitude(queries, queries) + slopes.abs() * queries
            seen = (keys <= queries) & (keys > queries - (window or self._tokens))
            if not bool(((error.abs() <= _ROUNDING * size) & size.isfinite() | ~seen).all()):
                return False
        return True


def _bfloat16_slopes(row: Tensor) -> Tensor | None:
    """Returns the slopes if `row` [heads, keys] is a multiple of `slope * key` computed in bfloat16, else None."""
    keys, slopes = torch.arange(row.shape[1]), row[:, 1]

    def fits(head: int, mantissas: Tensor, count: int | None = None) -> Tensor:
        expected = (mantissas[:, None] * keys[:count]).double() / mantissas[:, None] * slopes[head]
        return torch.isclose(row[head, :count], expected, rtol=_ROUNDING, atol=0).all(1)

    # The first keys rule out nearly every mantissa that the slope could have had.
    found = (fits(head, _BFLOAT16_MANTISSAS[fits(head, _BFLOAT16_MANTISSAS, 256)]).any() for head in range(len(row)))
    return slopes if all(found) else None
