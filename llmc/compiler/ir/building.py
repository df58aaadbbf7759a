"""A helper for building the nodes of a decomposition concisely."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from llmc.compiler.ir.node import Node
from llmc.compiler.weights import ArrayWeight, ComputedWeight, Weight

Operand = Node | Weight | Tensor | float


@dataclass(frozen=True)
class Builder:
    """Makes nodes in the module and layer of `place`: `Builder(node)("mul", x, 0.5)`.

    An operand that is not a node becomes a constant, with leading axes of 1 up to the rank of the other.
    """

    place: Node

    def __call__(self, op: str, *operands: Operand, weights: Mapping[str, Weight] | None = None, **attrs: Any) -> Node:
        rank = max((len(item.shape) for item in operands if isinstance(item, Node)), default=0)
        inputs = (item if isinstance(item, Node) else self._constant(item, rank) for item in operands)
        return self.place.beside(op, *inputs, weights=weights, **attrs)

    def slice(self, x: Node, axis: int, start: int, stop: int) -> Node:
        return x if stop - start == x.shape[axis] else self("slice", x, axis=axis, start=start, stop=stop)

    def reshape(self, x: Node, *shape: int) -> Node:
        """Reshapes `x`. Unlike `Node.reshaped`, it puts the new node in this builder's layer, not in that of `x`."""
        return x if x.shape == shape else self("reshape", x, shape=shape)

    def clamp(self, x: Node) -> Node:
        """Limits `x` to the range from 0 to 1."""
        return self("minimum", self("relu", x), 1.0)

    def _constant(self, value: Weight | Tensor | float, rank: int) -> Node:
        if isinstance(value, Weight):
            shape = (*[1] * (rank - len(value.shape)), *value.shape)
            weight = value if shape == value.shape else ComputedWeight(torch.clone, value, shape=shape)
        else:
            values = torch.as_tensor(value, dtype=torch.float32)
            weight = ArrayWeight(values.reshape(*[1] * (rank - values.ndim), *values.shape))
        return self("constant", weights={"weight": weight})
