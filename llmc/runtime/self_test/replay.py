"""Feeds the probe to one graph, and measures its error and its speed."""

from __future__ import annotations

import math
import time
from dataclasses import dataclass, replace

import numpy as np

from llmc.bundle.manifest import GraphFile, StageEntry
from llmc.errors import Error, InputError
from llmc.runtime.bound_graph import engine_failure
from llmc.runtime.engines.base import Engine
from llmc.runtime.self_test.probe import Probe, sketch, token_errors
from llmc.runtime.stages import StageRunner
from llmc.runtime.windows import Window
from llmc.shapes import MAX_CACHE, Shape

# A GPU or an NPU may compute in float16 what the export ran in float32.
_DEVICE_LIMIT = 0.03


@dataclass
class Outcome:
    """The result of one graph, which passed if `problem` is empty."""

    stage: str
    layers: list[int]
    shape: str
    device: str
    limit: float
    error: float | None = None
    load_seconds: float | None = None
    step_seconds: float | None = None  # of its fastest step
    problem: str = ""

    def judge(self, errors: np.ndarray, first_step: int, cached: bool) -> None:
        """Sets `error` and `problem`. The first step is judged separately, to tell KV cache faults from others."""
        parts = [part for part in np.split(errors, [first_step]) if part.size]
        first, *later = found = [math.sqrt(np.mean(part**2)) for part in parts]
        self.error = float(np.max(found))
        if not math.isfinite(self.error):
            self.problem = "gives values that are not finite"
        elif first > self.limit or (self.error > self.limit and not cached):
            self.problem = f"is {self.error:.2%} from the expected result, over the limit of {self.limit:.2%}"
        elif later and later[0] > self.limit:
            self.problem = f"is right in its first step, and {self.error:.2%} off in those that read the KV cache"


def static_outcome(stage: StageEntry, graph: GraphFile, device: str, probe: Probe) -> Outcome:
    """Returns the outcome of a static graph that has not run yet."""
    shape = f"{graph.tokens}t{graph.cache}c" if graph.cache else f"{graph.tokens}t"
    limit = max(probe.stages[stage.name].limit, 0 if device == "cpu" else _DEVICE_LIMIT)
    return Outcome(stage.name, stage.layers, shape, device, limit)


def replay_static(
    engine: Engine, stage: StageEntry, graph: GraphFile, device: str, probe: Probe, x: np.ndarray
) -> Outcome:
    """Runs one static graph on `x`, its recorded input, so that an earlier stage's error cannot affect the outcome."""
    outcome, windows = static_outcome(stage, graph, device, probe), _windows(graph, len(x))
    runner = StageRunner(engine, replace(stage, graphs=[graph]), device)
    runner.position_offset = probe.position_offset
    outputs, seconds = [], []
    try:
        for window in windows:
            began = time.perf_counter() - runner.load_seconds
            if stage.role == "head":
                outputs.append(runner.run(x[window.start : window.end]))
            else:
                outputs.append(runner.run(window.take(x), window)[window.skip : window.count])
            seconds.append(time.perf_counter() - runner.load_seconds - began)
    except InputError:
        raise
    except Error as error:
        return replace(outcome, problem=f"did not run. {error}")
    finally:
        runner.close()
    outcome.load_seconds, outcome.step_seconds = runner.load_seconds, min(seconds)
    actual = np.concatenate(outputs)
    expected = probe.stages[stage.name].values[: len(actual)]
    with np.errstate(all="ignore"):
        if stage.gives_logits:
            errors = token_errors(expected, sketch(actual))
        else:
            errors = token_errors(expected, actual, x[: len(actual)])
        outcome.judge(errors, len(outputs[0]), bool(stage.interface.states))
    return outcome


def flexible_outcome(probe: Probe, device: str) -> Outcome:
    return Outcome("model", [], "flexible", device, probe.model.limit)


def replay_flexible(engine: Engine, probe: Probe, device: str) -> Outcome:
    """Feeds the whole model a prompt and then single tokens, and checks each step's last logits."""
    outcome, ids = flexible_outcome(probe, device), probe.ids.astype(np.int64)
    ends = range(min(_first_step(len(ids)), engine.manifest.flexible_step), len(ids) + 1)
    logits, seconds, began = [], [], time.perf_counter()
    try:
        model = engine.load_flexible_on(device)
        outcome.load_seconds = time.perf_counter() - began
        if engine.manifest.position_switch:
            model.position_offset = probe.position_offset
        for start, end in zip([0, *ends], ends, strict=False):
            began = time.perf_counter()
            logits.append(np.array(model.run(ids[start:end], start, 1)[-1], np.float32))
            seconds.append(time.perf_counter() - began)
    except InputError:
        raise
    except Exception as error:
        return replace(outcome, problem=f"did not run. {engine_failure(f'run {engine.target.flexible}', error)}")
    outcome.step_seconds = min(seconds)
    with np.errstate(all="ignore"):
        outcome.judge(token_errors(probe.model.values[ends[0] - 1 :], sketch(np.stack(logits), centred=True)), 1, True)
    return outcome


def _windows(graph: GraphFile, tokens: int) -> list[Window]:
    """Returns at least two steps, so that one reads the KV cache and one is timed after a warm-up."""
    cache = graph.cache or MAX_CACHE
    shape, tokens = Shape(graph.tokens, graph.cache), min(tokens, cache)
    step, windows = min(graph.tokens, _first_step(tokens)), []
    for start in range(0, tokens, step):
        first = min(start, cache - graph.tokens)  # padding must stay inside the cache
        windows.append(Window(shape, first, min(start + step, tokens) - first, start - first))
    return windows


def _first_step(tokens: int) -> int:
    return max(tokens * 2 // 3, 1)
