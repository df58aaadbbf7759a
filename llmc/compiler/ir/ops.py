"""Every op: its signature, its shape rule and its reference evaluation.

Shapes are per token, and `axis` attributes count in them. Tensors at evaluation are [tokens, *shape].
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn import functional

from llmc.compiler.weights import Weight

if TYPE_CHECKING:
    from llmc.compiler.ir.node import Node

Dims = tuple[int, ...]
REQUIRED = object()


class Signature(NamedTuple):
    inputs: Sequence[Dims]
    attrs: Mapping[str, Any]
    weights: Mapping[str, Weight]


class Step(Protocol):
    """What an evaluation may ask for: whole sequences laid end to end, and access to weights."""

    lengths: Sequence[int]
    positions: Tensor

    def read(self, weight: Weight) -> Tensor: ...
    def lookup(self, weight: Weight, rows: Tensor) -> Tensor: ...
    def project(self, x: Tensor, weight: Weight) -> Tensor: ...


@dataclass(frozen=True)
class Op:
    arity: int | None
    infer: Callable[[Signature], Dims]
    evaluate: Callable[..., Tensor]  # (step, node, *inputs)
    attrs: Mapping[str, Any] = field(default_factory=dict)  # name -> default
    weights: tuple[str, ...] = ()
    optional_weights: tuple[str, ...] = ()
    elementwise: bool = False

    def check(self, given: Signature) -> tuple[dict[str, Any], Dims]:
        """The attributes with their defaults, and the result's shape."""
        _expect(self.arity in (None, len(given.inputs)), f"it takes {self.arity} inputs, not {len(given.inputs)}")
        attrs = {**self.attrs, **given.attrs}
        complete = attrs.keys() == self.attrs.keys() and all(value is not REQUIRED for value in attrs.values())
        _expect(complete, f"its attributes are {list(self.attrs)}, not {list(given.attrs)}")
        allowed = {*self.weights, *self.optional_weights}
        _expect({*self.weights} <= given.weights.keys() <= allowed, f"its weights are {sorted(allowed)}")
        for role, weight in given.weights.items():
            _expect(isinstance(weight, Weight), f"its {role} must be a Weight; wrap a tensor in ArrayWeight")
        return attrs, tuple(self.infer(given._replace(attrs=attrs)))


def _expect(condition: bool, problem: str) -> None:
    if not condition:
        raise ValueError(problem)


def _embedding_shape(given: Signature) -> Dims:
    _expect(given.inputs[0] == (), "its input must be the token ids")
    return given.weights["weight"].shape[1:]


def _linear_shape(given: Signature) -> Dims:
    shape, weight = given.inputs[0], given.weights["weight"]
    _expect(len(weight.shape) == 2 and shape[-1:] == weight.shape[1:], f"weight {weight} does not fit input {shape}")
    _expect("bias" not in given.weights or given.weights["bias"].shape == (weight.rows,), "its bias has the wrong size")
    return (*shape[:-1], weight.rows)


def _with_bias(step: Step, node: Node, y: Tensor) -> Tensor:
    return y + step.read(node.weights["bias"]) if "bias" in node.weights else y


def _norm_shape(given: Signature) -> Dims:
    for weight in given.weights.values():
        _expect(weight.shape == given.inputs[0][-1:], f"weight {weight} does not fit input {given.inputs[0]}")
    return given.inputs[0]


def _rms_norm(step: Step, node: Node, x: Tensor) -> Tensor:
    y = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + node.attrs["eps"])
    return y * step.read(node.weight) if "weight" in node.weights else y


def _layer_norm(step: Step, node: Node, x: Tensor) -> Tensor:
    return _with_bias(step, node, _rms_norm(step, node, x - x.mean(-1, keepdim=True)))


def _rope_shape(given: Signature) -> Dims:
    shape, cos, sin = given.inputs[0], given.weights["cos"], given.weights["sin"]
    _expect(len(shape) == 2 and cos.shape == sin.shape and 2 * cos.shape[1] <= shape[1], f"tables do not fit {shape}")
    return shape


def _rope(step: Step, node: Node, x: Tensor) -> Tensor:
    """Turns pairs of the first 2 * P channels of each head by tables [positions, P]; the rest pass through."""
    cos, sin = (step.lookup(node.weights[role], step.positions)[:, None] for role in ("cos", "sin"))
    pairs = cos.shape[-1]
    turned, rest = x[..., : 2 * pairs], x[..., 2 * pairs :]
    if node.attrs["interleaved"]:
        a, b = turned[..., 0::2], turned[..., 1::2]
        return torch.cat([torch.stack([a * cos - b * sin, b * cos + a * sin], -1).flatten(-2), rest], -1)
    a, b = turned[..., :pairs], turned[..., pairs:]
    return torch.cat([a * cos - b * sin, b * cos + a * sin, rest], -1)


def _attention_shape(given: Signature) -> Dims:
    query, key, value = given.inputs
    fits = all(len(shape) == 2 for shape in given.inputs) and query[1] == key[1] and key[0] == value[0]
    _expect(fits and query[0] % key[0] == 0, f"query, key and value must be [heads, size], not {given.inputs}")
    return query[0], value[1]


def visible(length: int, window: int, device: torch.device | None = None) -> Tensor:
    """[query, key]: causal, and within `window` positions if that is not 0."""
    index = torch.arange(length, device=device)
    distance = index[:, None] - index
    return (distance >= 0) & (distance < (window or length))


def attention_scores(node: Node, query: Tensor, key: Tensor) -> Tensor:
    """[heads, query, key] for one sequence, scaled and capped but not masked."""
    key = key.repeat_interleave(query.shape[1] // key.shape[1], 1)
    scores = torch.einsum("qhd,khd->hqk", query, key) * node.attrs["scale"]
    cap = node.attrs["softcap"]
    return torch.tanh(scores / cap) * cap if cap else scores


def _attend(node: Node, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    length, window = len(query), node.attrs["window"]
    if node.attrs["softcap"]:
        scores = attention_scores(node, query, key).masked_fill(~visible(length, window, query.device), -math.inf)
        value = value.repeat_interleave(query.shape[1] // value.shape[1], 1)
        return torch.einsum("hqk,khd->qhd", scores.softmax(-1), value)
    mask = visible(length, window, query.device) if 0 < window < length else None
    query, key, value = (part.transpose(0, 1)[None] for part in (query, key, value))
    return functional.scaled_dot_product_attention(
        query, key, value, mask, is_causal=mask is None, scale=node.attrs["scale"], enable_gqa=True
    )[0].transpose(0, 1)


def _attention(step: Step, node: Node, *inputs: Tensor) -> Tensor:
    sequences = zip(*(part.split(list(step.lengths)) for part in inputs), strict=True)
    return torch.cat([_attend(node, *sequence) for sequence in sequences])


def _broadcast_shape(given: Signature) -> Dims:
    a, b = given.inputs
    fits = len(a) == len(b) and all(x == y or 1 in (x, y) for x, y in zip(a, b, strict=True))
    _expect(fits, f"operands must have one rank and matching sizes, not {a} and {b}")
    return tuple(map(max, a, b))


def _reshape_shape(given: Signature) -> Dims:
    shape = given.attrs["shape"]
    _expect(bool(shape) and math.prod(shape) == math.prod(given.inputs[0]), f"{given.inputs[0]} cannot become {shape}")
    return shape


def _transpose_shape(given: Signature) -> Dims:
    shape, order = given.inputs[0], given.attrs["order"]
    _expect(sorted(order) == list(range(len(shape))), f"{order} is no order for {shape}")
    return tuple(shape[axis] for axis in order)


def _resized(shape: Dims, axis: int, size: int) -> Dims:
    _expect(0 <= axis < len(shape), f"{shape} has no axis {axis}")
    return (*shape[:axis], size, *shape[axis + 1 :])


def _slice_shape(given: Signature) -> Dims:
    axis, start, stop = (given.attrs[name] for name in ("axis", "start", "stop"))
    shape = _resized(given.inputs[0], axis, stop - start)
    _expect(0 <= start < stop <= given.inputs[0][axis], f"{start}:{stop} is outside {given.inputs[0]}")
    return shape


def _slice(_: Step, node: Node, x: Tensor) -> Tensor:
    return x.narrow(node.attrs["axis"] + 1, node.attrs["start"], node.attrs["stop"] - node.attrs["start"])


def _concat_shape(given: Signature) -> Dims:
    axis = given.attrs["axis"]
    _expect(len({_resized(shape, axis, 0) for shape in given.inputs}) == 1, f"cannot join {given.inputs}")
    return _resized(given.inputs[0], axis, sum(shape[axis] for shape in given.inputs))


def _unary(function: Callable[[Tensor], Tensor]) -> Op:
    return Op(1, lambda given: given.inputs[0], lambda _step, _node, x: function(x), elementwise=True)


def _binary(function: Callable[[Tensor, Tensor], Tensor]) -> Op:
    return Op(2, _broadcast_shape, lambda _step, _node, a, b: function(a, b), elementwise=True)


def _unfed(_: Step, node: Node) -> Tensor:
    raise ValueError(f"{node} was given no value")


OPS: dict[str, Op] = {
    # The token ids when its shape is (), else the hidden state that enters a stage.
    "input": Op(0, lambda given: given.attrs["shape"], _unfed, {"shape": REQUIRED}),
    # The same for every token: [1, *shape]. Only binary ops read it.
    "constant": Op(
        0, lambda given: given.weights["weight"].shape, lambda step, node: step.read(node.weight)[None], {}, ("weight",)
    ),
    # The row of a table [positions, *shape] at each token's position.
    "position": Op(
        0,
        lambda given: given.weights["weight"].shape[1:],
        lambda step, node: step.lookup(node.weight, step.positions),
        weights=("weight",),
    ),
    "embedding": Op(1, _embedding_shape, lambda step, node, ids: step.lookup(node.weight, ids), weights=("weight",)),
    "linear": Op(
        1,
        _linear_shape,
        lambda step, node, x: _with_bias(step, node, step.project(x, node.weight)),
        weights=("weight",),
        optional_weights=("bias",),
    ),
    "rms_norm": Op(1, _norm_shape, _rms_norm, {"eps": REQUIRED}, optional_weights=("weight",)),
    "layer_norm": Op(1, _norm_shape, _layer_norm, {"eps": REQUIRED}, optional_weights=("weight", "bias")),
    "rope": Op(1, _rope_shape, _rope, {"interleaved": False}, ("cos", "sin")),
    # Causal. `window` and `softcap` are off at 0. `slot` numbers its keys and values in the cache.
    "attention": Op(3, _attention_shape, _attention, {"scale": REQUIRED, "window": 0, "softcap": 0.0, "slot": None}),
    "reshape": Op(1, _reshape_shape, lambda _, node, x: x.reshape(len(x), *node.shape), {"shape": REQUIRED}),
    "transpose": Op(
        1,
        _transpose_shape,
        lambda _, node, x: x.permute(0, *(axis + 1 for axis in node.attrs["order"])),
        {"order": REQUIRED},
    ),
    "slice": Op(1, _slice_shape, _slice, {"axis": REQUIRED, "start": REQUIRED, "stop": REQUIRED}),
    "concat": Op(
        None, _concat_shape, lambda _, node, *parts: torch.cat(parts, node.attrs["axis"] + 1), {"axis": REQUIRED}
    ),
    "mean": Op(
        1,
        lambda given: _resized(given.inputs[0], given.attrs["axis"], 1),
        lambda _, node, x: x.mean(node.attrs["axis"] + 1, keepdim=True),
        {"axis": REQUIRED},
    ),
    "add": _binary(torch.add),
    "sub": _binary(torch.sub),
    "mul": _binary(torch.mul),
    "div": _binary(torch.div),
    "pow": _binary(torch.pow),
    "maximum": _binary(torch.maximum),
    "minimum": _binary(torch.minimum),
    "neg": _unary(torch.neg),
    "abs": _unary(torch.abs),
    "exp": _unary(torch.exp),
    "log": _unary(torch.log),
    "sqrt": _unary(torch.sqrt),
    "rsqrt": _unary(torch.rsqrt),
    "erf": _unary(torch.erf),
    "tanh": _unary(torch.tanh),
    "sigmoid": _unary(torch.sigmoid),
    "softplus": _unary(functional.softplus),
    "relu": _unary(torch.relu),
    "silu": _unary(functional.silu),
    "gelu": _unary(functional.gelu),
    "gelu_tanh": _unary(lambda x: functional.gelu(x, approximate="tanh")),
}
