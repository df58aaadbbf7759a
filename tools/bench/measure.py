"""Times a command from outside, with the peak of the summed resident size of it and its children."""

from __future__ import annotations

import json
import os
import subprocess
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import psutil

_INTERVAL = 0.02
# The peers get no network and send no telemetry, and every tool may keep its bytecode.
_SETTINGS = {"HF_HUB_OFFLINE": "1", "ORT_DISABLE_TELEMETRY": "1", "CI": "true"}
_DROPPED = ("PYTHONDONTWRITEBYTECODE", "OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")


@dataclass(frozen=True)
class Measurement:
    seconds: float
    mebibytes: float
    output: str
    cpu_seconds: float

    @property
    def result(self) -> dict[str, Any]:
        return json.loads(self.output)


def environment(extra: Mapping[str, str] | None = None) -> dict[str, str]:
    return {**{name: value for name, value in os.environ.items() if name not in _DROPPED}, **_SETTINGS, **(extra or {})}


def measure(
    command: Sequence[object], extra: Mapping[str, str] | None = None, kill_at: float | None = None, status: int = 0
) -> Measurement:
    """With `kill_at`, the command gets SIGKILL after that many seconds. Otherwise it must exit with `status`."""
    words = [str(word) for word in command]
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        began, cpu_before = time.perf_counter(), _children_cpu()
        process = subprocess.Popen(words, stdout=output, stderr=errors, env=environment(extra))
        family, peak, ticks = [psutil.Process(process.pid)], 0, 0
        while process.poll() is None:
            if (ticks := ticks + 1) % 10 == 0:
                with suppress(psutil.Error):
                    family[1:] = family[0].children(recursive=True)
            peak = max(peak, sum(map(_resident, family)), high_water_mark(process.pid))
            if kill_at and time.perf_counter() - began > kill_at:
                process.kill()
            time.sleep(_INTERVAL)
        seconds = time.perf_counter() - began
        output.seek(0)
        errors.seek(0)
        if process.returncode != status and not kill_at:
            raise RuntimeError(f"{' '.join(words)} failed:\n{errors.read()[-3000:]}")
        return Measurement(seconds, peak / 2**20, output.read(), _children_cpu() - cpu_before)


def _children_cpu() -> float:
    times = os.times()
    return times.children_user + times.children_system


def _resident(process: psutil.Process) -> int:
    try:
        return process.memory_info().rss
    except psutil.Error:
        return 0


def high_water_mark(pid: int) -> int:
    """Linux's own record of one process's peak, which misses nothing between two samples."""
    with suppress(OSError), open(f"/proc/{pid}/status") as status:  # noqa: PTH123
        return next((int(line.split()[1]) * 1024 for line in status if line.startswith("VmHWM")), 0)
    return 0
