"""Loads the user's passes and puts them in their places."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from llmc.compiler.pipeline import Pass


class CustomPasses:
    def __init__(self, given: Sequence[Any]) -> None:
        self._passes = list(given)

    def into_shared(self, built_in: Sequence[Pass]) -> list[Pass]:
        """By default a pass runs on the float model, after `fuse`."""
        return [built_in[0], *self._passes, *built_in[1:]]

    def into_target(self, built_in: Sequence[Pass]) -> list[Pass]:
        return list(built_in)

    def describe(self) -> list[dict[str, Any]]:
        """For the manifest."""
        return [{"pass": step.name, "changes_model": step.changes_model} for step in self._passes]
