"""Graphs that take their weights as inputs, so that one graph and one binary serve every layer of a kind."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal


@dataclass(frozen=True)
class WeightInput:
    """An input that is filled once from the target's weights file. The graph gives its shape and type."""

    name: str
    # How the file differs from the input. `float32`: the input is float16. `by_row`: the input is [groups, rows, n],
    # and the file has [rows, groups, n].
    stored: Literal["same", "float32", "by_row"] = "same"


@dataclass(frozen=True)
class Function:
    """A static graph without weights, which several stages or layers call."""

    file: str
    constants: str  # the file of its few constants, such as shapes and epsilons
    weights: list[WeightInput]
    compiled: dict[str, str] = field(default_factory=dict)  # chip -> vendor binary

    @property
    def paths(self) -> list[str]:
        return [self.file, self.constants, *self.compiled.values()]


@dataclass(frozen=True)
class Call:
    """One run of a function. An input that is mapped to an earlier call's output reads the latest such output."""

    function: str  # a key of the target's `functions`
    ports: dict[str, str]  # the function's input or output -> the stage's
    offsets: list[int]  # where each of the function's `weights` starts in the weights file
