"""SwiGLU on interleaved pairs (gate, up), the form that fused kernels for experts take.

g * sigmoid(alpha * g) * (u + beta)        g = min(gate, limit), u = clamp(up, -limit, limit)
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

from llmc.compiler.ir.building import Builder
from llmc.compiler.ir.node import Node, Op, define
from llmc.compiler.ir.signature import Dims, Signature, Step, expect


def _shape(given: Signature) -> Dims:
    shape = given.inputs[0]
    expect(bool(shape) and shape[-1] % 2 == 0, f"the last axis of {shape} does not hold pairs")
    return *shape[:-1], shape[-1] // 2


def swiglu(gate: Tensor, up: Tensor, alpha: float, beta: float, limit: float) -> Tensor:
    gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    return gate * torch.sigmoid(alpha * gate) * (up + beta)


def _evaluate(_: Step, node: Node, x: Tensor) -> Tensor:
    return swiglu(x[..., 0::2], x[..., 1::2], **node.attrs)


def _decomposed(node: Node) -> Node:
    op, limit = Builder(node), node.attrs["limit"]
    pairs = op.reshape(node.inputs[0], node.size, 2)
    gate, up = (op.reshape(op.slice(pairs, 1, side, side + 1), *node.shape) for side in (0, 1))
    if limit < math.inf:
        gate, up = op("minimum", gate, limit), op("maximum", op("minimum", up, limit), -limit)
    gate = op("mul", gate, op("sigmoid", op("mul", gate, node.attrs["alpha"])))
    return op("mul", gate, op("add", up, node.attrs["beta"]))


define("swiglu", Op(1, _shape, _evaluate, {"alpha": 1.0, "beta": 0.0, "limit": math.inf}, decompose=_decomposed))
