"""Lowers one stage, in one shape, to ATen calls. A value of per-token shape S becomes a tensor [tokens, *S]."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch

from llmc.bundle.ports import Interface
from llmc.compiler.ir import Node
from llmc.compiler.weights import Weight
from llmc.shapes import Shape
from llmc.targets.executorch import values
from llmc.targets.executorch.constants import Constants
from llmc.targets.executorch.form import Form
from llmc.targets.executorch.quantization import from_integers, int16_scale, peak, to_integers
from llmc.targets.executorch.values import Dims, Value, view

Result = TypeVar("Result")


@dataclass(eq=False)
class Lowering:
    """The state of one method while it is being lowered."""

    shape: Shape
    interface: Interface
    form: Form
    constants: Constants
    inputs: dict[str, Value] = field(default_factory=dict)
    outputs: dict[str, Value] = field(default_factory=dict)
    _made: dict[Hashable, Any] = field(default_factory=dict)

    def input(self, name: str, shape: Dims, dtype: torch.dtype = torch.float32) -> Value:
        return self.inputs.setdefault(name, Value("input", shape, dtype, name=name))

    def once(self, make: Callable[..., Result], *args: Hashable) -> Result:
        """Returns `make(*args)`, memoized so that the graph computes it once."""
        if (make, args) not in self._made:
            self._made[make, args] = make(*args)
        return self._made[make, args]

    def at_positions(self, table: Weight) -> Value:
        positions = self.input(self.interface.name("positions"), (self.shape.tokens,), torch.int64)
        rows = values.gather(view(self.constants.floats(table), table.rows, -1), positions)
        return view(rows, self.shape.tokens, *table.shape[1:])

    def rounded(self, x: Value, largest: float) -> Value:
        """Returns `x` fake-quantized to int16 with range ±`largest` if activations are static, and otherwise `x`."""
        scale = int16_scale(largest)
        return from_integers(to_integers(x, scale, torch.int16), scale) if self.form.static else x

    def rounded_as(self, node: Node, x: Value) -> Value:
        return self.rounded(x, peak(node)) if self.form.static else x
