"""Derives the states and ports of a target's graphs, once, for the lowering and the manifest to share."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from llmc.bundle.adapters import factor_ports
from llmc.bundle.ports import Interface, PortEntry, Role
from llmc.bundle.state import State
from llmc.compiler.adapters import updates_of
from llmc.compiler.ir import Graph, Node, Program, Stage, StateSpec
from llmc.shapes import Shape, flexible_step, largest_cache

# Room in an 8-bit KV cache for values that calibration did not see.
CACHE_HEADROOM = 1.5
ATTENTION_FEATURES = frozenset({"sinks", "alibi", "position_switch"})
CACHE_TYPES = {"fp32": "float32", "fp16": "float16", "int8": "int8"}


def balanced_grid(_source: Node) -> tuple[float, int]:
    """Returns the int8 scale and zero point for keys and values that `BalanceCache` has scaled into -1..1."""
    return CACHE_HEADROOM / 127, 0


@dataclass(frozen=True)
class StateLayout:
    """How a target's graphs hold state. The defaults give a dense KV cache for each layer."""

    dtype: Any = ""  # one of `State.dtype`; empty leaves it to the loaded graph
    in_place: bool = False  # a step writes into the state, instead of returning the new rows
    rings: bool = False  # sliding-window layers keep only about their window
    shared: bool = False  # layers with the same keys and values keep one copy
    grid: Callable[[Node], tuple[float, int]] = balanced_grid  # the node that is stored -> (scale, zero point)
    size: Callable[[Node], int] | None = None  # the stored head size, if the target pads it
    transposed_keys: bool = False  # keys are stored as the second operand of their product with the queries
    transposed_values: bool = False  # for a device whose products sum along the last axis of both operands
    hidden_output: str = "hidden"  # for formats in which an output cannot share an input's name


def value_port(name: str) -> str:
    """Returns the port name of a graph's further input or output. The prefix avoids clashes with other ports."""
    return f"value_{name}"


def ring_slack(window: int) -> int:
    """Returns a ring's extra positions beyond its window, which allow rewinding a rejected draft or an edit."""
    return max(window // 8, min(window, 32))


def stage_interfaces(program: Program, layout: StateLayout) -> dict[str, Interface]:
    """Returns the interface of each stage's static graphs, by the stage's name."""
    shapes = [shape for stage in program.with_role("chunk") for shape in stage.shapes] or [Shape(1, 1)]
    states = _states(program, layout, shapes, max(shape.tokens for shape in shapes))
    if layout.in_place and any(state.kind != "append" for state in states):
        # With ring or recurrent states, a late step cannot move back over cached tokens, so its padding needs slots.
        spare = max(shape.tokens for shape in shapes)
        states = [state if state.kind == "recurrent" else replace(state, spare=spare) for state in states]
    # Padding in the spare slots has no position, so the slot cannot come from one.
    by_slot = layout.in_place and (_needs_slots(program, states) or any(state.spare for state in states))
    return {stage.name: _stage_interface(stage, layout, states, by_slot) for stage in program.stages}


def whole_interface(program: Program, layout: StateLayout, shapes: Sequence[Shape]) -> Interface:
    """Returns the interface of the graph with a dynamic token count, whose logits start at the row `first_kept`."""
    states = _states(program, layout, shapes, flexible_step(shapes))
    inputs = [PortEntry("ids", "ids"), PortEntry("positions", "positions"), PortEntry("first_kept", "first_kept")]
    inputs += _window_ports("slot", states) if _needs_slots(program, states) else []
    inputs += [*_adapter_ports(program), *_state_inputs(states)]
    return Interface(inputs, [PortEntry("logits", "logits"), *_state_outputs(program.find(), states, layout)], states)


def _states(program: Program, layout: StateLayout, shapes: Sequence[Shape], step: int) -> list[State]:
    """Returns the program's states. If several nodes share a slot, the first one declares them."""
    context = largest_cache(shapes)
    states: dict[str, State] = {}
    for node in program.find():
        for spec in node.states:
            state = _state(node, spec, layout, context, step if layout.in_place else 0)
            states.setdefault(state.name, state)
    return list(states.values())


def _state(node: Node, spec: StateSpec, layout: StateLayout, context: int, spare: int) -> State:
    if spec.recurrent:  # in float32, because a rounding error would last as long as the state does
        return State(f"{spec.role}_{node.attrs['slot']}", "recurrent", node.attrs["slot"], list(spec.shape), "float32")
    slot, (heads, size) = node.attrs["slot"], spec.shape
    state = State(
        f"{spec.role}_{slot}", "append", slot, [heads, layout.size(node) if layout.size else size], layout.dtype
    )
    if "int" in layout.dtype:
        scale, zero_point = layout.grid(spec.source)
        state = replace(state, scale=scale, zero_point=zero_point)
    capacity = spec.window + ring_slack(spec.window) + spare
    if layout.rings and spec.window and capacity < context:
        state = replace(state, kind="ring", capacity=capacity, spare=spare)
    transposed = {"key": layout.transposed_keys, "value": layout.transposed_values}.get(spec.role, False)
    return replace(state, window=spec.window, transposed=transposed)


def _needs_slots(program: Program, states: Sequence[State]) -> bool:
    """Returns whether a token's KV cache slot can differ from its position, as with a ring or LongRoPE."""
    return any(state.kind == "ring" for state in states) or any(
        "position_switch" in node.traits.features(node) for node in program.find()
    )


def _stage_interface(stage: Stage, layout: StateLayout, declared: Sequence[State], by_slot: bool) -> Interface:
    graph = stage.graph
    keepers = [node for node in graph if node.states]
    slots = {node.attrs["slot"] for node in keepers}
    states = [state for state in declared if state.slot in slots]
    caches = [state for state in states if state.kind != "recurrent"]
    inputs = [PortEntry("hidden", "hidden") if graph.input.shape else PortEntry("ids", "ids")]
    if any(node.traits.position_tables for node in graph) or (caches and layout.in_place and not by_slot):
        inputs.append(PortEntry("positions", "positions"))
    if len(caches) < len(states):
        inputs.append(PortEntry("count", "count"))
    if by_slot:
        inputs += _window_ports("slot", states)
    if not layout.in_place:
        biased = {node.attrs["slot"] for node in keepers if "alibi" in node.traits.features(node)}
        inputs += _window_ports("mask", states)
        inputs += _window_ports("distances", [state for state in states if state.slot in biased])
    output = PortEntry("logits", "logits") if stage.role == "head" else PortEntry(layout.hidden_output, "hidden")
    inputs += [PortEntry(value_port(name), "value") for name in graph.further_inputs]
    inputs += _adapter_ports(graph)
    outputs = [output, *(PortEntry(value_port(name), "value") for name in graph.further_outputs)]
    return Interface([*inputs, *_state_inputs(states)], [*outputs, *_state_outputs(keepers, states, layout)], states)


def _window_ports(role: Role, states: Sequence[State]) -> list[PortEntry]:
    """Returns one port of this role for each distinct sliding window."""
    first = {state.window: state.name for state in reversed(states) if state.kind != "recurrent"}
    return [PortEntry(f"{role}_{window}" if window else role, role, first[window]) for window in sorted(first)]


def _adapter_ports(program: Program | Graph) -> list[PortEntry]:
    return [PortEntry(name, "adapter") for update in updates_of(program) for name in factor_ports(update.name)]


def _state_inputs(states: Sequence[State]) -> list[PortEntry]:
    return [PortEntry(f"past_{state.name}", "state_in", state.name) for state in states]


def _state_outputs(nodes: Iterable[Node], states: Sequence[State], layout: StateLayout) -> list[PortEntry]:
    """Returns the states' output ports. In place, each node that writes a state has one, aliasing the input."""
    writers = Counter(node.attrs["slot"] for node in nodes if node.states)
    prefix = "present" if layout.in_place else "new"
    return [
        PortEntry(f"{prefix}_{state.name}" + (f"_{number}" if number else ""), "state_out", state.name)
        for state in states
        for number in range(writers[state.slot] if layout.in_place else 1)
    ]
