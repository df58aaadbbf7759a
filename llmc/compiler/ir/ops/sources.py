"""Values that are not computed: a graph's inputs, and constants."""

from __future__ import annotations

from torch import Tensor

from llmc.compiler.ir.node import Node, Op, define
from llmc.compiler.ir.signature import REQUIRED, Step


def _unfed(_: Step, node: Node) -> Tensor:
    raise ValueError(f"{node} was given no value")


# The token ids when its shape is (), else the hidden state that enters a stage.
define("input", Op(0, lambda given: given.attrs["shape"], _unfed, {"shape": REQUIRED}))
# The same for every token: [1, *shape]. Only binary ops read it.
define(
    "constant",
    Op(
        0, lambda given: given.weights["weight"].shape, lambda step, node: step.read(node.weight)[None], {}, ("weight",)
    ),
)
