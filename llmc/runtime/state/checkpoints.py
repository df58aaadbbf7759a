"""Snapshots at a few positions of the cached text, for rewinding ring and recurrent states."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from llmc.runtime.state.base import Resumable

MOST_CHECKPOINTS = 3

Snapshots = dict[str, np.ndarray]  # by state


class Checkpoints:
    def __init__(self) -> None:
        self.by_position: dict[int, Snapshots] = {}  # in rising order
        self._temporary: int | None = None

    def take(self, position: int, states: Mapping[str, Resumable], temporary: bool = False) -> None:
        """Snapshots the states that keep no history. When full, it evicts the checkpoint that saves the least work.

        A `temporary` checkpoint evicts no other, and lasts until the next is taken.
        """
        forgetful = {name: state for name, state in states.items() if not state.keeps_history}
        if self._temporary is not None:
            self.by_position.pop(self._temporary, None)
            self._temporary = None
        if not forgetful or position in self.by_position:
            return
        if temporary:
            self._temporary = position
        elif len(positions := list(self.by_position)) >= MOST_CHECKPOINTS:
            saved = {later: later - earlier for earlier, later in zip([0, *positions], positions, strict=False)}
            del self.by_position[min(saved, key=saved.__getitem__)]
        self.by_position[position] = {name: state.snapshot(position) for name, state in forgetful.items()}

    def lasting(self, end: int) -> dict[int, Snapshots]:
        """Returns the checkpoints before `end`, without a temporary one."""
        return {place: kept for place, kept in self.by_position.items() if place < end and place != self._temporary}

    def drop_after(self, position: int) -> None:
        self.by_position = {kept: snapshots for kept, snapshots in self.by_position.items() if kept <= position}

    def restore_last(self, states: Mapping[str, Resumable]) -> int:
        """Restores the latest checkpoint and returns its position, or 0 if there is none."""
        position = max(self.by_position, default=0)
        for name, snapshot in self.by_position.get(position, {}).items():
            states[name].restore(position, snapshot)
        return position
