"""Lowers an op through its shared decomposition, for a target that keeps the op whole until lowering.

With static activations, an op that `legalize` left whole has a single calibrated range, so its intermediate values are
not quantized separately.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from llmc.compiler.ir import Node, nodes_needed

Value = TypeVar("Value")


def lower_parts(rules: Mapping[str, Callable[..., Value]], lowering: Any, node: Node, *inputs: Value) -> Value:
    """Applies `rule(lowering, part, *inputs)` to each part of the node's decomposition. Parts get the node's range."""
    result, values = node.decomposed(), dict(zip(node.inputs, inputs, strict=True))
    assert result is not None
    for part in nodes_needed([result], values):
        operands = (values[item] for item in part.inputs)
        values[part] = rules[part.op](lowering, part.replace(range=node.range), *operands)
    return values[result]
