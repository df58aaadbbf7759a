"""Norms over the last axis."""

from __future__ import annotations

import torch
from torch import Tensor

from llmc.compiler.ir.node import Node, Op, define
from llmc.compiler.ir.ops.matrices import with_bias
from llmc.compiler.ir.signature import REQUIRED, Dims, Signature, Step, expect


def _norm_shape(given: Signature) -> Dims:
    for weight in given.weights.values():
        expect(weight.shape == given.inputs[0][-1:], f"weight {weight} does not fit input {given.inputs[0]}")
    return given.inputs[0]


def _rms_norm(step: Step, node: Node, x: Tensor) -> Tensor:
    y = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + node.attrs["eps"])
    return y * step.read(node.weight) if "weight" in node.weights else y


def _layer_norm(step: Step, node: Node, x: Tensor) -> Tensor:
    return with_bias(step, node, _rms_norm(step, node, x - x.mean(-1, keepdim=True)))


define("rms_norm", Op(1, _norm_shape, _rms_norm, {"eps": REQUIRED}, optional_weights=("weight",)))
define("layer_norm", Op(1, _norm_shape, _layer_norm, {"eps": REQUIRED}, optional_weights=("weight", "bias")))
