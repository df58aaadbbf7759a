"""Fills a static graph's inputs, each according to its declared role."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from llmc.bundle.manifest import GraphFile
from llmc.bundle.ports import Interface
from llmc.errors import Error
from llmc.runtime.adapters import Tensors, adapter_feed
from llmc.runtime.arrays import Port, aligned_zeros
from llmc.runtime.engines.base import LoadedGraph
from llmc.runtime.state.buffers import AppendBuffer, Buffer

_LONGEST_DISTANCE = 2**16 - 1  # the largest value that every dtype of a distances port can hold


class BoundGraph:
    """A loaded graph with an array for each input, allocated once and refilled at every step."""

    def __init__(
        self, file: GraphFile, loaded: LoadedGraph, interface: Interface, buffers: Mapping[str, Buffer], context: int
    ) -> None:
        self._file, self._loaded = file, loaded
        self._last_position = context - 1
        self._offsets = np.arange(file.tokens)
        declared = {port.name: port for port in interface.inputs}
        if unknown := loaded.inputs.keys() - declared.keys():
            raise Error(f"{file.file} has the input {min(unknown)}, which the manifest lacks. Export the bundle again.")
        self._feed: dict[str, np.ndarray] = {}
        self._states: list[tuple[Buffer, np.ndarray]] = []
        self._by_step: list[tuple[str, np.ndarray, Buffer | None]] = []
        self._adapter_ports: dict[str, Port] = {}
        self._adapter: Tensors | None = None
        for name, port in loaded.inputs.items():
            role, buffer = declared[name].role, buffers.get(declared[name].state)
            if buffer and role == "state_in":
                self._feed[name] = buffer.array(port)
                self._states.append((buffer, self._feed[name]))
            elif role == "adapter":
                self._adapter_ports[name] = port
            else:
                self._feed[name] = aligned_zeros(port)
                self._by_step.append((role, self._feed[name], buffer))

    def bind_adapter(self, tensors: Tensors) -> None:
        if tensors is not self._adapter:
            self._feed |= adapter_feed(self._adapter_ports, tensors)
            self._adapter = tensors

    def prepare_states(self, start: int, end: int) -> None:
        for buffer, array in self._states:
            buffer.prepare(array, start, end)

    def run(self, rows: Mapping[str, np.ndarray], start: int, count: int, offset: int) -> Mapping[str, np.ndarray]:
        """Runs `count` real tokens from position `start`. Short inputs are padded by repeating their last row."""
        for name, given in rows.items():
            array = self._feed[name]
            array[: len(given)], array[len(given) :] = given, given[-1]
        for role, array, buffer in self._by_step:
            if role == "positions":
                array[:] = np.minimum(self._offsets + start, self._last_position) + offset
            elif role == "count":
                array[...] = count
            elif isinstance(buffer, AppendBuffer):
                _describe_state(role, array, buffer, start)
        try:
            return self._loaded.run(self._feed)
        except Error:
            raise
        except Exception as error:
            raise engine_failure(f"run {self._file.file}", error) from error


def _describe_state(role: str, array: np.ndarray, buffer: AppendBuffer, start: int) -> None:
    if role == "mask":
        buffer.fill_mask(array, start)
    elif role == "distances":
        array[:] = buffer.distances(start, len(array)).clip(0, _LONGEST_DISTANCE)
    elif role == "slot":
        array[...] = buffer.slot(start)


def engine_failure(action: str, error: Exception) -> Error:
    return Error(
        f"The engine could not {action}: {str(error).strip() or type(error).__name__}\n"
        "Check that its version is no older than the one that `llmc inspect` shows, or try another target or device."
    )
