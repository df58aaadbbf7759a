"""Tensors without storage, which record what a model's Python code does to them."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from llmc.compiler.ir import Node
from llmc.compiler.weights import ArrayWeight, ComputedWeight, MappedWeight, Weight
from llmc.errors import UnsupportedError

Dims = tuple[int, ...]
_CPU = torch.device("cpu")


class Meaning:
    """What a symbol stands for. Each kind has a module of rules."""


@dataclass(frozen=True)
class Activation(Meaning):
    """An activation. `node` holds one token's elements, in the order of the torch shape without its token axis."""

    node: Node
    axis: int  # the token axis of the torch shape


@dataclass(frozen=True)
class Folded(Meaning):
    """An activation [tokens * rows, size]. `rows` is the same as [tokens, rows, size] or [rows, tokens, size]."""

    rows: Symbol


@dataclass(frozen=True)
class Parameter(Meaning):
    """A weight, or something computed from weights alone. Its elements are in the order of the torch shape."""

    weight: Weight
    unexpanded: Symbol | None = field(default=None, compare=False)  # what it was broadcast from


@dataclass(frozen=True)
class Unusable(Meaning):
    """A tensor that raises `error` when it is used, such as a missing weight of a module that may never run."""

    error: Exception


@dataclass
class Storage:
    """Shared by a tensor and its views, to notice a write through one of them."""

    version: int = 0


class Symbol(Tensor):
    meaning: Any  # a Meaning
    recorder: Recorder
    shared: Storage
    version: int
    slice_of: tuple[Symbol, int, range] | None = None  # (base, axis, range): a write here also changes the base

    def __new__(
        cls, recorder: Recorder, shape: Sequence[int], meaning: Meaning, dtype: torch.dtype = torch.float32
    ) -> Symbol:
        symbol = Tensor._make_wrapper_subclass(cls, tuple(shape), dtype=dtype, device=_CPU)
        symbol.meaning, symbol.recorder, symbol.shared, symbol.version = meaning, recorder, Storage(), 0
        return symbol

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        symbols = symbols_in([*args, *(kwargs or {}).values()])
        return symbols[0].recorder.dispatch(symbols[0].recorder, func, args, kwargs or {})

    def tolist(self) -> Any:
        return torch.ops.aten.item(self)

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, _: Tensor) -> None:
        raise self.recorder.refusal("overwrites a weight or an activation through .data")

    def contiguous(self, *_: Any, **__: Any) -> Symbol:
        """Returns a view. Symbols have no strides to tell whether torch would copy, so a later write is refused."""
        return Symbol(self.recorder, self.shape, self.meaning, self.dtype).as_view_of(self)

    def as_view_of(self, base: Symbol) -> Symbol:
        self.shared, self.version = base.shared, base.version
        return self

    def check_usable(self) -> None:
        if isinstance(self.meaning, Unusable):
            raise self.meaning.error
        if self.version != self.shared.version:
            raise self.recorder.refusal("writes into a view of a tensor")

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"Symbol({list(self.shape)}, {self.meaning})"

    @property
    def activation(self) -> Activation:
        if not isinstance(self.meaning, Activation):
            raise self.recorder.refusal("uses a weight where llmc expects an activation")
        return self.meaning

    @property
    def kept_axes(self) -> list[int]:
        """The axes that the IR keeps: neither the token axis nor any of size 1."""
        return [axis for axis, size in enumerate(self.shape) if size != 1 and axis != self.activation.axis]


def symbols_in(values: Sequence[Any]) -> list[Symbol]:
    flat = [item for value in values for item in (value if isinstance(value, list | tuple) else [value])]
    return [item for item in flat if isinstance(item, Symbol)]


def means(value: Any, kind: type[Meaning]) -> bool:
    return isinstance(value, Symbol) and isinstance(value.meaning, kind)


def uniform_value(value: Any) -> Any:
    """Returns the one number that fills a real tensor (or the number itself), else None."""
    if not isinstance(value, Tensor):
        return value
    if isinstance(value, Symbol) or not value.numel():
        return None
    first = value[(0,) * value.ndim]
    return first.item() if bool((value == first).all()) else None


@dataclass
class Recorder:
    """Makes the nodes of one trace, each marked with the module that was running."""

    tokens: int
    model_type: str
    dispatch: Callable[..., Any]
    # Kept across the traces of one model, so that weights derived in the same way are the same object.
    derived: dict[Hashable, Any] = field(default_factory=dict)
    scopes: list[tuple[str, int | None]] = field(default_factory=lambda: [("", None)])
    windows: dict[Hashable, int] = field(default_factory=dict)
    drops_bfloat16: bool = False  # the model rounds its ALiBi bias to bfloat16, and the trace does not
    _tables: list[ArrayWeight] = field(default_factory=list)
    # Values with a row for each expert: the chosen experts, and the number that fills the others' rows.
    scattered: dict[Node, tuple[Node, float]] = field(default_factory=dict)
    _nodes: dict[tuple[Any, ...], Node] = field(default_factory=dict)
    _reshapes: dict[tuple[Node, Dims], Node] = field(default_factory=dict)

    def refusal(self, reason: str) -> UnsupportedError:
        where = f"module {self.scopes[-1][0]}" if self.scopes[-1][0] else "top level"
        return UnsupportedError(
            f"llmc cannot export this {self.model_type} model: its {where} {reason}. "
            "docs/models.md lists the families that work."
        )

    def mixes_tokens(self, how: str) -> UnsupportedError:
        return self.refusal(f"mixes tokens outside attention ({how})")

    def node(self, op: str, *inputs: Node, weights: dict[str, Weight] | None = None, **attrs: Any) -> Node:
        """Returns a node for this op. A computation that was recorded before gets its earlier node."""
        key = (op, inputs, *attrs.items(), *(weights or {}).items())
        if not inputs or key not in self._nodes:
            self._nodes[key] = Node(op, inputs, attrs, weights or {}, *self.scopes[-1])
        return self._nodes[key]

    def symbol(self, node: Node, shape: Sequence[int], axis: int) -> Symbol:
        return Symbol(self, shape, Activation(node, axis), torch.int64 if node.dtype == "int" else torch.float32)

    def shaped(self, symbol: Symbol, axes: Sequence[int]) -> Node:
        """Returns the symbol's node, with one axis for each of these torch axes."""
        return self.reshaped(symbol.activation.node, tuple(symbol.shape[axis] for axis in axes) or (1,))

    def reshaped(self, node: Node, shape: Dims) -> Node:
        source = node.inputs[0] if node.op == "reshape" else node
        if (source, shape) not in self._reshapes:
            self._reshapes[source, shape] = source.reshaped(shape)
        return self._reshapes[source, shape]

    def derive(self, function: Callable[..., Weight], *arguments: Hashable) -> Weight:
        key = (function, *arguments)
        if key not in self.derived:
            self.derived[key] = function(*arguments)
        return self.derived[key]

    def weight(self, value: Any, shape: Dims) -> Weight:
        """Returns a parameter, real tensor or number as a weight of this shape. Equal arrays become one object."""
        if not isinstance(value, Tensor):
            return self.derive(_number, value, shape)
        if not isinstance(value, Symbol):
            if value.is_complex():
                raise self.refusal("computes with complex numbers")
            # A copy, because the model's code may write into its tensor later.
            array = ArrayWeight(value.reshape(shape).clone())
            return self.derived.setdefault(array.key, array)
        if not isinstance(value.meaning, Parameter):
            raise self.refusal("computes a layer's weights from its activations")
        weight = value.meaning.weight
        assert weight.size == math.prod(shape)
        return weight if weight.shape == shape else self.derive(_reshaped_weight, weight, shape)

    def table(self, value: Tensor, shape: Dims) -> Weight:
        """Returns a position table as a weight. Equal tables become one object, within this trace only.

        Every layer reads the same long tables, and comparing them is much faster than hashing them each time.
        """
        if isinstance(value, Symbol) or value.is_complex():
            return self.weight(value, shape)
        rows = value.reshape(shape).float()
        known = next((table for table in self._tables if torch.equal(table.values, rows)), None)
        if known is None:
            self._tables.append(known := ArrayWeight(rows.clone()))
        return known


def _number(value: float, shape: Dims) -> Weight:
    return ArrayWeight(torch.tensor(float(value)).reshape(shape))


def _reshaped_weight(weight: Weight, shape: Dims) -> Weight:
    return (MappedWeight if weight.rows == shape[0] else ComputedWeight)(torch.clone, weight, shape=shape)
