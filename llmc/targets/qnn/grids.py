"""The integer grids that activations and small weights lie on."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from llmc.compiler.ir import Node
from llmc.compiler.weights import Weight
from llmc.targets.interface import CACHE_HEADROOM

# Room for values that calibration did not see. It costs one bit of 16.
HEADROOM = 2.0
_TOP = 65535


@dataclass(frozen=True)
class Affine:
    """value = (integer - zero) * scale"""

    scale: float
    zero: int
    dtype: Any = np.uint16

    @classmethod
    def covering(cls, low: float, high: float) -> Affine:
        low, high = min(low, 0.0), max(high, 0.0)
        scale = (high - low or 1.0) / _TOP
        return cls(scale, round(-low / scale))

    @property
    def low(self) -> float:
        return -self.zero * self.scale

    @property
    def high(self) -> float:
        return (int(np.iinfo(self.dtype).max) - self.zero) * self.scale

    @property
    def peak(self) -> float:
        return max(-self.low, self.high)

    def times(self, factor: float) -> Affine:
        return Affine.covering(*sorted((self.low * factor, self.high * factor)))

    def integers(self, values: np.ndarray) -> np.ndarray:
        return np.clip(np.rint(values / self.scale) + self.zero, 0, np.iinfo(self.dtype).max).astype(self.dtype)


# The NPU requires these output grids: the first for sigmoid and softmax, the second for tanh.
PROBABILITY, SIGNED_UNIT = Affine(2.0**-16, 0), Affine(2.0**-15, 2**15)
# Token ids and indices are plain integers, which are never quantized.
INDICES = Affine(1.0, 0, np.int32)


def activation_grid(node: Node) -> Affine:
    if node.dtype == "int":
        return INDICES
    assert node.range
    return Affine.covering(HEADROOM * node.range.low, HEADROOM * node.range.high)


def cache_grid(node: Node) -> tuple[float, int]:
    """Returns the uint8 scale and zero point of keys or values. The NPU reads a MatMul's second input in 8 bits."""
    assert node.range
    return CACHE_HEADROOM * (max(-node.range.low, node.range.high) or 1.0) / 127, 128


def constant_grid(low: float, high: float) -> Affine:
    """Returns a grid for a constant. Its scale is a power of two, so that constants such as 1 and 0.5 stay exact."""
    low, high = min(low, 0.0), max(high, 0.0)
    scale = 2.0 ** math.ceil(math.log2((high - low or 1.0) / (_TOP - 1)))
    return Affine(scale, math.ceil(-low / scale))


def weight_grid(weight: Weight) -> Affine:
    extremes = [float(edge) for start, stop in weight.tiles() for edge in weight.read_rows(start, stop).aminmax()]
    return constant_grid(min(extremes), max(extremes))
