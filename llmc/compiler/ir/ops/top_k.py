"""The indices of the `k` largest values along the last axis, the largest first. `gather` gives the values.

Of equal values, a target may pick any. The interpreter and the decomposition pick the first.
"""

from __future__ import annotations

import torch
from torch import Tensor

from llmc.compiler.ir.building import Builder
from llmc.compiler.ir.node import Node, Op, define
from llmc.compiler.ir.signature import REQUIRED, Dims, Signature, Step, expect

# Stands in for minus infinity in a score that a router rules out. It fits in float16.
EXCLUDED = -3e4
# A step function needs a gain of 2**126 to take float32's smallest normal number to 1. It is applied as nine factors,
# so that each fits in float16.
_GAIN, _GAINS = 2.0**14, 9


def _shape(given: Signature) -> Dims:
    shape, k = given.inputs[0], given.attrs["k"]
    expect(bool(shape) and 0 < k <= shape[-1], f"it cannot take {k} values along the last axis of {shape}")
    return (*shape[:-1], k)


def _top_k(_: Step, node: Node, x: Tensor) -> Tensor:
    return x.argsort(dim=-1, descending=True, stable=True)[..., : node.attrs["k"]]


def _decomposed(node: Node) -> Node:
    """Sorts by comparing every pair, with arithmetic alone. Its cost is quadratic in the size of the axis."""
    op, [x], k = Builder(node), node.inputs, node.attrs["k"]
    size = x.shape[-1]
    rows, indices = x.size // size, torch.arange(size)

    def differences(values: Node) -> Node:
        """Returns [rows, i, j], which holds values[j] - values[i]."""
        return op("sub", op.reshape(values, rows, 1, size), op.reshape(values, rows, size, 1))

    larger = op.clamp(differences(x))
    for _ in range(_GAINS):
        larger = op("minimum", op("mul", larger, _GAIN), 1.0)
    ranks = op("sum", larger, axis=2)
    # Equal values share a rank, so the ranks are ranked again, with ties going to the lower index. From here on, steep
    # ramps tolerate an error of 0.25 in each whole number, which quantized activations can have.
    earlier = (indices < indices[:, None]).float()
    ahead = op.clamp(op("sub", 4 * earlier - 1.5, op("mul", differences(ranks), 4.0)))
    places = op.reshape(op("sum", ahead, axis=2), rows, 1, size)
    distance = op("abs", op("sub", places, torch.arange(k)[:, None]))
    chosen = op.clamp(op("sub", 2.5, op("mul", distance, 4.0)))
    return op("to_int", op.reshape(op("sum", op("mul", chosen, indices), axis=2), *node.shape))


define("top_k", Op(1, _shape, _top_k, {"k": REQUIRED}, dtype=lambda _: "int", decompose=_decomposed))
