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
    shape: list[int]  # [heads, size], or the full shape of a recurrent state. Empty if not recorded
    dtype: Literal["", "float32", "float16", "int16", "int8", "uint8"]
    window: int = 0  # the sliding window, including the token itself; 0 is full attention
    capacity: int = 0  # the number of slots in a ring
    spare: int = 0  # extra slots for a step's padding, if graphs write the state in place
    scale: float = 1.0  # a stored integer stands for (integer - zero_point) * scale
    zero_point: int = 0
    transposed: bool = False  # a KV cache that graphs take and return as [1, heads, size, slots]

    def slots(self, cache: int) -> int:
        """Returns the state's number of slots in a graph whose KV cache holds `cache` tokens."""
        return min(cache + self.spare, self.capacity) if self.kind == "ring" else cache + self.spare

    def tensor_shape(self, cache: int) -> tuple[int, ...]:
        if self.kind == "recurrent":
            return (1, *self.shape)
        heads, size = self.shape
        return (1, heads, size, self.slots(cache)) if self.transposed else (1, heads, self.slots(cache), size)

    def nbytes(self, cache: int) -> int | None:
        """Returns the state's size at this KV cache size, or None if the bundle does not record it."""
        return math.prod(self.tensor_shape(cache)) * ITEM_BYTES[self.dtype] if self.shape and self.dtype else None
