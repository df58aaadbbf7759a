"""The one node class."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any

from llmc.compiler.cache import digest
from llmc.compiler.ir.ops import OPS, Signature
from llmc.compiler.weights import Weight
from llmc.errors import Error


class GraphError(Error):
    """A node or graph breaks the IR's rules."""


@dataclass(frozen=True)
class ActivationRange:
    """What calibration saw of a node's values."""

    low: float
    high: float
    rms: float
    sqnr_db: Mapping[int, float]  # bits -> signal over the noise of rounding to this range
    scores: tuple[float, float] | None = None  # of an attention node: its visible scores, scaled but not yet capped


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    """One operation and its result. Immutable: edit with `replace`.

    `shape` is the shape for one token. Every value has a leading token axis besides, which the IR leaves unsaid, so one
    graph serves every static shape and no op but `attention` can mix tokens.
    """

    op: str
    inputs: tuple[Node, ...] = ()
    attrs: Mapping[str, Any] = field(default_factory=dict)
    weights: Mapping[str, Weight] = field(default_factory=dict)
    module: str = ""  # path in the source model
    layer: int | None = None
    range: ActivationRange | None = None
    shape: tuple[int, ...] = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "inputs", tuple(self.inputs))
        if self.op not in OPS:
            raise GraphError(f"unknown op {self.op!r} at {self.where}; the ops are {', '.join(OPS)}")
        try:
            if not all(isinstance(item, Node) for item in self.inputs):
                raise ValueError("its inputs must be nodes")
            attrs, shape = OPS[self.op].check(Signature([item.shape for item in self.inputs], self.attrs, self.weights))
        except ValueError as error:
            raise GraphError(f"invalid {self.op} node at {self.where}: {error}") from None
        object.__setattr__(self, "attrs", attrs)
        object.__setattr__(self, "shape", shape)

    @property
    def where(self) -> str:
        return self.module or "the model's top level"

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def weight(self) -> Weight:
        return self.weights["weight"]

    @property
    def key(self) -> str:
        """A hash of the node and all before it, for the cache key of a function that captures it."""
        from llmc.compiler.ir.graph import Graph

        return digest(Graph(self).key, self.module, self.layer)

    @property
    def is_table(self) -> bool:
        """Constants and position tables depend on no token, so any stage can recompute them."""
        return self.op in ("constant", "position")

    def matches(self, op: str | None = None, module: str | None = None) -> bool:
        """`module` is a glob on the module path, or on any dotted tail of it: `v_proj`, `layers.0.*`."""
        if op is not None and self.op != op:
            return False
        return module is None or fnmatchcase(self.module, module) or fnmatchcase(self.module, f"*.{module}")

    def replace(self, **changes: Any) -> Node:
        return dataclasses.replace(self, **changes)

    def with_weights(self, **weights: Weight | None) -> Node:
        """A copy with these weights set, or removed where None."""
        merged = {**self.weights, **weights}
        return self.replace(weights={role: weight for role, weight in merged.items() if weight is not None})

    def with_attrs(self, **attrs: Any) -> Node:
        return self.replace(attrs={**self.attrs, **attrs})

    def beside(self, op: str, *inputs: Node, weights: Mapping[str, Weight] | None = None, **attrs: Any) -> Node:
        """A new node in this one's module and layer."""
        return Node(op, inputs, attrs, weights or {}, self.module, self.layer)

    def reshaped(self, shape: tuple[int, ...]) -> Node:
        source = self.inputs[0] if self.op == "reshape" else self
        if shape in (self.shape, source.shape):
            return self if shape == self.shape else source
        return Node("reshape", (source,), {"shape": shape}, {}, self.module, self.layer, self.range)

    def __repr__(self) -> str:
        return f"<{self.op} {list(self.shape)} at {self.where}>"
