"""The states that llmc holds for an engine: KV caches that grow or wrap around, and recurrent states."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Callable, Iterator

import numpy as np

from llmc.bundle.state import State
from llmc.runtime.arrays import Port, aligned_zeros
from llmc.runtime.state.base import Resumable, check_snapshot

Allocator = Callable[[Port], np.ndarray]


class Buffer(Resumable):
    """One declared state's memory."""

    def __init__(self, declared: State, context: int, zeros: Allocator = aligned_zeros) -> None:
        self.declared = declared
        self._context = context
        self._zeros = zeros

    @abstractmethod
    def array(self, port: Port) -> np.ndarray:
        """Returns the array to bind to a graph's input. It stays valid for as long as this object lives."""

    @abstractmethod
    def prepare(self, array: np.ndarray, start: int, end: int) -> None:
        """Readies one of the arrays for a step that may write the positions from `start` up to `end`."""

    @abstractmethod
    def store(self, output: np.ndarray, start: int, end: int) -> None:
        """Stores a step's output for the positions from `start` up to `end`."""

    def written(self, end: int) -> None:
        """Notes that a graph has updated the array in place, up to the position `end`."""


class AppendBuffer(Buffer):
    """A KV cache with position p in slot p.

    The arrays of all cache sizes share one allocation, whose pages are touched only as the text grows.
    """

    def __init__(self, declared: State, context: int, zeros: Allocator = aligned_zeros) -> None:
        super().__init__(declared, context, zeros)
        self._memory = np.empty(0)
        self._arrays: dict[tuple[int, ...], np.ndarray] = {}
        self._bound = np.empty((1, 0, 0, 0))  # the array that holds the current keys or values
        self._live = self._bound  # a view of it as [1, heads, slots, size]
        self._first = self._end = 0  # it holds these positions, and every other slot is zero

    def array(self, port: Port) -> np.ndarray:
        if not self._arrays:
            _, heads, slots, size = self._swapped(port.shape)
            most = max(slots, self.declared.slots(self._context))
            self._memory = self._zeros(Port((heads * most * size,), port.dtype))
        if port.shape not in self._arrays:
            self._arrays[port.shape] = self._memory[: math.prod(port.shape)].reshape(port.shape)
        if not self._live.size:
            self._bind(self._arrays[port.shape])
        return self._arrays[port.shape]

    def prepare(self, array: np.ndarray, start: int, end: int) -> None:
        if array is not self._bound:
            held = min(start, self._end)
            rows = self.snapshot(held)
            self._clear_from(0)
            self._bind(array)
            self._hold(held, rows)
        self._clear_from(start)
        self._make_room(start, end)

    def store(self, output: np.ndarray, start: int, end: int) -> None:
        self._write(self._by_slot(output), start, end)

    def can_resume(self, position: int) -> bool:
        oldest_needed = max(position - self.declared.window + 1, 0) if self.declared.window else 0
        return self._first <= oldest_needed and position <= self._end

    def snapshot(self, position: int) -> np.ndarray:
        first = min(self._first, position)
        rows = np.empty((*self._live.shape[:2], position - first, self._live.shape[3]), self._live.dtype)
        for slots, part in self._places(first, position):
            rows[:, :, part] = self._live[:, :, slots]
        return rows

    def restore(self, position: int, snapshot: np.ndarray) -> None:
        _, heads, _, size = self._live.shape
        length = snapshot.shape[2] if snapshot.ndim == 4 else 0
        fewest = position if self.keeps_history else min(position, self.declared.window - 1)
        length = min(max(length, fewest), position, self.declared.slots(self._context))
        check_snapshot(snapshot, self._live.dtype, (1, heads, length, size))
        self._clear_from(0)
        if length > self._live.shape[2]:
            shape = self._swapped((1, heads, self.declared.slots(self._context), size))
            self._bind(self.array(Port(shape, snapshot.dtype)))
        self._hold(position, snapshot)

    def slot(self, position: int) -> int:
        return position

    def distances(self, start: int, tokens: int) -> np.ndarray:
        """Returns the distance from each token back to each slot and each token of the step: [tokens, slots + tokens].

        Empty slots and later tokens have negative distances.
        """
        held = self._positions(start)
        own = np.arange(start, start + tokens, dtype=np.int32)
        return own[:, None] - np.concatenate([np.where((held >= 0) & (held < start), held, start + tokens), own])

    def fill_mask(self, mask: np.ndarray, start: int) -> None:
        """Fills the attention mask with 1 where a token may attend, and 0 elsewhere."""
        tokens, window = len(mask), self.declared.window
        if window and start + tokens > window:
            distances = self.distances(start, tokens)
            mask[:] = (distances >= 0) & (distances < window)
        else:
            mask[:, :start], mask[:, start:-tokens], mask[:, -tokens:] = 1, 0, np.tri(tokens, dtype=bool)

    def _swapped(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """Converts between a port's shape and [1, heads, slots, size], in either direction."""
        return (*shape[:2], shape[3], shape[2]) if self.declared.transposed else shape

    def _by_slot(self, array: np.ndarray) -> np.ndarray:
        return array.swapaxes(2, 3) if self.declared.transposed else array

    def _bind(self, array: np.ndarray) -> None:
        self._bound, self._live = array, self._by_slot(array)

    def _positions(self, start: int) -> np.ndarray:
        """Returns each slot's position before a step from `start`. Empty slots fall outside [0, start)."""
        return np.arange(self._live.shape[2], dtype=np.int32)

    def _places(self, start: int, end: int) -> Iterator[tuple[slice, slice]]:
        """Yields the contiguous slot ranges of these positions, each with its row range counted from `start`."""
        yield slice(self.slot(start), self.slot(start) + end - start), slice(0, end - start)

    def _write(self, output: np.ndarray, start: int, end: int) -> None:
        for slots, rows in self._places(start, end):
            self._live[:, :, slots] = output[:, :, rows]

    def _make_room(self, start: int, end: int) -> None:
        self._end = end

    def _hold(self, position: int, rows: np.ndarray) -> None:
        """Fills an empty array with the rows that end at `position`."""
        rows = rows[:, :, max(rows.shape[2] - self._live.shape[2], 0) :]
        self._first = position - rows.shape[2]
        self._write(rows, self._first, position)
        self._end = position  # last, so that an interrupt leaves a buffer that is known to be empty

    def _clear_from(self, start: int) -> None:
        """Zeroes the later positions, because a mask does not hide a stale NaN."""
        if start < self._end:
            for slots, _ in self._places(max(start, self._first), self._end):
                self._live[:, :, slots] = 0
            self._first, self._end = min(self._first, start), start


class RingBuffer(AppendBuffer):
    """The KV cache of a sliding window, with position p in slot p modulo the capacity."""

    keeps_history = False

    def store(self, output: np.ndarray, start: int, end: int) -> None:
        self._first, self._end = max(self._first, end - self._live.shape[2]), end
        self._write(self._by_slot(output), start, end)

    def slot(self, position: int) -> int:
        return position % self._live.shape[2]

    def _positions(self, start: int) -> np.ndarray:
        slots = self._live.shape[2]
        return start - 1 - (start - 1 - np.arange(slots, dtype=np.int32)) % slots

    def _places(self, start: int, end: int) -> Iterator[tuple[slice, slice]]:
        slots = self._live.shape[2]
        position = max(start, end - slots)
        while position < end:
            slot = self.slot(position)
            count = min(end - position, slots - slot)
            yield slice(slot, slot + count), slice(position - start, position - start + count)
            position += count

    def _make_room(self, start: int, end: int) -> None:
        """Evicts nothing before `store`, because the layers that share the ring still read the oldest positions."""


class ShiftingBuffer(AppendBuffer):
    """The KV cache of a sliding window, for kernels that write in place and need the positions in order.

    When a step would overflow the buffer, the rows that are still needed move to its start.
    """

    keeps_history = False

    def slot(self, position: int) -> int:
        return position - self._first

    def _make_room(self, start: int, end: int) -> None:
        if self.slot(end) > self._live.shape[2]:
            first = start - (self.declared.capacity - self.declared.spare)
            rows = self._live[:, :, self.slot(first) : self.slot(self._end)].copy()
            self._clear_from(0)
            self._hold(first + rows.shape[2], rows)
        self._end = end


class RecurrentBuffer(Buffer):
    """A state that each step replaces. It can be rewound only to a snapshot or to the start."""

    keeps_history = False

    def __init__(self, declared: State, context: int, zeros: Allocator = aligned_zeros) -> None:
        super().__init__(declared, context, zeros)
        self._array = np.empty(0)
        self._position = 0

    def array(self, port: Port) -> np.ndarray:
        if not self._array.size:
            self._array = self._zeros(port)
        return self._array

    def prepare(self, array: np.ndarray, start: int, end: int) -> None:
        if not start:
            array.fill(0)
        self._position = -1  # unknown, until the step has ended

    def store(self, output: np.ndarray, start: int, end: int) -> None:
        self._array[...] = output
        self._position = end

    def written(self, end: int) -> None:
        self._position = end

    def can_resume(self, position: int) -> bool:
        return position in (0, self._position)

    def snapshot(self, position: int) -> np.ndarray:
        return self._array.copy()

    def restore(self, position: int, snapshot: np.ndarray) -> None:
        check_snapshot(snapshot, self._array.dtype, self._array.shape)
        self.store(snapshot, 0, position)


def make_buffer(declared: State, context: int, in_place: bool, zeros: Allocator = aligned_zeros) -> Buffer:
    """Returns a new buffer for this kind of state. `in_place` means that graphs write the state themselves."""
    kinds: dict[str, type[Buffer]] = {
        "append": AppendBuffer,
        "ring": ShiftingBuffer if in_place else RingBuffer,
        "recurrent": RecurrentBuffer,
    }
    return kinds[declared.kind](declared, context, zeros)
