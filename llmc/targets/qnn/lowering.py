"""Lowers the IR to ops that Hexagon runs in integers. A value of per-token shape S becomes a tensor [1, tokens, *S]."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from llmc.bundle.ports import Interface
from llmc.bundle.state import State
from llmc.compiler.ir import Node
from llmc.compiler.weights import Weight
from llmc.shapes import Shape
from llmc.targets.qnn.builder import IntegerBuilder, Value
from llmc.targets.qnn.grids import Affine, activation_grid


@dataclass(frozen=True)
class Lowering:
    builder: IntegerBuilder
    shape: Shape
    interface: Interface
    # Declares the input of transposed keys in the values' shape, for a runtime that allocates both alike.
    keys_shaped_as_values: bool = False
    new_states: dict[str, list[Value]] = field(default_factory=dict)  # each head's part of a state output, by port

    def shaped(self, x: Value, shape: tuple[int, ...]) -> Value:
        return self.builder.reshape(x, 1, self.shape.tokens, *shape)

    def state_input(self, state: State, grid: Affine) -> Value:
        """Declares a state's input, and returns it in the state's true shape."""
        name, shape = self.interface.name("state_in", state), state.tensor_shape(self.shape.cache)
        if not (self.keys_shaped_as_values and state.transposed):
            return Value(self.builder.onnx.input(name, grid.dtype, shape), grid)
        declared = self.builder.onnx.input(name, grid.dtype, (*shape[:2], shape[3], shape[2]))
        return self.builder.reshape(Value(declared, grid), *shape)

    def at_positions(self, table: Weight, shape: tuple[int, ...]) -> Value:
        positions = self.builder.onnx.input(self.interface.name("positions"), np.int32, [self.shape.tokens])
        rows = self.builder.stored(table)
        return self.shaped(self.builder.op("Gather", rows.grid, rows, positions), shape)

    def with_bias(self, node: Node, compute: Callable[[Affine], Value]) -> Value:
        """Returns the node's value with its bias added. `compute(grid)` returns it without the bias, on that grid."""
        grid = activation_grid(node)
        if "bias" not in node.weights:
            return compute(grid)
        bias = self.builder.stored(node.weights["bias"])
        unbiased = compute(Affine.covering(grid.low - bias.grid.high, grid.high - bias.grid.low))
        return self.builder.op("Add", grid, unbiased, bias)
