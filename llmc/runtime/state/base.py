"""What a decoder asks of any state, whether llmc or the engine holds it."""

from __future__ import annotations

from abc import ABC, abstractmethod

import numpy as np


class Resumable(ABC):
    """A state that can be copied out and put back. `position` is the number of tokens that it stands for."""

    keeps_history: bool = True  # every earlier position can be resumed, so going back needs no snapshot

    def can_resume(self, position: int) -> bool:
        """Whether a step from this earlier position would find all that it needs."""
        return True

    @abstractmethod
    def snapshot(self, position: int) -> np.ndarray:
        """A copy of what a step from `position` needs."""

    @abstractmethod
    def restore(self, position: int, snapshot: np.ndarray) -> None:
        """Puts a snapshot back. Raises ValueError if it does not fit."""


def check_snapshot(snapshot: np.ndarray, dtype: np.dtype, shape: tuple[int, ...]) -> None:
    if (snapshot.dtype, snapshot.shape) != (dtype, shape):
        raise ValueError(f"it has {snapshot.dtype} {list(snapshot.shape)} where {dtype} {list(shape)} belongs")
