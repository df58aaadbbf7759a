"""The interface that a decoder needs from any state, whether llmc or the engine holds it."""

from __future__ import annotations

from abc import ABC, abstractmethod

import numpy as np


class Resumable(ABC):
    """A state that can be saved and restored. `position` is the number of tokens that it covers."""

    keeps_history: bool = True  # every earlier position can be resumed, so rewinding needs no snapshot

    def can_resume(self, position: int) -> bool:
        """Returns whether the state still holds everything that a step from this earlier position needs."""
        return True

    @abstractmethod
    def snapshot(self, position: int) -> np.ndarray:
        """Returns a copy of what a step from `position` needs."""

    @abstractmethod
    def restore(self, position: int, snapshot: np.ndarray) -> None:
        """Restores a snapshot. Raises ValueError if its shape or dtype is wrong."""


def check_snapshot(snapshot: np.ndarray, dtype: np.dtype, shape: tuple[int, ...]) -> None:
    if (snapshot.dtype, snapshot.shape) != (dtype, shape):
        raise ValueError(f"it has {snapshot.dtype} {list(snapshot.shape)} where {dtype} {list(shape)} belongs")
