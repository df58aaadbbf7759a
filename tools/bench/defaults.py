"""The default group size and shapes, beside the other choices."""

from __future__ import annotations

import random
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial

import numpy as np

from tools.bench import pages
from tools.bench.exporting import DATA_FREE, PEER_OF
from tools.bench.measure import high_water_mark
from tools.bench.running import Driver, start_driver, timed_round
from tools.bench.workspace import Workspace

_GROUPS, _DEFAULT_GROUP = (32, 64, 128), 64
_STEPS, _DEFAULT_STEPS = ((64,), (128,), (256,), (512,), (256, 32)), (256,)
_SHORT, _LONG = 20, 750


def group_sizes(workspace: Workspace) -> None:
    model, columns = workspace.model("1.7B"), []
    names = [f"groups-{size}" for size in _GROUPS]
    for target in PEER_OF:
        for name, size in zip(names, _GROUPS, strict=True):
            workspace.export(model, name, "-t", target, *DATA_FREE, "--group-size", size)
        rounds = _rounds(workspace, names, workspace.repeats, timed_round)
        columns += [_over_default(rounds[:, :, measure], _GROUPS.index(_DEFAULT_GROUP)) for measure in (0, 1)]
        if target == "onnx":
            scores = [workspace.figures(name, workspace.score(name, model))[:2] for name in names]
    header = ["1.7B, group", "MB", "KL", *(f"{step}, {target}" for target in PEER_OF for step in ("prefill", "decode"))]
    rows = [[size, *score, *speeds] for size, score, *speeds in zip(_GROUPS, scores, *columns, strict=True)]
    pages.publish("group sizes", pages.table(header, rows))


def shapes(workspace: Workspace) -> None:
    model, header, columns = workspace.model("135M"), ["135M, tokens a step"], []
    names = [f"shapes-{index}" for index in range(len(_STEPS))]
    for name, steps in zip(names, _STEPS, strict=True):
        workspace.export(model, name, *DATA_FREE, "--shapes", ",".join(f"{step}t1024c" for step in (*steps, 1)))
    for mode, prompts in (("flexible", (_LONG,)), ("static", (_SHORT, _LONG))):
        rounds = _rounds(workspace, names, 3 * workspace.repeats, partial(_prefill_rates, prompts), mode)
        for measure, tokens in enumerate(prompts):
            header.append(f"{tokens} tokens, {mode}")
            columns.append(_over_default(rounds[:, :, measure], _STEPS.index(_DEFAULT_STEPS)))
    header.append("peak MiB, static")
    columns.append([f"{_static_peak(workspace, name) / 2**20:,.0f}" for name in names])
    labels = [", ".join(map(str, (*steps, 1))) for steps in _STEPS]
    pages.publish("shapes", pages.table(header, zip(labels, *columns, strict=True)))


def _rounds(
    workspace: Workspace, names: Sequence[str], count: int, one_round: Callable[..., object], *flags: str
) -> np.ndarray:
    """[round, bundle, measure], after a warm-up."""
    with ExitStack() as stack:
        drivers = [
            stack.enter_context(start_driver(sys.executable, "time_llmc.py", workspace.output(name), *flags))
            for name in names
        ]
        return np.array([one_round(seed, *drivers) for seed in range(count + 1)])[1:]


def _static_peak(workspace: Workspace, name: str) -> int:
    """With every shape loaded."""
    with start_driver(sys.executable, "time_llmc.py", workspace.output(name), "static") as driver:
        for count in (_SHORT, _LONG):
            driver.reply(list(range(count, 2 * count)), 2)
        return high_water_mark(driver.process.pid)


def _prefill_rates(lengths: Sequence[int], seed: int, *drivers: Driver) -> list[list[float]]:
    generator = random.Random(seed)
    prompts = [[generator.randrange(100, 49_000) for _ in range(count)] for count in lengths]
    return [[len(prompt) / driver.reply(prompt, 1)[0] for prompt in prompts] for driver in drivers]


def _over_default(rates: np.ndarray, default: int) -> list[str]:
    """From [round, bundle]."""
    base = rates[:, default].tolist()
    return ["1" if index == default else pages.ratios(own.tolist(), base) for index, own in enumerate(rates.T)]
