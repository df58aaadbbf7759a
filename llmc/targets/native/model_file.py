"""Lays out and writes the model's file: a header, the states, a program for each adapter, and the weights."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import astuple, dataclass
from pathlib import Path

from llmc.bundle.state import State
from llmc.compiler.adapters import adapter_names
from llmc.compiler.ir import Graph, Program
from llmc.compiler.structure import position_switch
from llmc.compiler.work_cache import digest
from llmc.targets.native import format
from llmc.targets.native.builder import Builder, Shared
from llmc.targets.native.format import LANES, Kind, round_up
from llmc.targets.native.instructions import Instruction, mark_kept_only, place_buffers, write_logits_in_place
from llmc.targets.native.rules import RULES
from llmc.targets.native.storage import ALIGNMENT

MODEL_FILE = "model.llmc"


@dataclass(frozen=True)
class Settings:
    context: int
    step: int
    planes: int
    factor_bits: int
    states: tuple[State, ...]


class ModelFile:
    """The file's layout. Making it reads no weight."""

    def __init__(self, graph: Graph, settings: Settings) -> None:
        self._graph, self._settings = graph, settings
        self._first = {state.slot: index for index, state in reversed(list(enumerate(settings.states)))}
        shared = Shared(settings.planes, settings.factor_bits, self._first)
        programs = {name: _lower(graph, shared, name) for name in (None, *adapter_names(Program.of(graph)))}
        self.storage = shared.storage
        self.width = max(map(place_buffers, programs.values()))
        self._programs = {name: [op for item in ops for op in item.loops()] for name, ops in programs.items()}
        self._ops = [op for ops in self._programs.values() for op in ops]
        tables = format.STATE.size * len(settings.states) + format.PROGRAM.size * len(programs)
        self.first_weight = round_up(format.HEADER.size + tables + format.OP_BYTES * len(self._ops), ALIGNMENT)
        self.size = self.first_weight + self.storage.size

    def write(self, path: Path) -> None:
        with path.open("wb") as file:
            file.write(self._header())
            file.writelines(map(self._state_record, range(len(self._settings.states))))
            first = 0
            for name, ops in self._programs.items():
                file.write(format.PROGRAM.pack((name or "").encode(), first, len(ops)))
                first += len(ops)
            file.writelines(op.record(self.first_weight) for op in self._ops)
            self.storage.write(file, self.first_weight)

    def _header(self) -> bytes:
        graph, settings = self._graph, self._settings
        identity = digest(graph.key, astuple(settings), [item.weight.key for item in self.storage.matrices()])
        vocabulary = min(node.weight.rows for node in graph.find("embedding"))
        sizes = (vocabulary, graph.output.size, settings.context, settings.step, position_switch(graph), self.width)
        counts = (len(settings.states), len(self._programs), len(self._ops))
        return format.HEADER.pack(format.MAGIC, format.VERSION, *sizes, *counts, identity.encode(), self.size)

    def _state_record(self, index: int) -> bytes:
        state = self._settings.states[index]
        kind = "recurrent" if state.kind == "recurrent" else "key" if index == self._first[state.slot] else "value"
        heads, size = _stored_shape(state.shape)
        slots, window = round_up(state.slots(self._settings.context), LANES), state.window * (state.kind == "ring")
        types = (format.STATE_KINDS.index(kind), format.ELEMENT_TYPES.index(state.dtype))
        return format.STATE.pack(*types, heads, size, slots, window, state.scale)


def _stored_shape(shape: Sequence[int]) -> Sequence[int]:
    """A head's matrix of linear attention is flattened, with its rows padded to whole vectors."""
    return shape if len(shape) == 2 else (shape[0], shape[1] * round_up(shape[2], LANES))


def _lower(graph: Graph, shared: Shared, adapter: str | None) -> list[Instruction]:
    builder = Builder(graph, shared, adapter)
    for node in graph:
        if node is not graph.input:
            builder.values[node] = RULES[node.op](builder, node)
    logits, last = builder.values[graph.output], builder.instructions[-1]
    if last.result != logits or last.kind not in (Kind.LINEAR, Kind.UNARY, Kind.BINARY):
        logits = builder.copy(logits, builder.new(logits.shape))
    mark_kept_only(builder.instructions)
    write_logits_in_place(builder.instructions, logits.buffer)
    return builder.instructions


def write_model(graph: Graph, settings: Settings, folder: Path) -> None:
    ModelFile(graph, settings).write(folder / MODEL_FILE)
