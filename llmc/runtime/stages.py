"""Runs one stage of a model (the embedding, a chunk of layers, or a slice of the head) in any of its shapes."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Mapping
from functools import partial

import numpy as np

from llmc.bundle.manifest import GraphFile, StageEntry
from llmc.errors import Error
from llmc.runtime.bound_graph import BoundGraph, engine_failure
from llmc.runtime.engines.base import Engine
from llmc.runtime.state.buffers import Buffer, make_buffer
from llmc.runtime.windows import Window, cost_per_token
from llmc.shapes import MAX_CACHE, Shape

Values = dict[str, np.ndarray]  # named values that pass between stages besides the hidden state, a row per token

_FEWEST_LOADED = 3


def most_loaded(shapes: list[Shape]) -> int:
    """Returns how many of a stage's graphs stay loaded. Each may hold a packed copy of the stage's weights."""
    return min(len(shapes), max(_FEWEST_LOADED, *Counter(shape.cache for shape in shapes).values()))


class StageRunner:
    """Runs one stage, loading its graphs on demand. A window at position 0 resets the state.

    All the runners of a model get the same `buffers` mapping, so that layers can share a state.
    """

    def __init__(
        self, engine: Engine, stage: StageEntry, device: str = "cpu", buffers: dict[str, Buffer] | None = None
    ) -> None:
        self.engine = engine
        self.stage = stage
        self.device = device
        self.load_seconds = 0.0
        self.position_offset = 0  # see `Manifest.position_offset`
        self._files = {Shape(graph.tokens, graph.cache): graph for graph in stage.graphs}
        self._graphs: dict[Shape, BoundGraph] = {}  # the least recently used first
        self._buffers = {} if buffers is None else buffers
        self._context = max(graph.cache for item in engine.target.stages for graph in item.graphs) or MAX_CACHE
        self._in_place = engine.target.cache_form == "in_place"
        self._repeats_tokens = all(state.kind == "append" for state in engine.target.static_states)
        # If stages share a state, only the last one stores it, so that they all read its value from before the step.
        later = [] if buffers is None else engine.target.stages[engine.target.stages.index(stage) + 1 :]
        shared = {state.name for other in later for state in other.interface.states}
        outputs = () if self._in_place else stage.interface.outputs
        self._stored = {port.state: port.name for port in outputs if port.state and port.state not in shared}

    def run(self, x: np.ndarray, window: Window | None = None, values: Values | None = None) -> np.ndarray:
        """Returns one float32 row for each row of `x`, in a new array.

        `x` is the window's padded ids or hidden states. A head takes any number of rows, and needs no window.
        The stage's further inputs are read from `values`, and its further outputs are added to it.
        """
        values = {} if values is None else values
        interface = self.stage.interface
        inputs = {port.name: values[port.name] for port in interface.inputs if port.role == "value"}
        inputs[interface.main_input] = x
        if not interface.states:
            outputs = self._run_rows(inputs, len(x), window.start if window else 0)
        elif window is None:
            raise ValueError(f"stage {self.stage.name} keeps state, so it needs a window")
        else:
            outputs = self._run_window(inputs, window)
        result = outputs.pop(interface.main_output)
        values.update(outputs)
        return result.astype(np.float32, copy=False)

    def allocate(self, position: int) -> None:
        """Allocates the states, by loading the graph that would decode at this position."""
        if any(state.name not in self._buffers for state in self.stage.interface.states):
            fitting = [shape for shape in self._files if shape.cache > position] or list(self._files)
            self._graph(min(fitting))

    def unload(self) -> None:
        """Releases the graphs, and keeps the state."""
        self._graphs.clear()

    def close(self) -> None:
        """Releases the graphs and the state."""
        self._graphs.clear()
        self._buffers.clear()

    def _run_window(self, inputs: Values, window: Window) -> Values:
        # Only append states can take a token twice: a ring may have evicted its context, and a recurrent state would
        # count it twice.
        skip = 0 if self._repeats_tokens else window.skip
        graph, start = self._graph(window.shape), window.start + skip
        graph.prepare_states(start, start + window.shape.tokens if self._in_place else window.end)
        new_rows = {name: rows[skip:] for name, rows in inputs.items()}
        outputs = graph.run(new_rows, start, window.end - start, self.position_offset)
        for state, port in self._stored.items():
            self._buffers[state].store(outputs[port], start, window.end)
        for declared in self.stage.interface.states if self._in_place else ():
            self._buffers[declared.name].written(window.end)
        return {name: np.roll(rows, skip, 0) if skip else np.array(rows) for name, rows in self._results(outputs)}

    def _run_rows(self, inputs: Values, total: int, start: int) -> Values:
        """Runs a stateless stage. Its rows are independent, so they are split over the cheapest graphs."""
        parts: dict[str, list[np.ndarray]] = {}
        done = 0
        while done < total:
            left = total - done
            shape = min(self._files, key=lambda shape: cost_per_token(shape, left))
            count = min(shape.tokens, left)
            rows = {name: array[done : done + count] for name, array in inputs.items()}
            outputs = self._graph(shape).run(rows, start + done, count, self.position_offset)
            for name, array in self._results(outputs):
                parts.setdefault(name, []).append(np.array(array[:count]))
            done += count
        return {name: arrays[0] if len(arrays) == 1 else np.concatenate(arrays) for name, arrays in parts.items()}

    def _results(self, outputs: Mapping[str, np.ndarray]) -> list[tuple[str, np.ndarray]]:
        return [(port.name, outputs[port.name]) for port in self.stage.interface.outputs if not port.state]

    def _graph(self, shape: Shape) -> BoundGraph:
        graph = self._graphs.pop(shape, None) or self._load(self._files[shape])
        self._graphs[shape] = graph
        graph.bind_adapter(self.engine.adapter)
        return graph

    def _load(self, file: GraphFile) -> BoundGraph:
        began, context = time.perf_counter(), self._context
        if len(self._graphs) >= most_loaded(list(self._files)):
            del self._graphs[next(iter(self._graphs))]
        try:
            loaded = self.engine.load(file, self.device)
        except Error:
            raise
        except Exception as error:
            raise engine_failure(f"load {file.file} on the {self.device}", error) from error
        zeros = partial(self.engine.state_zeros, device=self.device)
        for state in self.stage.interface.states:
            self._buffers.setdefault(state.name, make_buffer(state, context, self._in_place, zeros))
        graph = BoundGraph(file, loaded, self.stage.interface, self._buffers, context)
        self.load_seconds += time.perf_counter() - began
        return graph
