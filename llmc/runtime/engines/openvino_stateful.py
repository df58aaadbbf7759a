"""Drives a whole OpenVINO model that keeps its cache as state."""

from __future__ import annotations

from typing import Any

import numpy as np

from llmc.runtime.engines.openvino_import import import_without_telemetry

openvino = import_without_telemetry("openvino")

# Cutting a state copies all of it, so forgotten tokens are only masked until there are this many.
MAX_MASKED_SLOTS = 96


class StatefulModel:
    def __init__(self, compiled: Any, context: int) -> None:
        self._request = compiled.create_infer_request()
        self._cuts_rows = any("first_kept" in port.names for port in compiled.inputs)
        self._positions = np.arange(context, dtype=np.int64)
        self._slot_of = np.zeros(context, np.int64)  # position -> its place in the state
        self._live = np.zeros(context + MAX_MASKED_SLOTS, np.int64)  # slot -> whether it is still in the sequence
        self._length = self._slots = 0
        self._first_kept = np.zeros(1, np.int64)
        self._bind("beam_idx", np.zeros(1, np.int32), copy=True)
        if self._cuts_rows:
            self._bind("first_kept", self._first_kept)

    def run(self, ids: np.ndarray, start: int, keep: int) -> np.ndarray:
        if start < self._length:
            self._rewind(start)
        count, first = len(ids), self._slots
        self._length, self._slots = start + count, first + count
        self._slot_of[start : self._length] = self._positions[:count] + first
        self._live[first : self._slots] = 1
        self._first_kept[0] = count - keep
        self._bind("input_ids", ids[None], copy=True)
        self._bind("position_ids", self._positions[None, start : self._length])
        self._bind("attention_mask", self._live[None, : self._slots])
        return self._request.infer(share_outputs=True)[0][0, -keep:]

    def _bind(self, name: str, array: np.ndarray, copy: bool = False) -> None:
        self._request.set_tensor(name, openvino.Tensor(array, shared_memory=not copy))

    def _rewind(self, length: int) -> None:
        if length and self._slots - length <= MAX_MASKED_SLOTS:
            self._live[self._slot_of[length] : self._slots] = 0
            return
        if length:
            for state in self._request.query_state():
                state.state = openvino.Tensor(state.state.data.take(self._slot_of[:length], axis=2))
        else:
            self._request.reset_state()
        self._slot_of[:length] = self._positions[:length]
        self._live[:length] = 1
        self._slots = length
