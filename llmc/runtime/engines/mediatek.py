"""Runs the files for MediaTek's runner in ExecuTorch's own runtime, with the inputs that this runner would give."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from llmc.bundle.manifest import GraphFile
from llmc.bundle.ports import Interface
from llmc.errors import UnsupportedError
from llmc.runtime.engines.base import LoadedGraph, Port
from llmc.runtime.engines.executorch import ExecuTorchEngine, missing_backends

_MASKED = -100.0


class MediaTekEngine(ExecuTorchEngine):
    def load(self, graph: GraphFile, device: str) -> LoadedGraph:
        settings = self.target.settings
        if problem := missing_backends(settings["backends"]):
            raise UnsupportedError(
                f"{problem} These files are for {self.target.socs[0]}, where run.sh starts MediaTek's runner. "
                "To run them here, export without --soc."
            )
        if not graph.cache:
            return _Table(self.folder / graph.file, graph.tokens, settings["width"])
        windows = {"mask": 0} | ({"window_mask": settings["window"]} if settings["window"] else {})
        return _Chunk(super().load(graph, device), graph, self.interface_of(graph), windows)


class _Table:
    def __init__(self, path: Path, tokens: int, width: int) -> None:
        self.inputs: Mapping[str, Port] = {"ids": Port((tokens,), np.dtype(np.int64))}
        self._rows = np.memmap(path, "<f4", "r").reshape(-1, width)

    def run(self, feed: Mapping[str, np.ndarray]) -> Mapping[str, np.ndarray]:
        return {"hidden": np.asarray(self._rows[feed["ids"]])}


class _Chunk:
    """Converts between the session's KV cache layout and that of MediaTek's runner.

    The session keeps position p in slot p, so that it can be rewound and saved. The file takes right-aligned caches,
    with the first step padded on the left and later steps on the right.
    """

    def __init__(self, method: LoadedGraph, graph: GraphFile, interface: Interface, windows: Mapping[str, int]) -> None:
        self._method, self._tokens, self._cache, self._windows = method, graph.tokens, graph.cache, windows
        self._caches, self._main_output = interface.find("state_in"), interface.main_output
        # `rotary` stays zero: the chunks hold their own tables.
        self._feed = {name: np.zeros(port.shape, port.dtype) for name, port in method.inputs.items()}
        self.inputs: Mapping[str, Port] = {
            "hidden": Port(method.inputs["hidden"].shape[1:], np.dtype(np.float32)),
            "positions": Port((graph.tokens,), np.dtype(np.int64)),
            "count": Port((1,), np.dtype(np.int64)),
            **{name: method.inputs[name] for name in self._caches},
        }

    def run(self, feed: Mapping[str, np.ndarray]) -> Mapping[str, np.ndarray]:
        start, count = int(feed["positions"][0]), int(feed["count"][0])
        first = 0 if start else self._tokens - count
        rows, empty = slice(first, first + count), self._cache - start
        self._feed["hidden"][0] = feed["hidden"][count - 1]
        self._feed["hidden"][0, rows] = feed["hidden"][:count]
        for name, window in self._windows.items():
            self._fill_mask(self._feed[name][0, 0], rows, start, window)
        for name in self._caches:
            self._feed[name][:, :, :empty], self._feed[name][:, :, empty:] = 0, feed[name][:, :, :start]
        outputs = dict(self._method.run(self._feed))
        result = outputs.pop(self._main_output)[0, rows]
        added = {name: shifted[:, :, -self._tokens :][:, :, rows] for name, shifted in outputs.items()}
        return {self._main_output: result, **added}

    def _fill_mask(self, mask: np.ndarray, rows: slice, start: int, window: int) -> None:
        mask[:] = _MASKED
        for position, row in enumerate(range(rows.start, rows.stop), start):
            end = self._cache + row + 1
            mask[row, end - min(position + 1, window or end) : end] = 0


ENGINE = MediaTekEngine
