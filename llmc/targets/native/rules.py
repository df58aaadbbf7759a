"""Lowers each IR op to the runtime's."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

from llmc.compiler.ir import Node
from llmc.compiler.weights import TransposedWeight
from llmc.passes.fuse.norms import scalar
from llmc.targets.native import matrices
from llmc.targets.native.builder import Builder
from llmc.targets.native.format import BINARY, KERNEL_FUNCTIONS, REDUCTIONS, UNARY, Kind
from llmc.targets.native.instructions import Instruction
from llmc.targets.native.views import View


def _unary(builder: Builder, node: Node) -> View:
    result = builder.emit(Kind.UNARY, node.shape, builder.dense_rows(node.inputs[0]), variant=UNARY.index(node.op))
    if node.op in KERNEL_FUNCTIONS:
        builder.offer_for_fusion(node)
    return result


def _binary(builder: Builder, node: Node) -> View:
    for first, second in (node.inputs, node.inputs[::-1]) if node.op in ("add", "mul") else (node.inputs,):
        if extended := _extended(builder, node, first, second):
            return builder.fuse(extended, node)
    a, b = (builder.values[item].broadcast(node.shape) for item in node.inputs)
    return builder.emit(Kind.BINARY, node.shape, a, b, variant=BINARY.index(node.op))


def _extended(builder: Builder, node: Node, first: Node, second: Node) -> Instruction | None:
    """Returns the instruction that gives `first`, changed to apply the node too, if it can.

    A product takes on a constant factor and a residual, and an activation function its multiplier.
    """
    product = builder.fusable(first, node, lambda x: x.kind == Kind.LINEAR and not x.inputs[matrices.ADDEND])
    gate = builder.fusable(first, node, lambda x: x.kind == Kind.UNARY and len(x.inputs) == 1)
    if product and node.op in ("mul", "div") and (number := scalar(second)):
        product.factors = (product.factors[0] * (number if node.op == "mul" else 1 / number),)
        return product
    if product and node.op == "add" and second.shape == node.shape:
        product.inputs[matrices.ADDEND] = builder.dense(second)
        return product
    if gate and node.op == "mul" and second.shape == node.shape:
        gate.inputs.append(builder.dense_rows(second))
        return gate
    return None


def _concat(builder: Builder, node: Node) -> View:
    result, axis, start = builder.new(node.shape), node.attrs["axis"], 0
    for item in node.inputs:
        builder.copy(builder.values[item], result.sliced(axis, start, start := start + item.shape[axis]))
    return result


def _reduce(builder: Builder, node: Node) -> View:
    x, axis = builder.dense(node.inputs[0]), node.attrs["axis"]
    dims = (math.prod(x.shape[:axis]), x.shape[axis], math.prod(x.shape[axis + 1 :]))
    return builder.emit(Kind.REDUCE, node.shape, x, variant=REDUCTIONS.index(node.op), dims=dims)


def _by_rows(builder: Builder, node: Node, kind: Kind, *more: View | None, variant: int = 0) -> View:
    x = builder.dense(node.inputs[0])
    dims, factors = (math.prod(x.shape[:-1]), x.shape[-1], node.shape[-1]), (node.attrs.get("eps", 0),)
    return builder.emit(kind, node.shape, x, *more, variant=variant, dims=dims, factors=factors)


def _norm(builder: Builder, node: Node) -> View:
    gain, bias = (builder.constant(node, role) for role in ("weight", "bias"))
    return _by_rows(builder, node, Kind.NORM, gain, bias, variant=node.op == "layer_norm")


def _position(builder: Builder, node: Node) -> View:
    table = builder.constant(node, "weight")
    return builder.emit(Kind.POSITION, node.shape, table, dims=(node.size, node.attrs["switch"]))


def _rope(builder: Builder, node: Node) -> View:
    x, tables = builder.dense(node.inputs[0]), (builder.constant(node, role) for role in ("cos", "sin"))
    dims = (node.weights["cos"].shape[1], node.attrs["switch"], *node.shape)
    return builder.emit(Kind.ROPE, node.shape, x, *tables, variant=node.attrs["interleaved"], dims=dims)


def _attention(builder: Builder, node: Node) -> View:
    state, attrs = builder.state(node), node.attrs
    if attrs["slot"] not in builder.stored_slots:
        builder.stored_slots.add(attrs["slot"])
        rows: list[View | None] = [builder.dense(item) for item in node.inputs[1:]]
        builder.instructions.append(Instruction(Kind.STORE, None, rows, state=state))
    inputs = (builder.dense(node.inputs[0]), builder.constant(node, "sinks"), builder.constant(node, "slopes"))
    dims, factors = (node.shape[0], attrs["window"]), (attrs["scale"], attrs["softcap"])
    return builder.emit(Kind.ATTENTION, node.shape, *inputs, dims=dims, factors=factors, state=state)


def _convolution(builder: Builder, node: Node) -> View:
    shared = builder.shared
    taps = shared.storage.constant(shared.derived.setdefault(node.weight, TransposedWeight(node.weight)))
    x, bias = builder.dense(node.inputs[0]), builder.constant(node, "bias")
    return builder.emit(Kind.CONVOLUTION, node.shape, x, taps, bias, state=builder.state(node))


def _recurrence(builder: Builder, node: Node) -> View:
    query, key, value, logarithm, *beta = map(builder.dense, node.inputs)
    decay = builder.emit(Kind.UNARY, logarithm.shape, logarithm, variant=UNARY.index("exp"))
    return builder.emit(
        Kind.RECURRENCE,
        node.shape,
        *(query, key, value, decay, *beta),
        variant=decay.shape[1] > 1,
        dims=(*key.shape, *value.shape),
        state=builder.state(node),
    )


def _once_for_each_slot(rule: Callable[[Builder, Node], View], builder: Builder, node: Node) -> View:
    """A second op on the same slot would advance its state twice."""
    if (slot := node.attrs["slot"]) not in builder.recurred:
        builder.recurred[slot] = rule(builder, node)
    return builder.recurred[slot]


def _first(builder: Builder, node: Node) -> View:
    return builder.values[node.inputs[0]]


RULES: dict[str, Callable[[Builder, Node], View]] = {
    **{name: _unary for name in UNARY if name != "copy"},
    **dict.fromkeys(BINARY, _binary),
    **dict.fromkeys(REDUCTIONS, _reduce),
    "constant": lambda builder, node: builder.shared.storage.constant(node.weight),
    "to_float": _first,  # the runtime keeps indices as floats
    "reshape": lambda builder, node: builder.dense(node.inputs[0]).reshaped(node.shape),
    "slice": lambda builder, node: _first(builder, node).sliced(**node.attrs),
    "transpose": lambda builder, node: _first(builder, node).transposed(node.attrs["order"]),
    "concat": _concat,
    "rms_norm": _norm,
    "layer_norm": _norm,
    "softmax": lambda builder, node: _by_rows(builder, node, Kind.SOFTMAX),
    "top_k": lambda builder, node: _by_rows(builder, node, Kind.TOP_K),
    "gather": lambda builder, node: _by_rows(builder, node, Kind.GATHER, builder.dense(node.inputs[1])),
    "permute": lambda builder, node: _by_rows(builder, node, Kind.GATHER, builder.constant(node, "weight"), variant=1),
    "position": _position,
    "rope": _rope,
    "attention": _attention,
    "causal_conv": partial(_once_for_each_slot, _convolution),
    "linear_attention": partial(_once_for_each_slot, _recurrence),
    "embedding": matrices.embedding,
    "linear": matrices.linear,
    "expert_linear": matrices.expert_linear,
    "expert_sum": matrices.expert_sum,
}
