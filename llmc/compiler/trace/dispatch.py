"""Routes each ATen call on a symbol to the rule that records it."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from llmc.compiler.trace import (
    arithmetic,
    attention,
    complex_pairs,
    convolutions,
    folded,
    layout,
    parameters,
    ranking,
    routing,
    sinks,
    token_ids,
    writes,
)
from llmc.compiler.trace.attention import Scores
from llmc.compiler.trace.complex_pairs import Complex
from llmc.compiler.trace.convolutions import Padded
from llmc.compiler.trace.masks import Mask
from llmc.compiler.trace.routing import OTHER_INDEXING, holds_indices
from llmc.compiler.trace.sinks import RowValue
from llmc.compiler.trace.symbols import Activation, Folded, Parameter, Recorder, Symbol, Unusable, means, symbols_in
from llmc.compiler.trace.token_ids import Ids
from llmc.compiler.trace.writes import Blank, BlankSlice, Filled

RULES = {
    **(layout.RULES | arithmetic.RULES | ranking.RULES | routing.RULES | convolutions.RULES | complex_pairs.RULES),
    "scaled_dot_product_attention": attention.dot_product_attention,
}
_SCORE_RULES = attention.RULES | sinks.SCORE_RULES

_COPIES = {"clone", "_to_copy"}
_ALIASES = {"alias", "detach", "contiguous", "to", "type_as", "lift_fresh", "resolve_conj", "resolve_neg", "dropout"}
_UNCHANGED = _COPIES | _ALIASES
_FILLS = {"zeros_like": 0, "ones_like": 1, "new_zeros": 0, "new_ones": 1}
_BLANKS = {"empty_like", "new_empty"}
_READS = {"_local_scalar_dense", "item", "is_nonzero", "nonzero", "equal", "allclose"}
_CHOICES = {"sort", "argsort"}
_ON_INDICES = {
    *layout.RULES,
    *routing.RULES,
    "scatter_",
    "gather",
    "concat",
    "flatten",
    "narrow",
    "chunk",
    "expand_as",
    "view_as",
    "reshape_as",
}
_RECURRENCES = {"conv2d", "convolution", "cumsum", "cumprod", "roll", "unfold"}


def dispatch(recorder: Recorder, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    name = func.overloadpacket.__name__
    if any(means(symbol, Filled) for symbol in symbols_in([*args, *kwargs.values()])):
        if func._schema.is_mutable and means(args[0], Filled):
            return writes.into_filled(recorder, name, args, kwargs)
        return func(*tree_map(writes.as_real, args), **tree_map(writes.as_real, kwargs))
    if name in (*_FILLS, *_BLANKS, "full_like"):
        shape, dtype = args[1] if name.startswith("new_") else args[0].shape, kwargs.get("dtype") or args[0].dtype
        if name in _BLANKS:
            return Symbol(recorder, shape, Blank(), dtype)
        values = torch.full((), args[1] if name == "full_like" else _FILLS[name], dtype=dtype).expand(tuple(shape))
        like_activation = name.endswith("_like") and means(args[0], Activation) and dtype.is_floating_point
        return Symbol(recorder, shape, Filled(values), dtype) if like_activation else values
    if name in _UNCHANGED:
        return _unchanged(recorder, name, args, kwargs)
    symbols = symbols_in([*args, *kwargs.values()])
    for symbol in symbols:
        symbol.check_usable()
    if any(isinstance(symbol.meaning, Blank | BlankSlice) for symbol in symbols):
        return writes.into_blank(recorder, name, *args)
    if any(map(holds_indices, symbols)) and name not in _ON_INDICES:
        if name in routing.ARITHMETIC:
            return routing.arithmetic(recorder, name, args, kwargs)
        raise recorder.refusal(OTHER_INDEXING)
    if func._schema.is_mutable:
        return writes.in_place(recorder, name, args, kwargs)
    if name in ("expand_as", "view_as", "reshape_as"):  # the second tensor only lends its shape
        return getattr(args[0], name.removesuffix("_as"))(args[1].shape)
    result = _by_meaning(recorder, func, name, symbols, args, kwargs)
    if func.is_view:
        for view in symbols_in([result]):
            view.as_view_of(args[0])
    return result


def _by_meaning(recorder: Recorder, func: Any, name: str, symbols: list[Symbol], args: Any, kwargs: Any) -> Any:
    kinds = {type(symbol.meaning): symbol for symbol in symbols}
    if Ids in kinds:
        return token_ids.apply(recorder, func, name, kinds[Ids], args, kwargs)
    if name in _READS:
        what = "weights" if kinds.keys() == {Parameter} else "activations"
        raise recorder.refusal(f"branches on the values of its {what}")
    if Folded in kinds:
        return folded.apply(recorder, func, name, args, kwargs)
    if Padded in kinds:
        rules, missing = convolutions.PADDED_RULES, convolutions.OTHER_CONVOLUTION
    elif Complex in kinds:
        rules, missing = complex_pairs.COMPLEX_RULES, complex_pairs.OTHER_ARITHMETIC
    elif RowValue in kinds:
        rules, missing = sinks.ROW_RULES, attention.OTHER_SOFTMAX
    elif Scores in kinds or Mask in kinds:
        rules, missing = _SCORE_RULES, attention.OTHER_SOFTMAX if Scores in kinds else attention.OWN_MASK
    elif Activation not in kinds and name != "embedding":
        return parameters.apply(recorder, func, name, args, kwargs)
    elif name in _CHOICES:
        raise recorder.refusal("sorts its activations")
    elif name in _RECURRENCES:
        raise recorder.mixes_tokens("a recurrence that is not one of the scan kernels that llmc knows")
    else:
        rules, missing = RULES, f"uses the operation {name}, which llmc does not have"
    result = rules[name](recorder, *args, **kwargs) if name in rules else func.decompose(*args, **kwargs)
    if result is NotImplemented:
        raise recorder.refusal(missing)
    return result


def _is_float(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point and dtype.itemsize > 1


def _unchanged(recorder: Recorder, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Records a copy, or a cast between floats, as no op at all: the IR's floats are all float32."""
    source = args[0]
    asked = [item.dtype if isinstance(item, Tensor) else item for item in (*args[1:], kwargs.get("dtype"))]
    dtype = next((item for item in asked if isinstance(item, torch.dtype)), source.dtype)
    if not isinstance(source, Symbol):
        return source.to(dtype)
    meaning = source.meaning
    if isinstance(meaning, Ids):
        meaning = Ids(meaning.input, meaning.values.to(dtype))
    elif isinstance(meaning, Blank | BlankSlice):
        return source if name in _ALIASES else writes.into_blank(recorder, name, *args)
    elif isinstance(meaning, Mask):
        keeps_meaning = _is_float(dtype) or (dtype == torch.bool and not meaning.biases)
        if dtype != source.dtype and not (source.is_floating_point() and keeps_meaning):
            raise recorder.refusal(attention.OWN_MASK)
    elif holds_indices(source) and (_is_float(dtype) or dtype in (torch.int32, torch.int64)):
        meaning = Activation(recorder.node("to_float", meaning.node), meaning.axis) if _is_float(dtype) else meaning
    elif dtype == torch.bool != source.dtype and isinstance(meaning, Activation):
        return source.float().abs() > 0
    elif dtype != source.dtype and not _is_float(dtype):
        raise recorder.refusal(f"casts an activation or a weight to {dtype}")
    result = Symbol(recorder, source.shape, meaning, dtype)
    if name in _ALIASES:
        return result.as_view_of(source)
    if not isinstance(meaning, Unusable):
        source.check_usable()
    return result
