"""`Node`, and the `Op` that defines its behaviour. They share a file because each refers to the other."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from torch import Tensor

from llmc.compiler.ir.signature import REQUIRED, Dims, DType, Signature, expect
from llmc.compiler.ir.updates import Change, Update, check_updates
from llmc.compiler.weights import Weight
from llmc.compiler.work_cache import digest
from llmc.errors import Error


class GraphError(Error):
    """A node or graph breaks the IR's rules."""


@dataclass(frozen=True)
class ActivationRange:
    """The range of a node's values, as measured during calibration."""

    low: float
    high: float
    rms: float
    sqnr_db: Mapping[int, float]  # bits -> signal-to-quantization-noise ratio on this range
    scores: tuple[float, float] | None = None  # attention only: the range of unmasked scores, before any soft cap


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    """One operation and its result. Immutable: edit with `replace`.

    `shape` is the shape for one token. The leading token axis is implicit, so one graph serves every static shape and
    only an op that declares state can mix tokens.
    """

    op: str
    inputs: tuple[Node, ...] = ()
    attrs: Mapping[str, Any] = field(default_factory=dict)
    weights: Mapping[str, Weight] = field(default_factory=dict)
    module: str = ""  # path in the source model
    layer: int | None = None
    range: ActivationRange | None = None
    updates: tuple[Update, ...] = ()  # a linear's only: what adapters add to it at run time
    shape: tuple[int, ...] = field(init=False)
    dtype: DType = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "inputs", tuple(self.inputs))
        if self.op not in OPS:
            raise GraphError(f"unknown op {self.op!r} at {self.where}; the ops are {', '.join(OPS)}")
        try:
            if not all(isinstance(item, Node) for item in self.inputs):
                raise ValueError("its inputs must be nodes")
            shapes, dtypes = [item.shape for item in self.inputs], [item.dtype for item in self.inputs]
            attrs, shape, dtype = self.traits.check(Signature(shapes, self.attrs, self.weights, dtypes))
            if self.updates:
                expect(self.op == "linear", "only a linear may have adapters' updates")
                check_updates(self.updates, self.weight)
        except ValueError as error:
            raise GraphError(f"invalid {self.op} node at {self.where}: {error}") from None
        object.__setattr__(self, "attrs", attrs)
        object.__setattr__(self, "shape", shape)
        object.__setattr__(self, "dtype", dtype)

    @property
    def traits(self) -> Op:
        return OPS[self.op]

    @property
    def states(self) -> Sequence[StateSpec]:
        """The state that the node keeps of earlier tokens, such as a KV cache. Empty unless it mixes tokens."""
        return self.traits.state(self) if self.traits.state else ()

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
        """A hash of the node and its ancestors, used in the work cache key of a function that captures the node."""
        return digest(structure_of(nodes_needed([self])), self.module, self.layer)

    @property
    def is_table(self) -> bool:
        """Whether it is a constant or a position table. They depend on no token, so any stage can recompute them."""
        return not self.inputs and self.op != "input"

    @property
    def matrices(self) -> dict[str, Weight]:
        """The weights that may be quantized, by role: weight matrices and embedding tables."""
        return self._in_roles((*self.traits.matrices, *self.traits.lookup_tables))

    @property
    def experts(self) -> int:
        """How many experts' matrices each of its weights stacks, or 1."""
        return self.attrs["experts"] if self.traits.routed else 1

    @property
    def position_tables(self) -> dict[str, Weight]:
        return self._in_roles(self.traits.position_tables)

    def _in_roles(self, roles: Sequence[str]) -> dict[str, Weight]:
        return {role: self.weights[role] for role in roles if role in self.weights}

    def matches(self, op: str | None = None, module: str | None = None) -> bool:
        """Returns whether the node has this op and module.

        `module` is a glob on the module path, or on any dotted tail of it: `v_proj`, `layers.0.*`.
        """
        if op is not None and self.op != op:
            return False
        return module is None or fnmatchcase(self.module, module) or fnmatchcase(self.module, f"*.{module}")

    def replace(self, **changes: Any) -> Node:
        return dataclasses.replace(self, **changes)

    def with_weights(self, **weights: Weight | None) -> Node:
        """Returns a copy with these weights set, or removed where None."""
        merged = {**self.weights, **weights}
        return self.replace(weights={role: weight for role, weight in merged.items() if weight is not None})

    def with_factors(self, down: Change | None = None, up: Change | None = None) -> Node:
        """Returns a copy with its adapters' factors changed.

        A pass that changes the basis of a linear's input gives `down` the change that it makes to the matrix's columns.
        One that changes the basis of the output gives `up` the change that it makes to the rows.
        """
        return self.replace(updates=tuple(item.changed(down, up) for item in self.updates)) if self.updates else self

    def with_attrs(self, **attrs: Any) -> Node:
        return self.replace(attrs={**self.attrs, **attrs})

    def beside(self, op: str, *inputs: Node, weights: Mapping[str, Weight] | None = None, **attrs: Any) -> Node:
        """Returns a new node with the same module and layer as this one."""
        return Node(op, inputs, attrs, weights or {}, self.module, self.layer)

    def decomposed(self) -> Node | None:
        """Returns the same value, computed by simpler ops, or None if the op has no decomposition for this node."""
        result = self.traits.decompose(self)
        if result is not None and (result.shape, result.dtype) != (self.shape, self.dtype):
            raise GraphError(f"the decomposition of {self} gives {result.dtype}{list(result.shape)}")
        return result

    def reshaped(self, shape: tuple[int, ...]) -> Node:
        source = self.inputs[0] if self.op == "reshape" else self
        if shape in (self.shape, source.shape):
            return self if shape == self.shape else source
        return Node("reshape", (source,), {"shape": shape}, {}, self.module, self.layer, self.range)

    def __repr__(self) -> str:
        return f"<{self.op} {list(self.shape)} at {self.where}>"


def nodes_needed(targets: Iterable[Node], known: Container[Node] = ()) -> list[Node]:
    """Returns the nodes that must run to compute `targets` from the `known` ones, in topological order."""
    ordered: dict[Node, None] = {}
    pending = [(node, False) for node in reversed(list(targets))]
    while pending:
        node, expanded = pending.pop()
        if expanded:
            ordered[node] = None
        elif node not in ordered and node not in known:
            pending.append((node, True))
            pending.extend((item, False) for item in reversed(node.inputs))
    return list(ordered)


def structure_of(nodes: Sequence[Node], weight_key: Callable[[Weight], Any] = lambda weight: weight.key) -> list[Any]:
    """Returns all that determines the values of these topologically ordered nodes, in a form that `digest` takes."""
    index = {node: number for number, node in enumerate(nodes)}
    return [
        (
            node.op,
            [index[item] for item in node.inputs],
            sorted(node.attrs.items()),
            [(role, weight_key(weight)) for role, weight in sorted(node.weights.items())],
            node.range and (node.range.low, node.range.high, node.range.scores),
        )
        for node in nodes
    ]


class StateSpec(NamedTuple):
    """One thing that a node keeps between steps, such as attention's keys."""

    role: str
    source: Node  # the input that is written to it
    shape: Dims  # of one token's entry, or of all of a recurrent state
    window: int  # how many of the latest tokens are read, the current one included; 0 for all
    recurrent: bool = False  # each step replaces it, so its size does not grow with the text

    def elements(self, tokens: int) -> int:
        return math.prod(self.shape) * (1 if self.recurrent else tokens)


class Rotation(NamedTuple):
    """How an op takes part in an orthogonal rotation of the last axis, such as that of the residual stream."""

    passes: bool = False  # rotating every input rotates the result
    readers: tuple[str, ...] = ()  # roles of weights that can undo a rotation of the first input, along their last axis
    writers: tuple[str, ...] = ()  # roles of weights that rotate the result when their first axis is rotated
    tables: tuple[str, ...] = ()  # roles of weights whose rows are the result


@dataclass(frozen=True)
class Op:
    """An op's signature, shape rule, reference evaluation and traits. Passes check traits rather than op names."""

    arity: int | None
    infer: Callable[[Signature], Dims]
    evaluate: Callable[..., Tensor]  # (step, node, *inputs), on tensors of [tokens, *shape]
    attrs: Mapping[str, Any] = field(default_factory=dict)  # name -> default
    weights: tuple[str, ...] = ()
    optional_weights: tuple[str, ...] = ()
    elementwise: bool = False
    # Lists the state that a node keeps of earlier tokens. An op without it computes each token independently.
    state: Callable[[Node], Sequence[StateSpec]] | None = None
    # The optional features that a node needs of a target: see `Capabilities.features`.
    features: Callable[[Node], frozenset[str]] = lambda _node: frozenset()
    matrices: tuple[str, ...] = ()  # roles of weights [outputs, inputs] that multiply the first input
    lookup_tables: tuple[str, ...] = ()  # roles of weights whose rows are picked by an integer input
    position_tables: tuple[str, ...] = ()  # roles of weights with a row for each position
    # Builds the same result from simpler ops, for a target that lacks this one. Returns None if it cannot.
    decompose: Callable[[Node], Node | None] = lambda _node: None
    integer_inputs: tuple[int, ...] = ()  # which inputs are integers. The others are floats.
    dtype: Callable[[Signature], DType] = lambda _given: "float"
    moves_values: bool = False  # only rearranges its inputs, so it takes integers as well as floats
    proportional: bool = False  # scaling every input and any `bias` by one c > 0 scales the result by c
    rotation: Rotation = field(default_factory=Rotation)
    routed: bool = False  # its weights are stacks of `experts` blocks of rows, and its second input picks among them

    def check(self, given: Signature) -> tuple[dict[str, Any], Dims, DType]:
        """Returns the attributes with their defaults, and the result's shape and type."""
        expect(self.arity in (None, len(given.inputs)), f"it takes {self.arity} inputs, not {len(given.inputs)}")
        attrs = {**self.attrs, **given.attrs}
        complete = attrs.keys() == self.attrs.keys() and all(value is not REQUIRED for value in attrs.values())
        expect(complete, f"its attributes are {list(self.attrs)}, not {list(given.attrs)}")
        allowed = {*self.weights, *self.optional_weights}
        expect({*self.weights} <= given.weights.keys() <= allowed, f"its weights are {sorted(allowed)}")
        for role, weight in given.weights.items():
            expect(isinstance(weight, Weight), f"its {role} must be a Weight; wrap a tensor in ArrayWeight")
        given = given._replace(attrs=attrs)
        shape = tuple(self.infer(given))
        if self.moves_values:
            expect(len(set(given.dtypes)) == 1, "its inputs must be all floats or all integers")
            return attrs, shape, given.dtypes[0]
        for number, dtype in enumerate(given.dtypes):
            wanted = "int" if number in self.integer_inputs else "float"
            expect(dtype == wanted, f"its input {number} must be of type {wanted}, not {dtype}")
        return attrs, shape, self.dtype(given)


OPS: dict[str, Op] = {}


def define(name: str, op: Op) -> None:
    """Adds an op to the IR. Each module in `ops/` calls it for its own."""
    if name in OPS:
        raise GraphError(f"the op {name} is defined twice")
    OPS[name] = op
