"""Runs a target's jobs."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from llmc.compiler.cache import WorkCache
from llmc.compiler.progress import Progress
from llmc.inputs.options import ExportOptions
from llmc.targets.base import Job


def run_jobs(
    name: str,
    jobs: Sequence[Job],
    folder: Path,
    options: ExportOptions,
    workers: int,
    cache: WorkCache,
    progress: Progress,
) -> None:
    folder.mkdir(exist_ok=True)
    with progress.task(f"Writing {name}", sum(job.work for job in jobs)) as advance:
        for job in jobs:
            job.run(folder)
            advance(job.work)


def jobs_memory(jobs: Sequence[Job], workers: int, options: ExportOptions) -> int:
    """The predicted peak on top of the exporter's own."""
    return max(job.memory for job in jobs)
