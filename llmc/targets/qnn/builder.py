"""Writes integer ops in ONNX's QDQ form: dequantize each input, apply the float op, quantize the result.

Qualcomm's compiler turns each such group back into one integer op.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from onnx import numpy_helper

from llmc.compiler.weights import Weight, origin
from llmc.targets.onnx.builder import OnnxBuilder
from llmc.targets.qnn.grids import INDICES, Affine, constant_grid, weight_grid
from llmc.targets.weight_files import WeightFiles

_OPSET, _IR_VERSION = 23, 11  # the first with RMSNormalization


@dataclass(frozen=True)
class Value:
    name: str
    grid: Affine
    is_float: bool = False


class IntegerBuilder:
    """Builds one QDQ graph. With `on_host`, the graph is for the CPU, and its results stay floats."""

    def __init__(self, name: str, files: WeightFiles, on_host: bool) -> None:
        self.onnx = OnnxBuilder(name)
        self.onnx.model.opset_import[0].version, self.onnx.model.ir_version = _OPSET, _IR_VERSION
        self.files = files
        self.on_host = on_host
        self._filled: dict[tuple[float, int], Value] = {}

    def quantize(self, name: str, grid: Affine) -> Value:
        if grid == INDICES:
            return Value(name, grid)
        if self.on_host:
            return Value(name, grid, is_float=True)
        return Value(self.onnx.op("QuantizeLinear", name, *self._parameters(grid)), grid)

    def floats(self, x: Value) -> str:
        return (
            x.name
            if x.is_float or x.grid == INDICES
            else self.onnx.op("DequantizeLinear", x.name, *self._parameters(x.grid))
        )

    def op(self, op: str, grid: Affine, *inputs: Value | str, output: str = "", **attrs: Any) -> Value:
        """Returns the op's result on `grid`, named `output` if given. An input that is a name is passed as it is.

        If an input is a float, the result stays one.
        """
        names = [item if isinstance(item, str) else self.floats(item) for item in inputs]
        result = self.onnx.op(op, *names, **attrs)
        if not output and any(isinstance(item, Value) and item.is_float for item in inputs):
            return Value(result, grid, is_float=grid != INDICES)
        if not output:
            return self.quantize(result, grid)
        self.onnx.node("QuantizeLinear", [result, *self._parameters(grid)], [output])
        return Value(output, grid)

    def convert(self, x: Value, grid: Affine) -> Value:
        """Returns `x` requantized to another grid, saturating."""
        return self.quantize(self.floats(x), grid)

    def finish(self, x: Value, name: str, shape: Sequence[int]) -> None:
        """Makes `x` a graph output, as float32 or as int32 indices."""
        indices = x.grid == INDICES
        x, output = self.reshape(x, *shape), self.onnx.output(name, np.int32 if indices else np.float32, shape)
        if x.is_float or indices:
            self.onnx.node("Identity", [x.name], [output])
        else:
            self.onnx.node("DequantizeLinear", [x.name, *self._parameters(x.grid)], [output])

    def stored(self, weight: Weight) -> Value:
        return Value(self.onnx.stored(self.files.regions(weight)[0]), weight_grid(origin(weight)[0]))

    def filled(self, value: float, size: int = 1) -> Value:
        """Returns a constant vector. Each value has a tensor of its own, as the compiler gives a tensor one grid."""
        if (value, size) not in self._filled:
            name, grid = self.onnx.fresh_name(), constant_grid(value, value)
            self.onnx.graph.initializer.append(numpy_helper.from_array(grid.integers(np.full(size, value)), name))
            self._filled[value, size] = Value(name, grid)
        return self._filled[value, size]

    def times(self, x: Value, factor: float) -> Value:
        return x if factor == 1 else self.op("Mul", x.grid.times(factor), x, self.filled(factor))

    def reshape(self, x: Value, *shape: int) -> Value:
        return self.op("Reshape", x.grid, x, self.onnx.constant(shape))

    def transpose(self, x: Value, *order: int) -> Value:
        return self.op("Transpose", x.grid, x, perm=list(order))

    def slice(self, x: Value, axis: int, start: int, stop: int) -> Value:
        return self.op("Slice", x.grid, x, *(self.onnx.constant([item]) for item in (start, stop, axis)))

    def split(self, x: Value, axis: int, count: int) -> list[Value]:
        """Returns `count` equal parts."""
        if count == 1:
            return [x]
        names = [self.onnx.fresh_name() for _ in range(count)]
        self.onnx.node("Split", [self.floats(x)], names, axis=axis, num_outputs=count)
        return [self.quantize(name, x.grid) for name in names]

    def concat(self, parts: Sequence[Value], axis: int, output: str = "") -> Value:
        """Returns values that are on one grid, joined. `output` names the result."""
        if len(parts) == 1 and not output:
            return parts[0]
        return self.op("Concat", parts[0].grid, *parts, axis=axis, output=output)

    def _parameters(self, grid: Affine) -> tuple[str, str]:
        return self.onnx.constant(grid.scale, np.float32), self.onnx.constant(grid.zero, grid.dtype)
