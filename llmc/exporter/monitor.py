"""Measures an export as it runs: the memory of llmc and its children, and the time of each stage."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, Self

import psutil

from llmc.compiler.progress import Advance, Progress
from llmc.runtime.benchmark import peak_memory

_INTERVAL = 0.05
_CHILDREN_EVERY = 10  # listing them costs far more than reading a size
_MOST_SAMPLES = 600


def _cpu_seconds() -> float:
    """Returns the CPU time of this process and of its children that have ended."""
    return sum(os.times()[:4])


class Monitor(Progress):
    """Passes progress on to `display`, and times each outermost task."""

    def __init__(self, display: Progress) -> None:
        self.peak = 0
        self.job_seconds: dict[str, dict[str, float]] = {}  # by target, then by job
        self.stages: list[dict[str, Any]] = []
        self._display = display
        self._high_water = peak_memory() or 0
        self._began = time.perf_counter()
        self._samples: list[tuple[float, int]] = []
        self._period = _INTERVAL
        self._open: list[dict[str, Any]] = []
        self._sampling, self._stop = threading.Lock(), threading.Event()
        self._thread = threading.Thread(target=self._watch, daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._stop.set()
        self._thread.join()

    @property
    def seconds(self) -> float:
        return time.perf_counter() - self._began

    @property
    def samples(self) -> list[tuple[float, int]]:
        """Returns the memory curve: each interval's start in seconds, and its peak bytes."""
        return [(round(seconds, 2), size) for seconds, size in self._samples]

    @contextmanager
    def task(self, name: str, total: float = 0) -> Iterator[Advance]:
        start, cpu_start = round(self.seconds, 2), _cpu_seconds()
        stage = {"name": name, "start": start, "peak_memory": psutil.Process().memory_info().rss}
        self._open.append(stage)
        try:
            with self._display.task(name, total) as advance:
                yield advance
        finally:
            self._sample()
            self._open.remove(stage)
            if not self._open:
                self.stages.append(
                    stage
                    | {"seconds": round(self.seconds - start, 2), "cpu_seconds": round(_cpu_seconds() - cpu_start, 2)}
                )

    def _watch(self) -> None:
        own = psutil.Process()
        children: list[psutil.Process] = []
        ticks = 0
        while True:
            if ticks % _CHILDREN_EVERY == 0:
                children = own.children(recursive=True)
            total, ticks = 0, ticks + 1
            for process in children:
                with suppress(psutil.Error):
                    total += process.memory_info().rss
            self._sample(total)
            if self._stop.wait(_INTERVAL):
                return

    def _sample(self, children: int = 0) -> None:
        """Records the memory in use, or the kernel's high-water mark if that rose.

        Sampling alone would miss a peak inside C code that holds the GIL.
        """
        with self._sampling:
            before, self._high_water = self._high_water, peak_memory() or 0
            missed = self._high_water if self._high_water > before else 0
            self._record(max(missed, psutil.Process().memory_info().rss + children))

    def _record(self, size: int) -> None:
        self.peak = max(self.peak, size)
        for stage in list(self._open):
            stage["peak_memory"] = max(stage["peak_memory"], size)
        samples = self._samples
        if samples and self.seconds - samples[-1][0] < self._period:
            samples[-1] = (samples[-1][0], max(samples[-1][1], size))
        else:
            samples.append((self.seconds, size))
        if len(samples) == _MOST_SAMPLES:
            pairs = zip(samples[::2], samples[1::2], strict=True)
            self._samples, self._period = [(a[0], max(a[1], b[1])) for a, b in pairs], 2 * self._period
