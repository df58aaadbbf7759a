"""Starts each job once the files that it needs exist."""

from __future__ import annotations

import logging
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING

from llmc.compiler.full_disk import WrittenFolder
from llmc.errors import Error
from llmc.exporter.jobs.files import check_made, link, move
from llmc.exporter.jobs.slots import Slots
from llmc.units import MIB

if TYPE_CHECKING:
    from llmc.compiler.progress import Advance, Progress
    from llmc.compiler.work_cache import WorkCache
    from llmc.inputs.options import ExportOptions
    from llmc.targets.base import Job

_WORKER_OVERHEAD = 32 * MIB  # the guard process, and the tiles that the exporter writes out for the worker
_RAY_CLIENT = 128 * MIB  # Ray's libraries, and file pieces in transit


def run_jobs(
    name: str,
    jobs: Sequence[Job],
    folder: Path,
    options: ExportOptions,
    workers: int,
    cache: WorkCache,
    progress: Progress,
    disk: WrittenFolder | None = None,
) -> dict[str, float]:
    """Runs the jobs into `folder`, and returns each one's seconds. The first failure stops the others.

    `disk` names `folder` in the error for a full disk.
    """
    _check_order(name, jobs)
    folder.mkdir(exist_ok=True)
    slots, seconds = Slots(workers), dict.fromkeys((job.name for job in jobs), 0.0)
    with ExitStack() as stack:
        advance = stack.enter_context(progress.task(f"Writing {name}", sum(job.work for job in jobs)))
        isolated = None
        if any(job.isolated for job in jobs):
            from llmc.exporter.jobs.isolated import IsolatedJobs

            isolated = stack.enter_context(IsolatedJobs(name, jobs, options, cache, slots))
        elif options.ray:
            logging.getLogger("llmc").info("Target %s has no compiler to run, so it is written on this machine.", name)

        def run(job: Job) -> None:
            began = time.perf_counter()
            if isolated and job.isolated:
                isolated.run(job, folder)
            else:
                with slots.taken():
                    _run_here(f"{name} job {job.name!r}", job, folder, disk or WrittenFolder(folder, "-o"))
            seconds[job.name] = round(time.perf_counter() - began, 2)

        at_once = isolated.at_once if isolated else workers
        if at_once == 1:
            for job in jobs:
                run(job)
                advance(job.work)
        else:
            _run_on_threads(jobs, run, at_once, advance, slots.stop)
    return seconds


def jobs_memory(jobs: Sequence[Job], workers: int, options: ExportOptions) -> int:
    """Returns the jobs' predicted peak memory, on top of the exporter's own."""

    def peak(job: Job) -> int:
        if not job.isolated:
            return job.memory
        return _WORKER_OVERHEAD + (0 if options.ray else job.memory)

    return sum(sorted(map(peak, jobs), reverse=True)[:workers]) + (_RAY_CLIENT if options.ray else 0)


def _check_order(target: str, jobs: Sequence[Job]) -> None:
    made: set[str] = set()
    for job in jobs:
        for file in job.needs:
            if file not in made:
                raise Error(f"The {target} job {job.name!r} needs {file}, which no earlier job makes.")
        for file in job.makes:
            if file in made:
                raise Error(f"The {target} job {job.name!r} makes {file}, which an earlier job makes too.")
            if Path(file).anchor or ".." in Path(file).parts:
                raise Error(f"The {target} job {job.name!r} makes {file}, which is outside the target's folder.")
            made.add(file)


def _run_here(title: str, job: Job, folder: Path, disk: WrittenFolder) -> None:
    with tempfile.TemporaryDirectory(dir=folder, prefix=".job") as name, disk.writing(Path(name)):
        own = Path(name)
        for file in job.needs:
            link(folder / file, own / file)
        for file in job.makes:
            (own / file).parent.mkdir(parents=True, exist_ok=True)
        job.run(own)
        check_made(title, job.makes, own)
        for file in job.makes:
            move(own / file, folder / file)


def _run_on_threads(
    jobs: Sequence[Job], run: Callable[[Job], None], workers: int, advance: Advance, stop: threading.Event
) -> None:
    waiting = dict(enumerate(jobs))
    running: dict[Future[None], Job] = {}
    made: set[str] = set()
    with ThreadPoolExecutor(workers) as pool:
        try:
            while waiting or running:
                for number, job in list(waiting.items()):
                    if len(running) < workers and made.issuperset(job.needs):
                        running[pool.submit(run, job)] = waiting.pop(number)
                for future in wait(running, return_when=FIRST_COMPLETED).done:
                    future.result()
                    job = running.pop(future)
                    made.update(job.makes)
                    advance(job.work)
        finally:
            stop.set()
