"""Tells an ONNX graph's attention where its KV cache is, and where in it the step's tokens go."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np

from llmc.bundle.ports import Interface
from llmc.bundle.state import State
from llmc.targets.onnx.builder import OnnxBuilder


class KvCache(ABC):
    """Each method declares the graph inputs that it needs, when it is first called."""

    def __init__(self, builder: OnnxBuilder, interface: Interface) -> None:
        self.builder, self.interface = builder, interface
        self.slots_are_positions = not interface.find("slot")
        self._unused_outputs = {state.name: iter(interface.find("state_out", state)) for state in interface.states}

    @abstractmethod
    def positions(self) -> str:
        """Integers [batch, tokens]: each token's row in the position tables."""

    @abstractmethod
    def slots(self, state: State) -> str:
        """int32 [batch, tokens]: the slot that each token is written to."""

    @abstractmethod
    def lengths(self, state: State) -> tuple[str, str]:
        """int32 [batch], the last slot written; and int32 [], the most slots in use."""

    @abstractmethod
    def _shape(self, state: State, role: str) -> Sequence[int | str]: ...

    def real_rows(self, x: str) -> str:
        """Returns `x` [batch, tokens, size] without the step's padding, which must not reach a recurrent state."""
        return x

    def all_rows(self, x: str) -> str:
        """Undoes `real_rows`."""
        return x

    def zeroed_padding(self, x: str) -> str:
        """Returns `x` with zeros for the padding that `real_rows` cannot drop, as in a batch of unequal lengths."""
        return x

    def convolution_ports(self, state: State, x: str) -> tuple[str, str]:
        """Returns the state input and output for a kernel that keeps the last rows of `x`."""
        return self.ports(state)

    def ports(self, state: State) -> tuple[str, str]:
        """The state's input, and the next of its outputs."""
        past = self.builder.input(self.interface.name("state_in", state), state.dtype, self._shape(state, "past"))
        present = next(self._unused_outputs[state.name])
        return past, self.builder.output(present, state.dtype, self._shape(state, "present"))


class OneSequence(KvCache):
    """The cache of llmc's own graphs. `rows` is an input with a row for each token. A size that is text is dynamic."""

    def __init__(
        self, builder: OnnxBuilder, interface: Interface, rows: str, tokens: int | str, cache: int | str
    ) -> None:
        super().__init__(builder, interface)
        self._rows, self._tokens, self._cache = rows, tokens, cache

    def positions(self) -> str:
        return self.builder.reshape(self._flat_positions(), 1, -1)

    def slots(self, state: State) -> str:
        return self.builder.reshape(self._flat_slots(state), 1, -1)

    def lengths(self, state: State) -> tuple[str, str]:
        builder = self.builder
        last = builder.op("Gather", self._flat_slots(state), builder.constant([-1]))
        return last, builder.op("Add", builder.op("Squeeze", last), builder.constant(1, np.int32))

    def real_rows(self, x: str) -> str:
        if not self._is_padded:
            return x
        return self.builder.op("Slice", x, self.builder.constant([0]), self._count(), self.builder.constant([1]))

    def all_rows(self, x: str) -> str:
        if not self._is_padded:
            return x
        op, constant = self.builder.op, self.builder.constant
        rows = op("Min", constant(np.arange(int(self._tokens))), op("Sub", self._count(), constant(1)))
        return op("Gather", x, rows, axis=1)

    @property
    def _is_padded(self) -> bool:
        return isinstance(self._tokens, int) and self._tokens > 1

    def _count(self) -> str:
        return self.builder.cast(self.builder.input(self.interface.name("count"), np.int32, [1]), np.int64)

    def _flat_positions(self) -> str:
        return self.builder.input(self.interface.name("positions"), np.int32, [self._tokens])

    def _flat_slots(self, state: State) -> str:
        if self.slots_are_positions:
            return self._flat_positions()
        op, constant = self.builder.op, self.builder.constant
        tokens = self.builder.cast(op("Gather", op("Shape", self._rows), constant(0)), np.int32)
        first = self.builder.input(self.interface.name("slot", state), np.int32, [1])
        return op("Add", first, op("Range", constant(0, np.int32), tokens, constant(1, np.int32)))

    def _shape(self, state: State, role: str) -> Sequence[int | str]:
        if state.kind == "recurrent":
            return state.tensor_shape(0)
        if isinstance(self._cache, int):
            return state.tensor_shape(self._cache)
        heads, size = state.shape
        return 1, heads, state.capacity or self._cache, size
