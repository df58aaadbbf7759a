"""Drives a whole OpenVINO model that keeps its KV cache in variables, which every step appends to."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from llmc.bundle.ports import Interface
from llmc.bundle.state import State
from llmc.runtime.adapters import Tensors
from llmc.runtime.engines.openvino_adapters import AdapterInputs
from llmc.runtime.engines.openvino_import import import_without_telemetry
from llmc.runtime.state.base import Resumable, check_snapshot

openvino = import_without_telemetry("openvino")

# Cutting a variable copies all of it, so rewound tokens are only masked until there are this many.
MAX_MASKED_SLOTS = 96


class StatefulModel:
    rewinds_exactly = False  # masked slots change the order of attention's sums

    def __init__(self, compiled: Any, interface: Interface, context: int) -> None:
        self._request, self._interface = compiled.create_infer_request(), interface
        self.position_offset = 0
        variables = {variable.name: variable for variable in self._request.query_state()}
        # A ring has a mask of its own. Every other variable goes with OpenVINO's usual one.
        self._groups: dict[str, _Slots] = {}
        self._recurrent: dict[str, _RecurrentVariable] = {}
        for state in interface.states:
            if state.kind == "recurrent":
                name = interface.name("state_in", state)
                self._recurrent[name] = _RecurrentVariable(variables.pop(name))
            elif state.kind == "ring":
                group = self._groups.setdefault(interface.name("mask", state), _Slots(state))
                group.variables.append(variables.pop(interface.name("state_in", state)))
        self._groups["attention_mask"] = _Slots(None, list(variables.values()))
        caches = {
            variable.name: _Variable(variable, group) for group in self._groups.values() for variable in group.variables
        }
        self.states: Mapping[str, Resumable] = {**caches, **self._recurrent}
        self._bind("beam_idx", np.zeros(1, np.int32))
        self._adapter = AdapterInputs(compiled, self._request, interface)

    def bind_adapter(self, tensors: Tensors) -> None:
        self._adapter.bind(tensors)

    def run(self, ids: np.ndarray, start: int, keep: int) -> np.ndarray:
        count = len(ids)
        for state in self._recurrent.values():
            state.begin(start)
        for mask, group in self._groups.items():
            self._bind(mask, group.advance(start, count)[None])
        self._bind(self._interface.name("ids"), ids[None])
        self._bind(self._interface.name("positions"), np.arange(start, start + count)[None] + self.position_offset)
        for name in self._interface.find("first_kept"):
            self._bind(name, np.array([count - keep], np.int64))
        logits = self._request.infer(share_outputs=True)[0][0, -keep:]
        for group in self._groups.values():
            group.intact = True
        for state in self._recurrent.values():
            state.position = start + count
        return logits

    def _bind(self, name: str, array: np.ndarray) -> None:
        self._request.set_tensor(name, openvino.Tensor(array))


class _Slots:
    """Which position each slot holds, in variables that grow together."""

    def __init__(self, ring: State | None, variables: Sequence[Any] = ()) -> None:
        self.ring = ring
        self.variables = list(variables)
        self.positions = np.empty(0, np.int64)  # -1 where the token is forgotten
        self.first = 0  # the oldest position held
        self.intact = True  # False from the start of a step to its end

    def before(self, position: int) -> np.ndarray:
        """Returns the slots of the positions before this one."""
        return np.flatnonzero((self.positions >= 0) & (self.positions < position))

    def oldest_needed(self, position: int) -> int:
        return max(position - self.ring.window + 1, 0) if self.ring else 0

    def advance(self, start: int, count: int) -> np.ndarray:
        """Drops old slots if needed before a step, and returns its mask: 1 for each slot that is part of the text."""
        self.intact, kept = False, self.before(start)
        if self.ring and len(self.positions) + count > self.ring.capacity:
            self._keep(kept[-(self.ring.capacity - self.ring.spare) :], start)
        elif not start or len(self.positions) - len(kept) > MAX_MASKED_SLOTS:
            self._keep(kept, start)
        earlier = np.where(self.positions < start, self.positions, -1)
        self.positions = np.concatenate([earlier, np.arange(start, start + count)])
        return (self.positions >= 0).astype(np.int64)

    def _keep(self, slots: np.ndarray, start: int) -> None:
        for variable in self.variables:
            if len(slots):
                variable.state = openvino.Tensor(variable.state.data.take(slots, axis=2))
            else:
                variable.reset()
        self.positions, self.first = self.positions[slots], start - len(slots)


class _RecurrentVariable(Resumable):
    keeps_history = False

    def __init__(self, variable: Any) -> None:
        self._variable = variable
        self.position = 0

    def begin(self, start: int) -> None:
        if not start:
            self._variable.reset()
        self.position = -1  # unknown, until the step has ended

    def can_resume(self, position: int) -> bool:
        return position in (0, self.position)

    def snapshot(self, position: int) -> np.ndarray:
        return self._variable.state.data.copy()

    def restore(self, position: int, snapshot: np.ndarray) -> None:
        check_snapshot(snapshot, np.dtype(np.float32), (1, *list(self._variable.state.shape)[1:]))
        self._variable.state, self.position = openvino.Tensor(snapshot), position


class _Variable(Resumable):
    def __init__(self, variable: Any, slots: _Slots) -> None:
        self._variable, self._slots = variable, slots
        self.keeps_history = slots.ring is None

    def can_resume(self, position: int) -> bool:
        return self._slots.intact and self._slots.first <= self._slots.oldest_needed(position)

    def snapshot(self, position: int) -> np.ndarray:
        return self._variable.state.data.take(self._slots.before(position), axis=2)

    def restore(self, position: int, snapshot: np.ndarray) -> None:
        slots = self._slots
        length = snapshot.shape[2] if snapshot.ndim == 4 else 0
        length = min(max(length, position - slots.oldest_needed(position)), position)
        self._variable.reset()
        _, heads, _, size = self._variable.state.shape
        check_snapshot(snapshot, np.dtype(np.float32), (1, heads, length, size))
        self._variable.state = openvino.Tensor(snapshot)
        slots.positions, slots.first, slots.intact = np.arange(position - length, position), position - length, True
