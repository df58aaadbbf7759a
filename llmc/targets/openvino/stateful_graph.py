"""Writes the whole model with dynamic shapes and a stateful KV cache, as OpenVINO's LLM optimizations expect it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from llmc.bundle.ports import Interface, PortEntry
from llmc.bundle.state import State
from llmc.compiler.ir import Node, Program
from llmc.targets.openvino.attention import by_head, masked
from llmc.targets.openvino.builder import DYNAMIC, IrBuilder, Value
from llmc.targets.openvino.lowering import Lowering
from llmc.targets.openvino.rules import RULES
from llmc.targets.weight_files import WeightFiles


def pageable(program: Program) -> bool:
    """Returns whether OpenVINO's rewrite to paged attention, which assumes a plain causal mask, suits the model."""
    layers = program.find("attention")
    if any(state.recurrent for node in program.find() for state in node.states):
        return False
    return len({node.attrs["slot"] for node in layers}) == len(layers) and all(
        not (node.attrs["window"] or node.attrs["softcap"] or node.weights)
        and all(part.shape[1] % 16 == 0 for part in node.inputs)
        for node in layers
    )


def stateful_interface(whole: Interface, cuts_rows: bool) -> Interface:
    """Returns the interface with each state as a variable, named as OpenVINO expects. Each window gets its own mask."""
    inputs = [PortEntry("input_ids", "ids"), PortEntry("position_ids", "positions")]
    inputs += [PortEntry("first_kept", "first_kept")] if cuts_rows else []
    inputs += [port for port in whole.inputs if port.role == "adapter"]
    rings = {state.window: state.name for state in reversed(whole.states) if state.kind == "ring"}
    inputs += [PortEntry(f"attention_mask_{window}", "mask", rings[window]) for window in sorted(rings)]
    for state in whole.states:
        if state.kind == "recurrent":
            inputs.append(PortEntry(f"cache_params.past.{state.name}", "state_in", state.name))
    for slot in dict.fromkeys(state.slot for state in whole.states if state.kind != "recurrent"):
        for part, state in zip(("key", "value"), whole.states_in(slot), strict=True):
            inputs.append(PortEntry(f"past_key_values.{slot}.{part}present.{slot}.{part}", "state_in", state.name))
    return Interface(inputs, [PortEntry("logits", "logits")], whole.states)


def flexible_graph(
    program: Program, interface: Interface, masked_score: float, builder: IrBuilder, files: WeightFiles
) -> None:
    """Writes the graph for one sequence. Logits start at the row that the input `first_kept` gives."""
    cache = StateCache(builder, files, interface, masked_score)
    slots = Counter(node.attrs["slot"] for node in program.find() if node.states)
    cache.shared_slots = {slot for slot, layers in slots.items() if layers > 1}
    lowering, x = Lowering(RULES, builder, files, cache, cpu_extensions=True), cache.ids
    first_kept = builder.input(interface.name("first_kept"), "i64", [1])

    def kept_rows(x: Value, size: int) -> Value:
        rows = builder.reshape(x, 1, -1, size)  # paged attention has the tokens on axis 0
        end_step_axis = (builder.constant([item]) for item in (2**31 - 1, 1, 1))
        return builder.op("Slice", rows, first_kept, *end_step_axis)

    body = [stage for stage in program.stages if stage.role != "head"]
    for stage in body:
        x = lowering.run(stage.graph, x, kept_rows if stage is body[-1] else None)
    slices = [lowering.run(stage.graph, x) for stage in program.with_role("head")]
    builder.output("logits", builder.concat(slices, 2))


class StateCache:
    def __init__(self, builder: IrBuilder, files: WeightFiles, interface: Interface, masked_score: float) -> None:
        self.builder, self.files, self.interface = builder, files, interface
        self.masked_score = masked_score
        names = interface.name("ids"), "attention_mask", interface.name("positions")
        self.ids, self.live, self.position_ids = (builder.input(name, "i64", (DYNAMIC, DYNAMIC)) for name in names)
        self._beams = builder.input("beam_idx", "i32", [DYNAMIC])
        self.shared_slots: set[int] = set()  # KV caches that several layers share
        self._appended: dict[str, Value] = {}

    tokens = None

    def without_padding(self, x: Value, rank: int) -> Value:
        real = self.builder.convert(self.own_slots(self.live), "f32")
        return self.builder.op("Multiply", x, self.builder.unsqueeze(real, *range(2, rank)))

    def last_real_rows(self, window: Value, count: int) -> Value:
        return self.builder.slice(window, 1, -count)  # a batch is padded on the left

    def read_state(self, node: Node, shape: Sequence[int]) -> Value:
        builder, variable = self.builder, self._variable(node)
        sizes = builder.concat([builder.size(self.ids, 0), builder.constant(shape)], 0)
        empty = builder.op("Broadcast", builder.scalar(0), sizes, name=variable, mode="numpy")
        past = builder.op(
            "ReadValue", empty, variable_id=variable, variable_type="f32", variable_shape=(DYNAMIC, *shape)
        )
        return builder.gather(past, self._beams)

    def write_state(self, node: Node, value: Value) -> None:
        self.builder.op("Assign", value, variable_id=self._variable(node))

    def _variable(self, node: Node) -> str:
        return self.interface.name("state_in", *self.interface.states_in(node.attrs["slot"]))

    def positions(self) -> Value:
        return self.position_ids

    def attend(self, node: Node, query: Value, key: Value, value: Value) -> Value:
        builder, scale = self.builder, self.builder.scalar(node.attrs["scale"])
        states = self.interface.states_in(node.attrs["slot"])
        keys, values = (self._remembered(*pair) for pair in zip(states, (key, value), strict=True))
        bias = self._bias(node, states[0])
        sinks = [by_head(builder, self.files, node.weights["sinks"])] if "sinks" in node.weights else []
        if not node.attrs["softcap"] and node.attrs["slot"] not in self.shared_slots:
            keys, values = (self._repeated(node, *pair) for pair in zip(states, (keys, values), strict=True))
            return builder.op("ScaledDotProductAttention", query, keys, values, bias, scale, *sinks, causal=False)
        # No fused kernel has a soft cap or a shared cache.
        # Query heads that share a key head are stacked, so the cache is not repeated.
        query = self._by_heads(builder.op("Multiply", query, scale), states[0].shape[0], node)
        scores = self._by_heads(builder.matmul(query, keys, transpose_b=True), node.shape[0], node)
        scores = masked(builder, node, scores, bias)
        if sinks:
            column = builder.op("ShapeOf", builder.slice(scores, 3, 0, 1), output_type="i64")
            scores = builder.concat([builder.op("Broadcast", sinks[0], column, mode="numpy"), scores], 3)
        shares = builder.op("Softmax", scores, axis=3)
        shares = self._by_heads(builder.slice(shares, 3, 1) if sinks else shares, states[0].shape[0], node)
        return self._by_heads(builder.matmul(shares, values), node.shape[0], node)

    def own_slots(self, x: Value, live: Value | None = None) -> Value:
        """Returns the last columns of [batch, slots], which belong to the step's tokens."""
        builder = self.builder
        slots, one = builder.size(live or self.live, 1), builder.constant([1])
        return builder.op("Slice", x, builder.op("Subtract", slots, builder.size(self.ids, 1)), slots, one, one)

    def _by_heads(self, x: Value, heads: int, node: Node) -> Value:
        """Regroups [batch, heads, rows, size] for another number of heads."""
        return x if node.shape[0] == node.inputs[1].shape[0] else self.builder.reshape(x, 0, heads, -1, 0)

    def _remembered(self, state: State, new: Value) -> Value:
        """Appends to a state, unless an earlier layer has, and returns all of it."""
        if state.name not in self._appended:
            self._appended[state.name] = self._append(state, new)
        return self._appended[state.name]

    def _repeated(self, node: Node, state: State, x: Value) -> Value:
        """Repeats the keys or values for each query head (GQA). The plugins fuse this into attention."""
        builder, (heads, size) = self.builder, state.shape
        if heads == node.shape[0]:
            return x
        repeats = builder.constant([1, 1, node.shape[0] // heads, 1, 1])
        repeated = builder.op("Broadcast", builder.unsqueeze(x, 2), repeats, mode="bidirectional")
        return builder.reshape(repeated, 0, node.shape[0], -1, size)

    def _append(self, state: State, new: Value) -> Value:
        builder, (heads, size), variable = self.builder, state.shape, self.interface.name("state_in", state)
        empty_shape = builder.concat([builder.size(self.ids, 0), *map(builder.constant, ([heads], [0], [size]))], 0)
        empty = builder.op("Broadcast", builder.scalar(0), empty_shape, name=variable, mode="numpy")
        shape = (DYNAMIC, heads, DYNAMIC, size)
        past = builder.op("ReadValue", empty, variable_id=variable, variable_type="f32", variable_shape=shape)
        present = builder.concat([builder.gather(past, self._beams), new], -2)
        builder.op("Assign", present, variable_id=variable)
        return present

    def _bias(self, node: Node, state: State) -> Value:
        """Returns what is added to the scores, as [batch, 1 or heads, tokens, slots]: the mask, and ALiBi."""
        builder, live = self.builder, self.live
        if state.kind == "ring":
            live = builder.input(self.interface.name("mask", state), "i64", (DYNAMIC, DYNAMIC))
        # A slot's position is the count of unmasked slots up to it, wherever padding or rewound tokens lie.
        counts = builder.op("CumSum", live, builder.constant(1), exclusive=False, reverse=False)
        of_query, of_key = builder.unsqueeze(self.own_slots(counts, live), 1, 3), builder.unsqueeze(counts, 1, 2)
        present = builder.op("Greater", builder.unsqueeze(live, 1, 2), builder.constant(0))
        visible = builder.op("LogicalAnd", present, builder.op("LessEqual", of_key, of_query))
        if state.window:
            oldest = builder.op("Subtract", of_query, builder.constant(state.window))
            visible = builder.op("LogicalAnd", visible, builder.op("Greater", of_key, oldest))
        mask = builder.op("Select", visible, builder.scalar(0), builder.scalar(self.masked_score))
        if "slopes" not in node.weights:
            return mask
        offsets = builder.convert(builder.op("Subtract", of_key, of_query), "f32")
        slopes = by_head(builder, self.files, node.weights["slopes"])
        return builder.op("Add", mask, builder.op("Multiply", offsets, slopes))
