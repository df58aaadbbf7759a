"""Pattern-matches RMSNorm and LayerNorm, and removes no-op arithmetic such as `x * 1`."""

from collections.abc import Iterator

import torch

from llmc.compiler.ir import Node
from llmc.compiler.weights import ArrayWeight, ComputedWeight, Weight

_NEUTRAL = {"mul": 1.0, "div": 1.0, "add": 0.0, "sub": 0.0}


def scalar(node: Node) -> float | None:
    """Returns the value of a one-element constant from the model's code, else None. No checkpoint is read."""
    if node.op == "constant" and node.size == 1 and isinstance(node.weight, ArrayWeight):
        return float(node.weight.read())
    return None


def fuse_norm(node: Node) -> Node | None:
    if node.op in _NEUTRAL and scalar(node.inputs[1]) == _NEUTRAL[node.op]:
        return node.inputs[0]
    if node.op == "div" and (root := _bare(node.inputs[1])).op == "sqrt":
        return _norm(node, node.inputs[0], root.inputs[0])
    for x, other in _either_order(node, "mul"):
        factor = _bare(other)
        inverse_root = factor.op == "rsqrt" or (factor.op == "pow" and scalar(factor.inputs[1]) == -0.5)
        if inverse_root and (norm := _norm(node, x, factor.inputs[0])):
            return norm
        if x.op in ("rms_norm", "layer_norm") and not x.weights and (weight := _vector(other, x)):
            return x.with_weights(weight=weight)
    for x, other in _either_order(node, "add"):
        if x.op == "layer_norm" and "bias" not in x.weights and (bias := _vector(other, x)):
            return x.with_weights(bias=bias)
    return None


def _bare(node: Node) -> Node:
    return _bare(node.inputs[0]) if node.op == "reshape" else node


def _either_order(node: Node, op: str) -> Iterator[tuple[Node, Node]]:
    if node.op == op:
        yield node.inputs[0], node.inputs[1]
        yield node.inputs[1], node.inputs[0]


def _averaged(node: Node) -> Node | None:
    """Returns x if `node` is the mean of x over its last axis, else None."""
    node = _bare(node)
    return node.inputs[0] if node.op == "mean" and node.attrs["axis"] == len(node.shape) - 1 else None


def _norm(product: Node, x: Node, radicand: Node) -> Node | None:
    if product.shape != x.shape or {item.shape for item in product.inputs} != {x.shape, (*x.shape[:-1], 1)}:
        return None
    for variance, constant in _either_order(_bare(radicand), "add"):
        eps, square = scalar(constant), _averaged(variance)
        if eps is None or square is None or square.inputs[:1] != (x,):
            continue
        if (square.op == "pow" and scalar(square.inputs[1]) == 2) or (square.op == "mul" and square.inputs[1] is x):
            if x.op == "sub" and _averaged(x.inputs[1]) is x.inputs[0] and x.inputs[1].shape[-1] == 1:
                return product.beside("layer_norm", x.inputs[0], eps=eps)
            return product.beside("rms_norm", x, eps=eps)
    return None


def _vector(constant: Node, norm: Node) -> Weight | None:
    width = norm.shape[-1]
    if constant.op != "constant" or constant.shape[-1] != width or constant.size != width:
        return None
    weight = constant.weight
    return weight if len(weight.shape) == 1 else ComputedWeight(torch.flatten, weight, shape=(width,))
