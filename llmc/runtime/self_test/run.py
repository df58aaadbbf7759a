"""Runs the self-test on every graph of one target, and sums it up."""

from __future__ import annotations

import logging
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import asdict, replace
from typing import Any

from llmc.bundle.folder import BundleFolder
from llmc.bundle.manifest import StageEntry, TargetEntry
from llmc.errors import InputError, QualityError, UnsupportedError
from llmc.runtime.engines import open_engine
from llmc.runtime.engines.base import Engine
from llmc.runtime.placement import choose_device, place_stages
from llmc.runtime.self_test.probe import PROBE_NAME, Probe
from llmc.runtime.self_test.replay import Outcome, flexible_outcome, replay_flexible, replay_static, static_outcome

log = logging.getLogger("llmc")


def self_test(
    bundle: BundleFolder,
    target: str | None = None,
    device: str | None = None,
    offload: int | None = None,
    threads: int | None = None,
    on_outcome: Callable[[Outcome], None] = lambda outcome: None,
) -> dict[str, Any]:
    """Returns what `llmc verify --self-test --json` prints. `on_outcome` gets each graph's result as it ends."""
    target = bundle.target_name(target)
    file = f"{target}/{PROBE_NAME}"
    if file not in bundle.manifest.files:
        raise UnsupportedError(
            f"{bundle} has no self-test: it was exported with --no-verify, or by an earlier llmc. "
            "Export it again, or run `llmc verify` without --self-test where the source model is."
        )
    damaged = _damaged_files(bundle, target, file)
    engine = open_engine(bundle, target, threads)
    device = choose_device(engine, device)
    probe = Probe.read(bundle.path / file, [stage.name for stage in engine.target.stages])
    outcomes = []
    for outcome in _outcomes(engine, probe, device, place_stages(engine, device, offload), damaged):
        on_outcome(outcome)
        outcomes.append(outcome)
    return {
        "target": target,
        "device": device,
        "engine": engine.devices()[device],
        "tokens": len(probe.ids),
        "damaged_files": damaged,
        "graphs": [asdict(outcome) for outcome in outcomes],
        "tokens_per_second": _speeds(engine, outcomes),
        "failed": list(dict.fromkeys(outcome.stage for outcome in outcomes if outcome.problem)),
        "passed": not damaged and not any(outcome.problem for outcome in outcomes),
    }


def check_passed(result: dict[str, Any]) -> None:
    """Raises if the self-test failed, naming each failed stage and its first problem."""
    if result["passed"]:
        return
    lines = []
    for stage in result["failed"]:
        graph = next(item for item in result["graphs"] if item["stage"] == stage and item["problem"])
        layers = f"layers {graph['layers'][0]} to {graph['layers'][-1]}, " if graph["layers"] else ""
        lines.append(f"  {stage} ({layers}{graph['shape']}, on the {graph['device']}) {graph['problem']}")
    if result["damaged_files"]:
        remedy = f"Damaged: {', '.join(result['damaged_files'])}. Copy or export the bundle again."
    else:
        remedy = "The files match their hashes, so suspect the engine's version, the driver or the device."
    raise QualityError("\n".join(["The self-test failed.", *lines, remedy]))


def _damaged_files(bundle: BundleFolder, target: str, probe_file: str) -> list[str]:
    """Returns the files with a wrong hash. A missing or short file, or a damaged probe, is an error."""
    bundle.check_files(hashes=False, target=target)
    damaged = []
    for name in bundle.files(target):
        try:
            bundle.check_hash(name)
        except InputError as error:
            if name == probe_file:
                raise
            log.warning("%s", error)  # warn at once, in case the engine crashes on the file
            damaged.append(name)
    return damaged


def _outcomes(
    engine: Engine, probe: Probe, device: str, devices: Sequence[str], damaged: Collection[str]
) -> Iterator[Outcome]:
    """Yields each graph's outcome, skipping a stage whose own file is damaged.

    A damaged file that stages share, such as the weights, is still loaded, to show which stages it affects.
    """
    x = probe.ids
    for stage, place in zip(engine.target.stages, devices, strict=True):
        own = next((name for name in damaged if _belongs_to(engine.target, stage, name)), None)
        for graph in stage.graphs:
            if own:
                yield replace(static_outcome(stage, graph, place, probe), problem=f"has a damaged file, {own}")
            else:
                yield replay_static(engine, stage, graph, place, probe, x)
        x = x if stage.role == "head" else probe.stages[stage.name].values
    if engine.target.flexible and engine.runs_flexible_on(device) and set(devices) <= {device}:
        if not damaged:
            yield replay_flexible(engine, probe, device)
        elif not engine.target.stages:
            yield replace(flexible_outcome(probe, device), problem="was not run, because a file is damaged")


def _belongs_to(target: TargetEntry, stage: StageEntry, file: str) -> bool:
    named = (path for graph in stage.graphs for path in target.paths_of(graph))
    return file in named or bool(re.match(rf"{re.escape(stage.name)}[._]", file.rpartition("/")[2]))


def _speeds(engine: Engine, outcomes: Sequence[Outcome]) -> dict[str, float]:
    """Returns each shape's tokens per second, from a step of the embedding and each chunk, and the head's fastest."""
    seconds = {(item.stage, item.shape): item.step_seconds or 0.0 for item in outcomes}
    speeds = {}
    for shape in engine.manifest.static_shapes if engine.target.stages else ():
        steps = [
            min(time for (name, _), time in seconds.items() if name == stage.name)
            if stage.role == "head"
            else seconds.get((stage.name, str(shape))) or seconds.get((stage.name, f"{shape.tokens}t"), 0.0)
            for stage in engine.target.stages
        ]
        if all(steps):
            speeds[str(shape)] = shape.tokens / sum(steps)
    if step := seconds.get(("model", "flexible")):
        speeds["flexible"] = 1 / step
    return speeds
