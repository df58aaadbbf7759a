"""Linear attention as a `Loop` over tokens, spelled so that the plugins replace the delta rule's by `GatedDeltaNet`."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from llmc.compiler.ir import Node
from llmc.targets.openvino.builder import DYNAMIC, IrBuilder, Value

_TOKENS = 2  # the axis

Shaped = tuple[Value, Sequence[int]]  # a value, and its shape after the batch axis, with one token
Step = Callable[..., tuple[Value, Value]]  # (body, state, *inputs) -> the token's result and the next state


def by_token(builder: IrBuilder, node: Node, state: Value, *inputs: Value) -> tuple[Value, Value]:
    """Returns the results and the last state. The inputs are [batch, heads, tokens, size]."""
    (heads, key_size, value_size), (query, key, value, decay, *beta) = node.states[0].shape, inputs
    by_channel = "channel_decay" in node.traits.features(node)
    # The kernel divides the query by the root of its size, and must find that division.
    size = builder.gather(builder.op("ShapeOf", key, output_type="i64"), builder.constant(3))
    root = builder.op("Power", builder.convert(size, "f32"), builder.scalar(0.5))
    query = builder.op("Divide", builder.op("Multiply", query, builder.scalar(key_size**0.5)), root)
    sliced: list[Shaped] = [
        (x, (heads, 1, size)) for x, size in ((query, key_size), (key, key_size), (value, value_size))
    ]
    sliced.append((decay, (heads, 1, key_size)) if by_channel else (builder.reshape(decay, 0, 0, -1), (heads, 1)))
    sliced += [(builder.reshape(x, 0, 0, -1), (heads, 1)) for x in beta]

    def step(
        body: IrBuilder, state: Value, q: Value, k: Value, v: Value, g: Value, *rate: Value
    ) -> tuple[Value, Value]:
        op, rows = body.op, body.constant([-2])
        q, k, v = (op("Squeeze", x, body.constant([2])) for x in (q, k, v))
        g = op("Squeeze", g, body.constant([2])) if by_channel else g
        state, column = op("Multiply", state, body.unsqueeze(op("Exp", g), -1)), body.unsqueeze(k, -1)
        if rate:
            known = op("ReduceSum", op("Multiply", state, column), rows, keep_dims=False)
            v = op("Multiply", op("Subtract", v, known), *rate)
        state = op("Add", state, op("Multiply", column, body.unsqueeze(v, -2)))
        return op("ReduceSum", op("Multiply", state, body.unsqueeze(q, -1)), rows, keep_dims=True), state

    return _loop(builder, step, sliced, (state, node.states[0].shape), (value, (heads, DYNAMIC, value_size)))


def _loop(
    builder: IrBuilder, step: Step, sliced: Sequence[Shaped], state: Shaped, like_results: Shaped
) -> tuple[Value, Value]:
    """Runs `step` for each token, and returns the results and the last state."""
    body = builder.subgraph()
    index = body.input("index", "i32", [])
    parts = [body.input(f"part{number}", "f32", (DYNAMIC, *shape)) for number, (_, shape) in enumerate(sliced)]
    past, results = (
        body.input(name, "f32", (DYNAMIC, *item[1])) for name, item in (("past", state), ("y", like_results))
    )
    y, present = step(body, past, *parts)
    written = body.op("ScatterUpdate", results, body.unsqueeze(index, 0), y, body.constant(_TOKENS))
    going, last, whole = (body.result(item) for item in (body.constant(True, np.bool_), present, written))

    shape = builder.op("ShapeOf", like_results[0], output_type="i32")
    tokens, zeros = (
        builder.gather(shape, builder.constant(_TOKENS)),
        builder.op("Broadcast", builder.scalar(0), shape, mode="numpy"),
    )
    inputs = [tokens, builder.constant(True, np.bool_), *(x for x, _ in sliced), state[0], zeros]
    cut = f'axis="{_TOKENS}" start="0" end="-1" stride="1" part_size="1" '
    ports = [
        *(_port("input", port, part.layer, cut) for port, part in enumerate(parts, 2)),
        *(_port("input", port, item.layer) for port, item in enumerate((past, results), len(inputs) - 2)),
        _port("input", -1, index.layer, 'purpose="current_iteration" '),
        *(_port("output", port, layer) for port, layer in enumerate((whole, last), len(inputs))),
        _port("output", -1, going, 'purpose="execution_condition" '),
    ]
    edges = [f'<edge from-layer="{end}" to-layer="{start.layer}"/>' for end, start in ((last, past), (whole, results))]
    wiring = f"<port_map>{''.join(ports)}</port_map><back_edges>{''.join(edges)}</back_edges>"
    first, second = builder.with_body("Loop", inputs, body, wiring, outputs=2)
    return first, second


def _port(kind: str, port: int, layer: int, more: str = "") -> str:
    return f'<{kind} {more}external_port_id="{port}" internal_layer_id="{layer}"/>'
