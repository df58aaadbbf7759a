"""What a model keeps between steps, as the manifest declares it."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Literal

ITEM_BYTES = {"float32": 4, "float16": 2, "int16": 2, "int8": 1, "uint8": 1}


@dataclass(frozen=True)
class State:
    """One tensor that outlives a step, such as a layer's keys.

    append     [1, heads, slots, size], with position p in slot p
    ring       the same, but only the latest `capacity` positions
    recurrent  [1, *shape], replaced at every step
    """

    name: str
    kind: Literal["append", "ring", "recurrent"]
    slot: int  # the `slot` attribute of the ops that keep it
    shape: list[int]  # [heads, size], or all of a recurrent state. Empty where the bundle does not record it
    dtype: Literal["", "float32", "float16", "int16", "int8", "uint8"]
    window: int = 0  # a token sees this many positions, its own included; 0 is all
    capacity: int = 0  # of a ring
    spare: int = 0  # slots for a step's padding, in a state that graphs write in place
    scale: float = 1.0  # a stored integer stands for (integer - zero_point) * scale
    zero_point: int = 0

    def slots(self, cache: int) -> int:
        """The number of slots in a graph whose cache holds `cache` tokens."""
        return min(cache + self.spare, self.capacity) if self.kind == "ring" else cache + self.spare

    def tensor_shape(self, cache: int) -> tuple[int, ...]:
        if self.kind == "recurrent":
            return (1, *self.shape)
        heads, size = self.shape
        return 1, heads, self.slots(cache), size

    def nbytes(self, cache: int) -> int | None:
        """The state's size at this cache size, or None where the bundle does not record it."""
        return math.prod(self.tensor_shape(cache)) * ITEM_BYTES[self.dtype] if self.shape and self.dtype else None
