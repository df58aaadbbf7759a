"""Runs one stage of a model (the embedding, a chunk of layers, or a slice of the head) in any of its shapes."""

from __future__ import annotations

import time
from collections.abc import Mapping

import numpy as np

from llmc.bundle.manifest import GraphFile, Stage
from llmc.errors import Error
from llmc.runtime.engines.base import Engine, LoadedGraph
from llmc.runtime.kv_cache import KVCache, aligned_zeros
from llmc.runtime.windows import Window, cost_per_token


class StageRunner:
    """Loads a stage's graphs as they are needed, and owns its cache. A window at position 0 starts afresh."""

    def __init__(self, engine: Engine, stage: Stage, device: str = "cpu") -> None:
        self.engine = engine
        self.stage = stage
        self.device = device
        self.load_seconds = 0.0
        self._files = {(graph.tokens, graph.cache): graph for graph in stage.graphs}
        self._graphs: dict[tuple[int, int], _BoundGraph] = {}
        self._cache = KVCache()
        self._output = "logits" if stage.role == "head" else "hidden"
        self._returned = {
            f"new_{kind}_{slot.index}": f"past_{kind}_{slot.index}"
            for slot in (stage.caches if engine.target.cache_form == "returned" else [])
            for kind in ("key", "value")
        }

    def run(self, x: np.ndarray, window: Window | None = None) -> np.ndarray:
        """One float32 row for each row of `x`, in a new array.

        `x` is the window's padded ids or hidden states. A head takes any number of rows, and needs no window.
        """
        if not self.stage.caches:
            return self._run_rows(x, window.start if window else 0)
        if window is None:
            raise ValueError(f"stage {self.stage.name} holds a cache, so it needs a window")
        shape = window.shape
        graph = self._graph(shape.tokens, shape.cache)
        self._cache.prepare(shape.cache, window.start, window.end if self._returned else window.start + shape.tokens)
        outputs = graph.run(x, window.start)
        for new, past in self._returned.items():
            graph.feed[past][:, :, window.start : window.end] = outputs[new][:, :, : window.count]
        return np.array(outputs[self._output], np.float32)

    def unload(self) -> None:
        """Releases the graphs, and keeps the cache."""
        self._graphs.clear()

    def close(self) -> None:
        """Releases the graphs and the cache."""
        self._graphs.clear()
        self._cache = KVCache()

    def _run_rows(self, x: np.ndarray, start: int) -> np.ndarray:
        """Rows that do not depend on each other can go through graphs of any token count."""
        parts, done = [], 0
        while done < len(x):
            left = len(x) - done
            tokens, cache = min(self._files, key=lambda size: cost_per_token(size[0], left))
            rows = x[done : done + tokens]
            outputs = self._graph(tokens, cache).run(rows, start + done)
            parts.append(np.array(outputs[self._output][: len(rows)], np.float32))
            done += len(rows)
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    def _graph(self, tokens: int, cache: int) -> _BoundGraph:
        if (tokens, cache) not in self._graphs:
            began = time.perf_counter()
            file = self._files[tokens, cache]
            try:
                loaded = self.engine.load(file, self.device)
            except Error:
                raise
            except Exception as error:
                raise engine_failure(f"load {file.file} on the {self.device}", error) from error
            self._graphs[tokens, cache] = _BoundGraph(file, loaded, self._cache)
            self.load_seconds += time.perf_counter() - began
        return self._graphs[tokens, cache]


class _BoundGraph:
    """A loaded graph with an array for each input, allocated once and refilled at every step."""

    def __init__(self, file: GraphFile, loaded: LoadedGraph, cache: KVCache) -> None:
        self._file = file
        self._loaded = loaded
        past = {name: port for name, port in loaded.inputs.items() if name.startswith("past_")}
        self.feed = {name: aligned_zeros(port) for name, port in loaded.inputs.items() if name not in past}
        if past:
            self.feed.update(cache.arrays(file.cache, past))
        self._rows = self.feed["ids" if "ids" in self.feed else "hidden"]
        self._positions = self.feed.get("positions")
        self._offsets = np.arange(file.tokens)
        self._masks = [
            (array, int(name.partition("_")[2] or file.cache))
            for name, array in self.feed.items()
            if name.partition("_")[0] == "mask"
        ]
        for mask, reach in self._masks:
            distance = self._offsets[:, None] - self._offsets
            mask[:, file.cache :] = (distance >= 0) & (distance < reach)

    def run(self, rows: np.ndarray, start: int) -> Mapping[str, np.ndarray]:
        count = len(rows)
        self._rows[:count] = rows
        if count < len(self._rows):
            self._rows[count:] = rows[-1]
        if self._positions is not None:
            self._positions[:] = self._offsets + start
            self._positions[count:] = start + count - 1
        for mask, reach in self._masks:
            mask[:, :start] = 1
            mask[:, start : self._file.cache] = 0
            if start + len(mask) > reach:
                mask[:, :start] = np.arange(start) > (self._offsets + start - reach)[:, None]
        try:
            return self._loaded.run(self.feed)
        except Error:
            raise
        except Exception as error:
            raise engine_failure(f"run {self._file.file}", error) from error


def engine_failure(action: str, error: Exception) -> Error:
    return Error(
        f"The engine could not {action}: {str(error).strip() or type(error).__name__}\n"
        "Check that its version is no older than the one that `llmc inspect` shows, or try another target or device."
    )
