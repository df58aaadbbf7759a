"""Tensors without storage, which record what a model's Python code does to them."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from llmc.compiler.ir import Node
from llmc.compiler.weights import ArrayWeight, ComputedWeight, MappedWeight, Weight
from llmc.errors import UnsupportedError

Dims = tuple[int, ...]


@dataclass(frozen=True)
class Activation:
    """A value per token. `node` holds its elements in the order of the torch shape, the token axis left out."""

    node: Node
    axis: int  # the token axis of the torch shape


@dataclass(frozen=True)
class Parameter:
    """A weight, or something computed from weights alone. Its elements are in the order of the torch shape."""

    weight: Weight


@dataclass(frozen=True)
class Mask:
    predicate: Callable[..., Tensor]


@dataclass(frozen=True)
class Unusable:
    """Raises when used, so that parts of a model that never run do no harm."""

    error: Exception


@dataclass
class Storage:
    """Shared by a tensor and its views, to notice a write through one of them."""

    version: int = 0


class Symbol(Tensor):
    meaning: Activation | Parameter | Mask | Unusable
    recorder: Recorder
    shared: Storage
    version: int

    def __new__(
        cls,
        recorder: Recorder,
        shape: Sequence[int],
        meaning: Activation | Parameter | Mask | Unusable,
        dtype: torch.dtype = torch.float32,
    ) -> Symbol:
        symbol = Tensor._make_wrapper_subclass(cls, tuple(shape), dtype=dtype, device="cpu")
        symbol.meaning, symbol.recorder, symbol.shared, symbol.version = meaning, recorder, Storage(), 0
        return symbol

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        symbols = symbols_in([*args, *(kwargs or {}).values()])
        return symbols[0].recorder.dispatch(symbols[0].recorder, func, args, kwargs or {})

    def tolist(self) -> Any:
        raise self.recorder.refusal("branches on the values of its activations (as a mixture of experts does)")

    def __repr__(self, *, tensor_contents: Any = None) -> str:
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


@dataclass
class Recorder:
    """Makes the nodes of one trace, each marked with the module that was running."""

    tokens: int
    model_type: str
    dispatch: Callable[..., Any]
    scopes: list[tuple[str, int | None]] = field(default_factory=lambda: [("", None)])
    _nodes: dict[tuple[Any, ...], Node] = field(default_factory=dict)
    _reshapes: dict[tuple[Node, Dims], Node] = field(default_factory=dict)
    _arrays: dict[str, Weight] = field(default_factory=dict)
    windows: dict[Mask, int] = field(default_factory=dict)

    def refusal(self, reason: str) -> UnsupportedError:
        where = f"module {self.scopes[-1][0]}" if self.scopes[-1][0] else "top level"
        return UnsupportedError(
            f"llmc cannot export this {self.model_type} model: its {where} {reason}. "
            "docs/models.md lists the families that work."
        )

    def mixes_tokens(self, how: str) -> UnsupportedError:
        return self.refusal(f"mixes tokens outside transformers' attention interface ({how})")

    def node(self, op: str, *inputs: Node, weights: dict[str, Weight] | None = None, **attrs: Any) -> Node:
        """A repeated computation gives the node that it gave before."""
        key = (op, inputs, *attrs.items(), *(weights or {}).items())
        if not inputs or key not in self._nodes:
            self._nodes[key] = Node(op, inputs, attrs, weights or {}, *self.scopes[-1])
        return self._nodes[key]

    def symbol(self, node: Node, shape: Sequence[int], axis: int) -> Symbol:
        return Symbol(self, shape, Activation(node, axis), torch.int64 if node.shape == () else torch.float32)

    def shaped(self, symbol: Symbol, axes: Sequence[int]) -> Node:
        """The symbol's node, with one axis for each of these torch axes."""
        return self.reshaped(symbol.activation.node, tuple(symbol.shape[axis] for axis in axes) or (1,))

    def reshaped(self, node: Node, shape: Dims) -> Node:
        if node.shape == ():
            raise self.refusal("computes with the token ids themselves")
        source = node.inputs[0] if node.op == "reshape" else node
        if (source, shape) not in self._reshapes:
            self._reshapes[source, shape] = source.reshaped(shape)
        return self._reshapes[source, shape]

    def weight(self, value: Any, shape: Dims) -> Weight:
        """A parameter, real tensor or number as a weight of this shape. Equal arrays become one object."""
        if not isinstance(value, Symbol):
            array = ArrayWeight(torch.as_tensor(value).reshape(shape))
            return self._arrays.setdefault(array.key, array)
        if not isinstance(value.meaning, Parameter):
            raise self.refusal("multiplies two activations as matrices, outside transformers' attention interface")
        weight = value.meaning.weight
        assert weight.size == math.prod(shape)
        if weight.shape == shape:
            return weight
        if weight.rows == shape[0]:
            return MappedWeight(torch.clone, weight, shape=shape)
        return ComputedWeight(torch.clone, weight, shape=shape)
