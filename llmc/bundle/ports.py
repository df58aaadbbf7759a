"""A graph's inputs and outputs, each with a declared role. Nothing is inferred from a port's name."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

from llmc.bundle.state import State

# docs/bundle.md gives each role's shape and meaning.
Role = Literal[
    "ids",
    "hidden",
    "logits",
    "value",
    "positions",
    "count",
    "first_kept",
    "mask",
    "distances",
    "slot",
    "state_in",
    "state_out",
    "adapter",
]
STATE_ROLES = ("mask", "distances", "slot", "state_in", "state_out")


@dataclass(frozen=True)
class PortEntry:
    name: str
    role: Role
    state: str = ""  # for STATE_ROLES. A mask, distances or slot port serves all states with the same window


@dataclass(frozen=True)
class Interface:
    """The ports of one stage in all its shapes, or of a whole model, in the order that the graph takes them."""

    inputs: list[PortEntry] = field(default_factory=list)
    outputs: list[PortEntry] = field(default_factory=list)
    states: list[State] = field(default_factory=list)

    def state(self, name: str) -> State:
        return next(state for state in self.states if state.name == name)

    def states_in(self, slot: int) -> list[State]:
        """Returns the states of the ops with this `slot`. For attention, these are the keys and then the values."""
        return [state for state in self.states if state.slot == slot]

    def find(self, role: Role, state: State | None = None) -> list[str]:
        """Returns the names of the ports with this role, only those that serve `state` if it is given."""

        def serves(port: PortEntry) -> bool:
            if state is None or port.state == state.name:
                return True
            return role not in ("state_in", "state_out") and self.state(port.state).window == state.window

        return [port.name for port in (*self.inputs, *self.outputs) if port.role == role and serves(port)]

    def name(self, role: Role, state: State | None = None) -> str:
        """Returns the first name that `find` gives."""
        return self.find(role, state)[0]

    @property
    def main_input(self) -> str:
        return next(port.name for port in self.inputs if port.role in ("ids", "hidden"))

    @property
    def main_output(self) -> str:
        return next(port.name for port in self.outputs if port.role in ("hidden", "logits"))
