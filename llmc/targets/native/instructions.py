"""The runtime's ops, and the planning of a list of them: which tokens each runs for, and where its result goes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from llmc.targets.native.format import MATRIX, OP, OPERAND, OPERANDS, Kind, Space
from llmc.targets.native.storage import Matrix
from llmc.targets.native.views import Buffer, View, in_three_loops

_ELEMENTWISE = (Kind.UNARY, Kind.BINARY)
_WRITES_STATE = (Kind.STORE, Kind.CONVOLUTION, Kind.RECURRENCE)


@dataclass(eq=False)
class Instruction:
    kind: Kind
    result: View | None
    inputs: list[View | None]
    variant: int = 0
    dims: Sequence[int] = ()  # an elementwise op's come from its views
    factors: Sequence[float] = ()
    state: int = 0
    matrix: Matrix | None = None
    kept_only: bool = False

    @property
    def read(self) -> list[Buffer]:
        return [view.buffer for view in self.inputs if view]

    @property
    def written(self) -> Buffer | None:
        return self.result.buffer if self.result else None

    def loops(self) -> Iterator[Instruction]:
        """Yields the instruction as the runtime takes it. One with over three axes becomes several."""
        if self.kind not in _ELEMENTWISE:
            yield self
            return
        for result, *inputs in in_three_loops([view for view in (self.result, *self.inputs) if view]):
            yield replace(self, result=result, inputs=list(inputs), dims=result.shape)

    def record(self, first_weight: int) -> bytes:
        dims, factors = (*self.dims, 0, 0, 0, 0)[:4], (*self.factors, 0, 0)[:2]
        views = [self.result, *self.inputs, *[None] * OPERANDS][:OPERANDS]
        return b"".join(
            [
                OP.pack(self.kind, self.variant, self.kept_only, self.state, *dims, *factors),
                *(self._operand(view, first_weight) if view else bytes(OPERAND.size) for view in views),
                self.matrix.record(first_weight) if self.matrix else bytes(MATRIX.size),
            ]
        )

    def _operand(self, view: View, first_weight: int) -> bytes:
        buffer, steps = view.buffer, view.steps if self.kind in _ELEMENTWISE else (0, 0, 0)
        if buffer.space == Space.FILE:
            return OPERAND.pack(first_weight + buffer.base + 4 * view.offset, Space.FILE, 0, 0, view.extent, *steps)
        return OPERAND.pack(buffer.base, buffer.space, buffer.stride, view.offset, view.extent, *steps)


def mark_kept_only(instructions: Sequence[Instruction]) -> None:
    """Marks what no state depends on. That includes the last layer's MLP, which a prompt needs for one token."""
    whole: set[Buffer | None] = set()
    for item in reversed(instructions):
        item.kept_only = item.kind not in _WRITES_STATE and item.written not in whole
        if not item.kept_only:
            whole.update(item.read)


def write_logits_in_place(instructions: Sequence[Instruction], logits: Buffer) -> None:
    """Sends the head, and the elementwise ops after it, straight to the caller's array."""
    readers = Counter(buffer for item in instructions for buffer in item.read)
    logits.space = Space.LOGITS
    for item in reversed(instructions):
        if not (item.kept_only and item.result and item.result.buffer is logits and item.result.is_whole):
            break
        first = item.inputs[0] if item.kind in _ELEMENTWISE else None
        if not (first and first.is_whole and first.buffer.space == Space.STEP and readers[first.buffer] == 1):
            break
        if not all(other.kept_only for other in instructions if other.written is first.buffer):
            break
        logits = first.buffer
        logits.space = Space.LOGITS


def place_buffers(instructions: Sequence[Instruction]) -> int:
    """Gives each buffer the lowest place that is free while it lives, and returns the floats that a token needs."""
    last_use = {buffer: number for number, item in enumerate(instructions) for buffer in (*item.read, item.written)}
    live: list[Buffer] = []
    width = 1
    for number, item in enumerate(instructions):
        live = sorted((buffer for buffer in live if last_use[buffer] >= number), key=lambda buffer: buffer.base)
        if (new := item.written) and new.space == Space.STEP and new not in live:
            new.base = 0
            for buffer in live:
                if new.base + new.stride > buffer.base:
                    new.base = max(new.base, buffer.base + buffer.stride)
            live.append(new)
            width = max(width, new.base + new.stride)
    return width
