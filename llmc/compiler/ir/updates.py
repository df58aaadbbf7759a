"""What adapters that are chosen at run time add to a linear node."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from llmc.compiler.ir.signature import expect
from llmc.compiler.weights import Factors, Weight, slice_rows

Change = Callable[[Weight], Weight]


@dataclass(frozen=True, eq=False)
class Update:
    """With an adapter's factors, `y[start:stop] += x @ down.T @ up.T`. An adapter that has none adds nothing.

    Updates are no part of a node's weights or key, so the base model is quantized and cached as if they were absent.
    """

    name: str  # unique in a program; the ports are named after it
    factors: Mapping[str, Factors]  # by adapter
    start: int = 0

    @property
    def outputs(self) -> int:
        return next(iter(self.factors.values())).up.rows

    @property
    def inputs(self) -> int:
        return next(iter(self.factors.values())).down.shape[1]

    @property
    def stop(self) -> int:
        return self.start + self.outputs

    @property
    def largest_rank(self) -> int:
        return max(factors.rank for factors in self.factors.values())

    def changed(self, down: Change | None = None, up: Change | None = None) -> Update:
        """Returns the update with these functions applied to every adapter's factors."""
        factors = {
            adapter: Factors(down(old.down) if down else old.down, up(old.up) if up else old.up)
            for adapter, old in self.factors.items()
        }
        return replace(self, factors=factors)

    def sliced(self, start: int, stop: int) -> Update:
        """Returns the part for a range of outputs, under a name of its own. The update must cover every output."""
        if (start, stop) == (0, self.outputs):
            return self
        return replace(self.changed(up=lambda up: slice_rows(up, start, stop)), name=f"{self.name}.from_{start}")


def check_updates(updates: tuple[Update, ...], matrix: Weight) -> None:
    """Raises ValueError unless the updates fit the matrix, in order and without overlap."""
    free = 0
    for update in updates:
        shapes = {(up.rows, up.shape[1] == down.rows, down.shape[1]) for down, up in update.factors.values()}
        fits = shapes == {(update.outputs, True, matrix.shape[1])} and free <= update.start
        expect(fits and update.stop <= matrix.rows, f"the adapters' factors for {update.name} do not fit {matrix}")
        free = update.stop
