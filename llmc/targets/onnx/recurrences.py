"""Lowers short convolutions and linear attention to ONNX Runtime's kernels, which update their states in place."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from llmc.bundle.state import State
from llmc.compiler.ir import Node
from llmc.targets.onnx.builder import MICROSOFT
from llmc.targets.onnx.lowering import Lowering


def causal_conv(lowering: Lowering, node: Node, activation: str = "none") -> str:
    channels, taps = node.weight.shape
    weight = lowering.builder.reshape(lowering.floats(node.weight), channels, 1, taps)
    bias = lowering.floats(node.weights["bias"]) if "bias" in node.weights else ""
    x = lowering.cache.real_rows(lowering.value(node.inputs[0]))
    past, present = lowering.cache.convolution_ports(_state(lowering, node), x)
    return _run(
        lowering, "CausalConvWithState", [x, weight, bias, past], present, channels_last=1, activation=activation
    )


def silu(lowering: Lowering, node: Node) -> str:
    """The convolution's kernel applies SiLU itself."""
    [x] = node.inputs
    if x.op == "causal_conv" and lowering.graph.users.get(x) == [node] and not lowering.is_lowered(x):
        return causal_conv(lowering, x, "silu")
    return lowering.builder.op("QuickGelu", lowering.value(x), domain=MICROSOFT, alpha=1.0)


def linear_attention(lowering: Lowering, node: Node) -> str:
    query, key, value, *gates = (lowering.cache.real_rows(lowering.flat(item)) for item in node.inputs)
    attrs = {"q_num_heads": node.inputs[0].shape[0], "kv_num_heads": node.shape[0], "scale": 1.0}
    rule = "gated_delta" if len(gates) == 2 else "gated"
    # With no key and no decay, a token leaves the state as it was.
    key, gates[0] = (lowering.cache.zeroed_padding(x) for x in (key, gates[0]))
    past, present = lowering.cache.ports(_state(lowering, node))
    y = _run(lowering, "LinearAttention", [query, key, value, past, *gates], present, update_rule=rule, **attrs)
    return lowering.shaped(y, node.shape)


def _state(lowering: Lowering, node: Node) -> State:
    return lowering.cache.interface.states_in(node.attrs["slot"])[0]


def _run(lowering: Lowering, op: str, inputs: Sequence[str], present: str, **attrs: Any) -> str:
    output = lowering.builder.fresh_name()
    lowering.builder.node(op, inputs, [output, present], MICROSOFT, **attrs)
    return lowering.cache.all_rows(output)
