"""Progress on standard error: bars on a terminal, plain lines anywhere else."""

from __future__ import annotations

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

from llmc.compiler.progress import Advance, Progress
from llmc.units import format_duration

_SECONDS_BETWEEN_LINES = 10


def progress_display() -> Progress:
    return _Bars() if sys.stderr.isatty() else _Lines()


class _Lines(Progress):
    @contextmanager
    def task(self, name: str, total: float = 0) -> Iterator[Advance]:
        began = printed = time.monotonic()
        done = 0.0

        def advance(amount: float) -> None:
            nonlocal done, printed
            done, now = done + amount, time.monotonic()
            if 0 < done < total and now - printed >= _SECONDS_BETWEEN_LINES:
                left = format_duration((now - began) * (total - done) / done)
                print(f"{name}: {done / total:.0%}, about {left} left", file=sys.stderr, flush=True)
                printed = now

        print(f"{name} ...", file=sys.stderr, flush=True)
        yield advance


class _Bars(Progress):
    def __init__(self) -> None:
        from rich import console, progress

        self._bars = progress.Progress(
            progress.TextColumn("{task.description:<24}", markup=False),
            progress.BarColumn(),
            progress.TaskProgressColumn(),
            progress.TimeElapsedColumn(),
            progress.TextColumn("left"),
            progress.TimeRemainingColumn(),
            console=console.Console(file=sys.stderr),
            speed_estimate_period=3600,
            refresh_per_second=4,
            transient=True,
            redirect_stdout=False,
        )

    @contextmanager
    def task(self, name: str, total: float = 0) -> Iterator[Advance]:
        bars, began = self._bars, time.monotonic()
        task = bars.add_task(name, total=total or None)
        bars.start()
        try:
            yield lambda amount: bars.advance(task, amount)
        finally:
            bars.remove_task(task)
            if not bars.tasks:
                bars.stop()
        if not bars.tasks:
            print(f"{name:<24} {format_duration(time.monotonic() - began)}", file=sys.stderr)
