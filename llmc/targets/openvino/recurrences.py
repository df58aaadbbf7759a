"""Lowers short convolutions and linear attention: in blocks where the token count is fixed, and else as a loop."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from llmc.compiler.ir import Node
from llmc.targets.openvino import scan_loop
from llmc.targets.openvino.builder import IrBuilder, Value
from llmc.targets.openvino.lowering import Lowering
from llmc.targets.scan_blocks import Binary, BlockScan

_END = 2**63 - 1


def causal_conv(lowering: Lowering, node: Node) -> Value:
    builder, cache, (channels, taps) = lowering.builder, lowering.cache, node.weight.shape
    x = cache.without_padding(lowering.value(node.inputs[0]), 3)
    window = builder.concat([cache.read_state(node, (taps - 1, channels)), x], 1)
    cache.write_state(node, cache.last_real_rows(window, taps - 1))
    weights = builder.transpose(lowering.floats(node.weight), 1, 0)
    y = lowering.floats(node.weights["bias"], 3) if "bias" in node.weights else None
    for tap in range(taps):
        shifted = builder.slice(window, 1, tap, tap + 1 - taps or _END)
        term = builder.op("Multiply", shifted, builder.unsqueeze(builder.slice(weights, 0, tap, tap + 1), 0))
        y = term if y is None else builder.op("Add", y, term)
    assert y is not None
    return y


def linear_attention(lowering: Lowering, node: Node) -> Value:
    builder, cache = lowering.builder, lowering.cache
    by_channel = "channel_decay" in node.traits.features(node)
    if lowering.cpu_extensions and (factors := _mamba2_factors(node)):
        return _selective_ssm(lowering, node, *factors)
    query, key, value, decay, *beta = map(lowering.value, node.inputs)
    # With no key and no decay, a token leaves the state as it was.
    key, decay = (cache.without_padding(x, 4) for x in (key, decay))
    query, key = (_for_each_head(builder, x, node.inputs[0].shape, node.shape[0]) for x in (query, key))
    inputs = [builder.transpose(x, 0, 2, 1, 3) for x in (query, key, value, decay, *beta)]
    state = cache.read_state(node, node.states[0].shape)
    if cache.tokens is None or by_channel:
        y, state = scan_loop.by_token(builder, node, state, *inputs)
    else:
        scan = BlockScan(_Ops(builder), state)
        y, state = scan.run(cache.tokens, *inputs), scan.state
    cache.write_state(node, state)
    return builder.transpose(y, 0, 2, 1, 3)


def _for_each_head(builder: IrBuilder, x: Value, shape: tuple[int, ...], heads: int) -> Value:
    """Repeats the heads of `x` [batch, tokens, *shape] up to `heads`."""
    if shape[0] == heads:
        return x
    tiled = builder.op("Tile", builder.unsqueeze(x, 3), builder.constant([1, 1, 1, heads // shape[0], 1]))
    return builder.reshape(tiled, 0, 0, heads, shape[1])


def _selective_ssm(lowering: Lowering, node: Node, x: Node, dt: Node, rates: Node) -> Value:
    """Returns the result of Mamba-2's own kernel, which keeps each head's state transposed."""
    builder, cache, (heads, key_size, value_size) = lowering.builder, lowering.cache, node.states[0].shape
    steps = cache.without_padding(lowering.shaped(lowering.value(dt), (heads,)), 3)
    query, key = map(lowering.value, node.inputs[:2])
    state = cache.read_state(node, (heads, value_size, key_size))
    inputs = [lowering.floats(rates.weight, shape=(heads,)), steps, key, lowering.value(x), query, state]
    y, state = builder.outputs("SelectiveSSM", inputs, 2)
    cache.write_state(node, state)
    return y


def _mamba2_factors(node: Node) -> tuple[Node, Node, Node] | None:
    """Returns x, dt and A, if the value is x * dt and the decay is dt * A, with one dt and one A for each head."""

    def bare(item: Node) -> Node:
        return item.inputs[0] if item.op == "reshape" else item

    value, decay = map(bare, node.inputs[2:4])
    if len(node.inputs) > 4 or (value.op, decay.op) != ("mul", "mul") or decay.size != node.shape[0]:
        return None
    (x, step), (dt, rates) = value.inputs, decay.inputs
    fits = x.shape == node.shape and bare(step) is bare(dt) and dt.size == rates.size == decay.size
    return (x, dt, rates) if fits and rates.op == "constant" and step.shape == (dt.size, 1) else None


@dataclass(frozen=True)
class _Ops:
    builder: IrBuilder

    def binary(self, op: Binary, a: Value, b: Value) -> Value:
        return self.builder.op({"add": "Add", "sub": "Subtract", "mul": "Multiply"}[op], a, b)

    def exp(self, x: Value) -> Value:
        return self.builder.op("Exp", x)

    def matmul(self, a: Value, b: Value) -> Value:
        return self.builder.matmul(a, b)

    def transposed(self, x: Value) -> Value:
        return self.builder.transpose(x, 0, 1, 3, 2)

    def rows(self, x: Value, start: int, stop: int) -> Value:
        return self.builder.slice(x, 2, start, stop)

    def joined_rows(self, parts: list[Value]) -> Value:
        return self.builder.concat(parts, 2)

    def constant(self, matrix: np.ndarray) -> Value:
        return self.builder.constant(matrix[None, None], np.float32)
