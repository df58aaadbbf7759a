"""Lowers short convolutions and linear attention to ops that XNNPACK has. The caller keeps their states."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial, reduce

import numpy as np
import torch

from llmc.compiler.ir import Node
from llmc.targets.executorch import values
from llmc.targets.executorch.lowering import Lowering
from llmc.targets.executorch.values import Value, binary, concat, constant, narrow, permute, unary, view
from llmc.targets.scan_blocks import Binary, BlockScan


def causal_conv(lowering: Lowering, node: Node, x: Value) -> Value:
    tokens, taps = lowering.shape.tokens, node.weight.shape[1]
    window = concat([_read_state(lowering, node), x], 0)
    kept = (
        narrow(window, 0, 1, taps)
        if tokens == 1
        else values.matmul(lowering.once(_last_real, lowering, taps - 1), window)
    )
    _write_state(lowering, node, kept)
    weights = node.weight.read().T
    terms = [
        binary("mul", narrow(window, 0, tap, tap + tokens), constant(weights[tap : tap + 1])) for tap in range(taps)
    ]
    if "bias" in node.weights:
        terms.append(lowering.constants.floats(node.weights["bias"]))
    return reduce(partial(binary, "add"), terms)


def linear_attention(lowering: Lowering, node: Node, query: Value, key: Value, value: Value, *gates: Value) -> Value:
    (decay, *beta), (tokens, heads, _) = gates, value.shape
    if tokens > 1:  # with no key and no decay, a token leaves the state as it was
        key, decay = (binary("mul", x, lowering.once(_real_tokens, lowering)) for x in (key, decay))
    inputs = [_for_each_head(permute(x, 1, 0, 2), heads) for x in (query, key, value, decay, *beta)]
    scan = BlockScan(_Ops(lowering), _read_state(lowering, node))
    y = scan.run(tokens, *inputs)
    _write_state(lowering, node, scan.state)
    return permute(y, 1, 0, 2)


def _for_each_head(x: Value, heads: int) -> Value:
    own, *rest = x.shape
    return view(concat([view(x, own, 1, -1)] * (heads // own), 1), heads, *rest)


def _read_state(lowering: Lowering, node: Node) -> Value:
    [state] = lowering.interface.states_in(node.attrs["slot"])
    _count(lowering)  # every method takes it, even one that has no padding
    return view(lowering.input(lowering.interface.name("state_in", state), state.tensor_shape(0)), *state.shape)


def _write_state(lowering: Lowering, node: Node, value: Value) -> None:
    [state] = lowering.interface.states_in(node.attrs["slot"])
    lowering.outputs[lowering.interface.name("state_out", state)] = view(value, *state.tensor_shape(0))


def _count(lowering: Lowering) -> Value:
    return lowering.input(lowering.interface.name("count"), (1,))


def _real_tokens(lowering: Lowering) -> Value:
    """Returns [tokens, 1, 1], with 1 for a real token and 0 for padding."""
    places = torch.arange(lowering.shape.tokens, dtype=torch.float32).view(-1, 1, 1)
    return unary("clamp", binary("sub", view(_count(lowering), 1, 1, 1), constant(places)), 0.0, 1.0)


def _last_real(lowering: Lowering, rows: int) -> Value:
    """Returns the matrix that picks, from a state's rows and then the step's, the last `rows` before any padding."""
    offsets = torch.arange(rows + lowering.shape.tokens, dtype=torch.float32) - torch.arange(rows)[:, None]
    distance = unary("abs", binary("sub", view(_count(lowering), 1, 1), constant(offsets)))
    return unary("relu", binary("add", unary("neg", distance), 1.0))


@dataclass(frozen=True)
class _Ops:
    lowering: Lowering

    def binary(self, op: Binary, a: Value, b: Value) -> Value:
        return binary(op, a, b)

    def exp(self, x: Value) -> Value:
        return unary("exp", x)

    def matmul(self, a: Value, b: Value) -> Value:
        return values.matmul(a if a.shape[0] == b.shape[0] else self.lowering.once(_repeated, a, b.shape[0]), b)

    def transposed(self, x: Value) -> Value:
        return permute(x, 0, 2, 1)

    def rows(self, x: Value, start: int, stop: int) -> Value:
        return narrow(x, 1, start, stop)

    def joined_rows(self, parts: list[Value]) -> Value:
        return concat(parts, 1)

    def constant(self, matrix: np.ndarray) -> Value:
        return self.lowering.once(_matrix, matrix.astype(np.float32).tobytes(), len(matrix))


def _matrix(data: bytes, size: int) -> Value:
    return constant(torch.frombuffer(bytearray(data), dtype=torch.float32).view(1, size, size).clone())


def _repeated(matrix: Value, heads: int) -> Value:
    """Returns a constant for each head, as a computed value: `bmm` neither broadcasts nor takes a constant first."""
    return binary("mul", matrix, constant(torch.ones(heads, 1, 1)))
