"""Runs a bundle's graphs on their real engine, with as few of them in memory as possible."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby

import numpy as np
import torch
from torch import Tensor

from llmc.bundle.manifest import StageEntry
from llmc.compiler.heap import release_memory
from llmc.errors import Error
from llmc.runtime.bound_graph import engine_failure
from llmc.runtime.engines.base import Engine
from llmc.runtime.engines.tables import uncache_tables
from llmc.runtime.stages import StageRunner
from llmc.runtime.windows import Window


def run_stage(
    engine: Engine,
    stage: StageEntry,
    device: str,
    sequences: Sequence[Tensor],
    windows: Sequence[Window],
    place: Callable[[Window], Window] = lambda window: window,
) -> Iterator[Tensor]:
    """Yields the stage's output for each sequence. With a single sequence, one graph is loaded at a time.

    `place` maps each window to the one that the step actually runs with.
    """
    if stage.role == "embedding":
        uncache_tables(engine.folder, engine.target, tied=True)
    runners = _Runners(engine, stage, device)
    try:
        for sequence in sequences:
            x, outputs = sequence.numpy(), np.empty(0, np.float32)
            for runner, steps in runners.for_windows(windows):
                runner.position_offset = engine.manifest.position_offset(len(x))
                for start, rows in _run_windows(runner, x, steps, place):
                    if not outputs.size:
                        outputs = np.empty((len(x), rows.shape[1]), np.float32)
                    outputs[start : start + len(rows)] = rows
                if len(sequences) == 1:
                    runner.unload()
                    release_memory()
            yield torch.from_numpy(outputs)
    finally:
        runners.close()
        release_memory()


def _run_windows(
    runner: StageRunner, x: np.ndarray, windows: Iterator[Window], place: Callable[[Window], Window]
) -> Iterator[tuple[int, np.ndarray]]:
    """Yields the index of each step's first new row, and its new rows."""
    for window in windows:
        first, step = window.start + window.skip, runner.stage.graphs[0].tokens
        if runner.stage.role == "head":
            for start in range(first, window.end, step):
                yield start, runner.run(x[start : min(start + step, window.end)])
        else:
            yield first, runner.run(window.take(x), place(window))[window.skip : window.count]


class _Runners:
    """A stage's runners. A stateless stage would pick its own graph, so it gets one runner per graph to test each."""

    def __init__(self, engine: Engine, stage: StageEntry, device: str) -> None:
        parts = [stage] if stage.interface.states else [replace(stage, graphs=[graph]) for graph in stage.graphs]
        self._runners = [StageRunner(engine, part, device) for part in parts]

    def for_windows(self, windows: Sequence[Window]) -> Iterator[tuple[StageRunner, Iterator[Window]]]:
        for (runner, _), steps in groupby(windows, lambda window: (self._nearest(window), window.shape)):
            yield runner, steps

    def _nearest(self, window: Window) -> StageRunner:
        return min(self._runners, key=lambda runner: abs(runner.stage.graphs[0].tokens - window.shape.tokens))

    def close(self) -> None:
        for runner in self._runners:
            runner.close()


def run_whole(
    engine: Engine, sequences: Sequence[Tensor], steps: Sequence[tuple[int, int]], keep: int
) -> Iterator[tuple[slice, Tensor]]:
    """Feeds each sequence to the flexible graph in `steps` (start, end), and yields (rows, logits) for each step.

    The logits are those of the step's last `keep` tokens, and are valid until the next step. `rows` is their range
    among the tokens of all sequences.
    """
    action = f"load {engine.target.flexible}"
    try:
        model = engine.load_flexible_lean()
        action = f"run {engine.target.flexible}"
        if engine.adapter_name is not None:
            model.bind_adapter(engine.adapter)
        for number, ids in enumerate(sequences):
            if engine.manifest.position_switch:
                model.position_offset = engine.manifest.position_offset(len(ids))
            for start, end in steps:
                logits = model.run(ids[start:end].numpy(), start, min(keep, end - start))
                last = number * len(ids) + end
                yield slice(last - len(logits), last), torch.from_numpy(np.require(logits, np.float32, "W"))
    except Error:
        raise
    except Exception as error:
        raise engine_failure(action, error) from error
