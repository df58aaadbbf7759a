"""Limits on measured values. They stay below float16's largest, 65,504, to leave headroom for other text."""

from __future__ import annotations

import math

from llmc.compiler.ir import Node
from llmc.errors import UnsupportedError

LARGEST_VALUE = 2.0**14
LARGEST_FIXED_VALUE = 2.0**15  # of a value that cannot be rescaled
LARGEST_NORM_INPUT = 2.0**6  # the norm squares it
LARGEST_SCORE = 2.0**13  # an additive mask must still be able to outweigh it
SMALLEST_NORMAL = 2.0**-14
SMALLEST_MEAN_SQUARE = 2.0**-16  # a float16 subnormal that still has 8 bits of precision


def factor_within(peak: float, limit: float) -> float:
    """Returns the largest power of two that keeps `peak` inside `limit`."""
    return 2.0 ** math.floor(math.log2(limit / peak)) if peak else 1.0


class Float16Error(UnsupportedError):
    """A model that no rescaling fits into float16. `cause` is the message without its remedy."""

    cause = ""


def refusal(node: Node, problem: str) -> Float16Error:
    cause = f"{node.where} cannot be computed in float16, which Intel's NPUs and GPUs use: {problem}."
    error = Float16Error(f"{cause} Leave out --soc, and run this model on a CPU.")
    error.cause = cause
    return error
