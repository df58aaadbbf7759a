"""Writes the `.pte` file: the program, then segments that hold XNNPACK's graphs and the weights."""

from __future__ import annotations

import struct
from collections.abc import Mapping, Sequence
from pathlib import Path

from llmc.compiler.ir import Graph
from llmc.errors import UnsupportedError
from llmc.shapes import Shape
from llmc.targets.executorch_llm import flatbuffers, xnnpack
from llmc.targets.executorch_llm.arrays import Array, write_arrays
from llmc.targets.executorch_llm.execution_plan import constant_plan, forward_plan
from llmc.targets.executorch_llm.forward import lower
from llmc.targets.executorch_llm.schedule import Partition, schedule

MODEL_FILE = "model.pte"
TOKEN_ID_ROOM = 8192  # bytes after the program, for the methods that give the start and stop tokens

_ALIGNMENT = 128
_EXTENDED_HEADER = struct.Struct("<4sIQQQ")  # magic, its own size, the program's size, the segments' offset and size


def write_model(graph: Graph, limits: Shape, folder: Path) -> None:
    """Writes the whole file, which does not name any start or stop token yet."""
    layout = _Layout(graph, limits)
    program = layout.program({})
    base = _aligned(_EXTENDED_HEADER.size + len(program) + TOKEN_ID_ROOM)
    with (folder / MODEL_FILE).open("wb") as file:
        file.write(_with_header(program, base, layout.size))
        for offset, data in layout.graphs:
            file.seek(base + offset)
            file.write(data)
        write_arrays(file, {array: base + offset for array, offset in layout.arrays.values()})
        file.truncate(base + layout.size)


def add_token_ids(graph: Graph, limits: Shape, folder: Path, methods: Mapping[str, Sequence[int]]) -> None:
    """Replaces the file's program by one that also has these constant methods. The segments stay where they are."""
    program = _Layout(graph, limits).program(methods)
    with (folder / MODEL_FILE).open("r+b") as file:
        *_, base, size = _EXTENDED_HEADER.unpack_from(file.read(8 + _EXTENDED_HEADER.size), 8)
        if _EXTENDED_HEADER.size + len(program) > base:
            raise UnsupportedError(
                f"{MODEL_FILE} has no room for {max(map(len, methods.values()))} stop tokens. "
                "Shorten eos_token_id in the model's generation config."
            )
        file.seek(0)
        file.write(_with_header(program, base, size).ljust(base, b"\0"))


class _Layout:
    """Where everything goes, counted from the first segment. Making it reads no matrix."""

    def __init__(self, graph: Graph, limits: Shape) -> None:
        self._limits = limits
        self._of_kernels: dict[str, Array] = {}
        self._of_xnnpack: dict[str, Array] = {}
        method = lower(graph, limits.cache)
        steps = schedule(method)
        self._forward = forward_plan(method, steps, limits.tokens, self._constant_index)
        tables = (
            xnnpack.describe(step.calls, step.operands, step.results, limits.tokens, self._name)
            for step in steps
            if isinstance(step, Partition)
        )
        blobs = map(xnnpack.with_header, flatbuffers.encode(flatbuffers.XNNPACK_GRAPH, tables))
        self.size = 0
        self.graphs = [(self._reserve(len(blob)), blob) for blob in blobs]
        # The kernels' constants come first, as one segment. XNNPACK's segment for a tied table lies inside that one.
        arrays = self._of_kernels | self._of_xnnpack
        self.arrays = {key: (array, self._reserve(array.nbytes)) for key, array in arrays.items()}
        self.size += _ALIGNMENT  # XNNPACK reads a little past the end of a constant

    def program(self, methods: Mapping[str, Sequence[int]]) -> bytes:
        constants: dict[str, Sequence[int]] = {
            "get_max_seq_len": [self._limits.tokens],
            "get_max_context_len": [self._limits.cache],
            "use_kv_cache": [True],
            "use_sdpa_with_kv_cache": [True],
            "enable_dynamic_shape": [True],
            **methods,
        }
        spans = {key: (offset, array.nbytes) for key, (array, offset) in self.arrays.items()}
        of_kernels, named = [spans[key] for key in self._of_kernels], [key for key in spans if key in self._of_xnnpack]
        start, end = of_kernels[0][0], sum(of_kernels[-1])
        segments = [(offset, len(blob)) for offset, blob in self.graphs]
        segments += [(start, end - start), *(spans[key] for key in named)]
        offsets = [0, *(offset - start for offset, _ in of_kernels)]  # index 0 means no constant
        table = {
            "execution_plan": [self._forward, *(constant_plan(*item) for item in constants.items())],
            "constant_buffer": [],
            "backend_delegate_data": [],
            "segments": [{"offset": offset, "size": size} for offset, size in segments],
            "constant_segment": {"segment_index": len(self.graphs), "offsets": offsets},
            "named_data": [{"key": key, "segment_index": n} for n, key in enumerate(named, len(self.graphs) + 1)],
        }
        return flatbuffers.encode(flatbuffers.PROGRAM, [table])[0]

    def _constant_index(self, array: Array) -> int:
        self._of_kernels.setdefault(array.key, array)
        return 1 + list(self._of_kernels).index(array.key)

    def _name(self, array: Array) -> str:
        self._of_xnnpack.setdefault(key := array.key, array)
        return key

    def _reserve(self, size: int) -> int:
        offset = _aligned(self.size)
        self.size = offset + size
        return offset


def _with_header(program: bytes, base: int, size: int) -> bytes:
    """The extended header follows the flatbuffer's root offset and identifier, so the root moves by its size."""
    added = _EXTENDED_HEADER.size
    root = int.from_bytes(program[:4], "little") + added
    header = _EXTENDED_HEADER.pack(b"eh00", added, len(program) + added, base, size)
    return root.to_bytes(4, "little") + program[4:8] + header + program[8:]


def _aligned(offset: int) -> int:
    return offset + -offset % _ALIGNMENT
