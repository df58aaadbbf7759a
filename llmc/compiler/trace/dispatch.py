"""Routes each ATen call on a symbol to the rule that records it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_map, tree_unflatten

from llmc.compiler.trace import arithmetic, layout
from llmc.compiler.trace.symbols import Activation, Mask, Parameter, Recorder, Symbol, Unusable, symbols_in
from llmc.compiler.weights import ComputedWeight, TransposedWeight

RULES = layout.RULES | arithmetic.RULES

_COPIES = {"clone", "_to_copy", "dropout", "native_dropout"}
_ALIASES = {"alias", "detach", "contiguous", "to", "type_as", "lift_fresh", "resolve_conj", "resolve_neg"}
_FILLS = {"zeros_like": 0, "ones_like": 1, "empty_like": 0, "new_zeros": 0, "new_ones": 1, "new_empty": 0}
_BRANCHES = {"_local_scalar_dense", "item", "is_nonzero", "nonzero", "topk", "sort", "argmax", "argsort", "equal"}
_CONVOLUTIONS = {"conv1d", "convolution", "cumsum", "cumprod", "roll", "unfold", "scaled_dot_product_attention"}


def dispatch(recorder: Recorder, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    name = func.overloadpacket.__name__
    symbols = symbols_in([*args, *kwargs.values()])
    if name in _FILLS:
        shape = args[1] if name.startswith("new_") else args[0].shape
        return torch.full((), _FILLS[name], dtype=kwargs.get("dtype") or args[0].dtype).expand(tuple(shape))
    if name in _COPIES | _ALIASES:
        return _unchanged(recorder, name, args, kwargs)
    for symbol in symbols:
        if isinstance(symbol.meaning, Unusable):
            raise symbol.meaning.error
        if isinstance(symbol.meaning, Mask):
            raise recorder.mixes_tokens("it reads the attention mask")
        if symbol.version != symbol.shared.version:
            raise recorder.refusal("writes into a view of a tensor")

    if name.endswith("_") and not name.endswith("__"):
        return _in_place(recorder, func, name[:-1], args, kwargs)
    looks_up_positions = name == "embedding"
    if not looks_up_positions and not any(isinstance(symbol.meaning, Activation) for symbol in symbols):
        return _on_weights(recorder, func, name, args, kwargs)
    if name in _BRANCHES:
        raise recorder.refusal(f"branches on the values of its activations ({name}, as in a mixture of experts)")
    if name in _CONVOLUTIONS:
        raise recorder.mixes_tokens(name)
    if name in RULES:
        result = RULES[name](recorder, *args, **kwargs)
        if func.is_view:
            for view in symbols_in([result]):
                view.shared, view.version = args[0].shared, args[0].version
        return result
    result = func.decompose(*args, **kwargs)
    if result is NotImplemented:
        raise recorder.refusal(f"uses the operation {name}, which llmc does not have")
    return result


def _unchanged(recorder: Recorder, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Copies, and casts between floats: the IR is float32 throughout."""
    source = args[0]
    asked = [item.dtype if isinstance(item, Tensor) else item for item in (*args[1:], kwargs.get("dtype"))]
    dtype = next((item for item in asked if isinstance(item, torch.dtype)), source.dtype)
    if not isinstance(source, Symbol):
        return source.to(dtype)
    if isinstance(source.meaning, Activation) and dtype.is_floating_point != source.dtype.is_floating_point:
        raise recorder.refusal(f"casts an activation to {dtype}")
    result = Symbol(recorder, source.shape, source.meaning, dtype)
    if name in _ALIASES or name == "dropout":
        result.shared = source.shared
        result.version = source.version
    elif source.version != source.shared.version:
        raise recorder.refusal("writes into a view of a tensor")
    return result


def _in_place(recorder: Recorder, func: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Symbol:
    """Rebinds the tensor. Its other views go stale, and are refused if they are used again."""
    target = args[0]
    if not isinstance(target, Symbol) or not isinstance(target.meaning, Activation) or name not in arithmetic.RULES:
        raise recorder.refusal(f"writes into a tensor ({func.overloadpacket.__name__})")
    target.meaning = arithmetic.RULES[name](recorder, *args, **kwargs).meaning
    target.shared.version += 1
    target.version = target.shared.version
    return target


@dataclass(frozen=True)
class _Replay:
    """An ATen call on weights, put off until they are read."""

    op: str
    arguments: Any  # with a _Hole for each weight
    output: int

    def __call__(self, *weights: Tensor) -> Tensor:
        leaves, structure = tree_flatten(self.arguments)
        remaining = iter(weights)
        filled = [next(remaining).reshape(leaf.shape) if isinstance(leaf, _Hole) else leaf for leaf in leaves]
        args, kwargs = tree_unflatten(filled, structure)
        packet, overload = self.op.split(".")
        return tree_flatten(getattr(getattr(torch.ops.aten, packet), overload)(*args, **kwargs))[0][self.output]


@dataclass(frozen=True)
class _Hole:
    shape: tuple[int, ...]


def _on_weights(recorder: Recorder, func: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if name in _BRANCHES:
        raise recorder.refusal("branches on the values of its weights")
    symbols = symbols_in([*args, *kwargs.values()])
    weights = [recorder.weight(symbol, tuple(symbol.shape) or (1,)) for symbol in symbols]
    if name in ("t", "numpy_T", "transpose", "permute") and args[0].ndim == 2:
        order = func(torch.empty(2, 3), *args[1:]).shape
        if order == (3, 2):
            return Symbol(recorder, args[0].shape[::-1], Parameter(TransposedWeight(weights[0])))

    def as_meta(value: Any) -> Any:
        return torch.empty(value.shape, dtype=value.dtype, device="meta") if isinstance(value, Tensor) else value

    outputs, structure = tree_flatten(func(*tree_map(as_meta, args), **tree_map(as_meta, kwargs)))
    arguments = tree_map(lambda leaf: _Hole(tuple(leaf.shape)) if isinstance(leaf, Symbol) else leaf, (args, kwargs))
    results = []
    for number, output in enumerate(outputs):
        weight = ComputedWeight(_Replay(func.__name__, arguments, number), *weights, shape=tuple(output.shape) or (1,))
        results.append(Symbol(recorder, output.shape, Parameter(weight), output.dtype))
    return tree_unflatten(results, structure)
