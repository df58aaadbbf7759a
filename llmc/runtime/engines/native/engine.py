"""The engine, which drives the C library through the same functions as an app."""

from __future__ import annotations

import ctypes
import os
import weakref
from collections.abc import Mapping

import numpy as np

from llmc.bundle.manifest import GraphFile
from llmc.errors import Error, InputError
from llmc.runtime.adapters import Tensors, check_adapter
from llmc.runtime.engines.base import Engine, FlexibleModel, LoadedGraph
from llmc.runtime.engines.native.library import Options, Parts, Status, kernel_sets, load_library
from llmc.runtime.state.base import Resumable


class NativeEngine(Engine):
    same_bits = True

    def devices(self) -> dict[str, str]:
        return {"cpu": f"llmc's own runtime on the CPU, with the {_chosen_kernels()} kernels"}

    def load(self, graph: GraphFile, device: str) -> LoadedGraph:
        raise NotImplementedError("the native target has no static graphs")

    def load_flexible(self) -> FlexibleModel:
        return _Model(self, stream_weights=False)

    def load_flexible_lean(self) -> FlexibleModel:
        return _Model(self, stream_weights=True)

    def use_adapter(self, name: str | None) -> None:
        """The factors are in the model's file, so there is nothing to read."""
        check_adapter(name, self.manifest.adapter_names)
        self.adapter_name = name


def _chosen_kernels() -> str:
    usable = kernel_sets()
    if (name := os.environ.get("LLMC_NATIVE_KERNELS") or usable[0]) not in usable:
        raise InputError(f"LLMC_NATIVE_KERNELS is {name!r}, and this processor runs {', '.join(usable)}. Unset it.")
    return name


class _Handle:
    """An open model, which is closed when the last reference to it goes."""

    def __init__(self, path: str, options: Options) -> None:
        self.library, self.pointer = load_library(), ctypes.c_void_p()
        self.check(self.library.llmc_open(os.fsencode(path), options, ctypes.byref(self.pointer)), InputError)
        # At exit, a daemon thread may still be inside a step.
        weakref.finalize(self, self.library.llmc_close, self.pointer).atexit = False

    def check(self, status: int, kind: type[Exception] = Error) -> None:
        if status != Status.OK:
            raise kind(os.fsdecode(self.library.llmc_last_error()))


class _Model:
    def __init__(self, engine: NativeEngine, stream_weights: bool) -> None:
        options = Options(engine.threads or 0, _chosen_kernels().encode(), 0, stream_weights)
        self._engine, self._handle = engine, _Handle(str(engine.folder / engine.target.flexible), options)
        self._logits = self._handle.library.llmc_describe(self._handle.pointer).contents.logits
        used = {Parts.HISTORY if state.kind == "append" else Parts.RECENT for state in engine.target.interface.states}
        self.states: Mapping[str, Resumable] = {part.name.lower(): _Part(self._handle, part) for part in sorted(used)}
        self.position_offset = 0

    def bind_adapter(self, tensors: Tensors) -> None:
        """The factors are in the model's file. Each step names the adapter, since a restore also changes it."""

    def run(self, ids: np.ndarray, start: int, keep: int) -> np.ndarray:
        handle, adapter = self._handle, self._engine.adapter_name
        library, model = handle.library, handle.pointer
        handle.check(library.llmc_use_adapter(model, adapter and adapter.encode()))
        # The offset is 0 or LongRoPE's switch, so this length is past the switch exactly when the text is.
        library.llmc_expect_length(model, self.position_offset + 1)
        handle.check(library.llmc_go_back(model, start))
        tokens, logits = np.ascontiguousarray(ids, np.int32), np.empty((keep, self._logits), np.float32)
        status = library.llmc_step(model, tokens.ctypes.data, len(tokens), keep, logits.ctypes.data)
        if status != Status.NOT_FINITE:  # the caller reports that, as for any engine
            handle.check(status)
        return logits


class _Part(Resumable):
    def __init__(self, handle: _Handle, part: Parts) -> None:
        self._handle, self._part = handle, part
        self.keeps_history = part == Parts.HISTORY

    def can_resume(self, position: int) -> bool:
        return self._handle.library.llmc_can_go_back(self._handle.pointer, self._part, position)

    def snapshot(self, position: int) -> np.ndarray:
        library, which = self._handle.library, (self._handle.pointer, self._part, position)
        snapshot = np.empty(library.llmc_snapshot_size(*which), np.uint8)
        self._handle.check(library.llmc_save(*which, snapshot.ctypes.data, snapshot.size))
        return snapshot

    def restore(self, position: int, snapshot: np.ndarray) -> None:
        handle, snapshot = self._handle, np.ascontiguousarray(snapshot)
        handle.check(handle.library.llmc_restore(handle.pointer, snapshot.ctypes.data, snapshot.nbytes), ValueError)
        if not self.can_resume(position):
            raise ValueError("its state covers another number of tokens")
