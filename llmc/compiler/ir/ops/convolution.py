"""The short causal convolution of hybrid models, with a filter for each channel. Its state is the latest inputs."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional

from llmc.compiler.ir.node import Node, Op, StateSpec, define
from llmc.compiler.ir.ops.matrices import with_bias
from llmc.compiler.ir.signature import Dims, Signature, Step, expect


def _shape(given: Signature) -> Dims:
    shape, weight = given.inputs[0], given.weights["weight"]
    fits = len(weight.shape) == 2 and shape == weight.shape[:1] and weight.shape[1] > 1
    expect(fits, f"weight {weight} must be [channels, taps] with two or more taps, for input {shape}")
    expect("bias" not in given.weights or given.weights["bias"].shape == shape, "its bias has the wrong size")
    return shape


def _convolve(step: Step, node: Node, x: Tensor) -> Tensor:
    taps, results = step.read(node.weight).T.contiguous(), []
    for sequence in x.split(list(step.lengths)):
        padded = functional.pad(sequence, (0, 0, len(taps) - 1, 0))
        y = sequence * taps[-1]
        for index, tap in enumerate(taps[:-1]):
            y = torch.addcmul(y, padded[index : index + len(sequence)], tap)
        results.append(y)
    return with_bias(step, node, torch.cat(results))


def _latest_inputs(node: Node) -> list[StateSpec]:
    channels, taps = node.weight.shape
    return [StateSpec("conv", node.inputs[0], (taps - 1, channels), 0, recurrent=True)]


# `weight` is [channels, taps]. The last tap multiplies the token's own value.
define("causal_conv", Op(1, _shape, _convolve, {"slot": None}, ("weight",), ("bias",), state=_latest_inputs))
