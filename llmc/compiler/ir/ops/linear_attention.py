"""The recurrence of linear attention, gated delta nets and Mamba. Each head keeps a matrix S [key size, value size].

S = exp(decay) * S
S = S + key uᵀ        u = value, or beta * (value - Sᵀ key) with the delta rule
y = Sᵀ query
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

from llmc.compiler.ir.node import Node, Op, StateSpec, define
from llmc.compiler.ir.signature import Dims, Signature, Step, expect

_BLOCK = 64


def _shape(given: Signature) -> Dims:
    expect(len(given.inputs) in (4, 5), "it takes query, key, value and decay, and beta for the delta rule")
    query, key, value, decay, *beta = given.inputs
    fits = all(len(shape) == 2 for shape in given.inputs) and query == key and value[0] % key[0] == 0
    expect(fits, f"query, key and value must be [heads, size], not {given.inputs[:3]}")
    expect(decay in ((value[0], 1), (value[0], key[1])), f"its decay must be one a head or key channel, not {decay}")
    expect(beta in ([], [(value[0], 1)]), f"its beta must be one a head, not {beta}")
    return value


def scan(query: Tensor, key: Tensor, value: Tensor, decay: Tensor, beta: Tensor | None = None) -> Tensor:
    """Returns the results of one sequence, from an empty state. Every tensor is [tokens, heads, size]."""
    repeats, by_channel = value.shape[1] // key.shape[1], decay.shape[2] > 1
    state, results = value.new_zeros(value.shape[1], key.shape[2], value.shape[2]), []
    # A block's tokens are related by one factor for each pair, so a decay for each channel needs single steps.
    step = 1 if by_channel else _BLOCK
    for start in range(0, len(value), step):
        rows = slice(start, start + step)
        q, k = (part[rows].transpose(0, 1).repeat_interleave(repeats, 0) for part in (query, key))
        v, g = (part[rows].transpose(0, 1) for part in (value, decay))
        y, state = _block(state, q, k, v, g, None if beta is None else beta[rows].transpose(0, 1))
        results.append(y.transpose(0, 1))
    return torch.cat(results)


def _block(state: Tensor, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor | None) -> tuple[Tensor, Tensor]:
    """Returns the results of a few tokens [heads, tokens, size], and the state after them."""
    # In float64, because the differences of large sums would lose the small decays between them.
    total = g.double().cumsum(1)
    later = torch.ones(g.shape[1], g.shape[1], dtype=torch.bool, device=g.device).triu(1)
    between = (total[..., :1] - total[..., :1].mT).masked_fill(later, -math.inf).float().exp()
    from_start, to_end = total.float().exp(), (total[:, -1:] - total).float().exp()
    if beta is not None:
        overlaps = beta * (k @ k.mT) * between
        wanted = beta * (v - (k * from_start) @ state)
        v = torch.linalg.solve_triangular(overlaps, wanted, upper=False, unitriangular=True)
    y = (q * from_start) @ state + ((q @ k.mT) * between) @ v
    return y, state * from_start[:, -1, :, None] + (k * to_end).mT @ v


def _evaluate(step: Step, _node: Node, *inputs: Tensor) -> Tensor:
    sequences = zip(*(part.split(list(step.lengths)) for part in inputs), strict=True)
    return torch.cat([scan(*sequence) for sequence in sequences])


def _state(node: Node) -> list[StateSpec]:
    _, key, value, *_ = node.inputs
    return [StateSpec("recurrent", value, (value.shape[0], key.shape[1], value.shape[1]), 0, recurrent=True)]


def _features(node: Node) -> frozenset[str]:
    return frozenset({"channel_decay"} if node.inputs[3].shape[1] > 1 else ())


# Neighbouring value heads may share a query and key head. `decay` is a logarithm, so it is at most 0.
define("linear_attention", Op(None, _shape, _evaluate, {"slot": None}, state=_state, features=_features))
