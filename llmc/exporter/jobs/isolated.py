"""Jobs that get a process of their own, and whose results are cached."""

from __future__ import annotations

import logging
import threading
from collections.abc import Sequence
from concurrent.futures import CancelledError
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Self

from llmc.compiler.cache import WorkCache, digest
from llmc.compiler.code_identity import code_identity, package_identity
from llmc.errors import Error, InputError
from llmc.exporter.jobs import worker
from llmc.exporter.jobs.files import check_made, copy, link, move
from llmc.exporter.jobs.process import installed_versions, run_worker
from llmc.exporter.jobs.shipping import Shipment, SideFiles, pack
from llmc.inputs.options import ExportOptions
from llmc.targets import find_target
from llmc.targets.base import Job

_KIND = "job"


class IsolatedJobs:
    """One target's. `run` may be called from several threads, and gives up when `stop` is set."""

    def __init__(
        self, target: str, jobs: Sequence[Job], options: ExportOptions, cache: WorkCache, stop: threading.Event
    ) -> None:
        self._target, self._time_limit, self._cache, self._stop = target, options.job_timeout, cache, stop
        self._shipments = {id(job): self._pack(job) for job in jobs if job.isolated}
        self._versions = installed_versions(["torch", "numpy", *_packages(target)])
        self._reused: list[Job] = []
        self._stack = ExitStack()

    def __enter__(self) -> Self:
        self._side_files = SideFiles(self._stack.enter_context(self._cache.scratch()), self._shipments.values())
        return self

    def __exit__(self, *exception: object) -> None:
        self._stack.close()
        if self._reused:
            counts = len(self._reused), len(self._shipments), self._target
            logging.getLogger("llmc").info("%d of %d compiled %s jobs came from the cache.", *counts)

    def run(self, job: Job, folder: Path) -> None:
        shipment = self._shipments[id(job)]
        key = digest(
            code_identity(job.run),
            shipment.labels,
            job.makes,
            {file: self._cache.file_digest(folder / file) for file in job.needs},
            package_identity("compiler", "passes", "targets", "exporter/jobs"),
            self._versions,
        )
        if self._cache.get(_KIND, key):
            self._reused.append(job)
        else:
            with self._cache.put(_KIND, key, f"{self._target} {job.name}") as entry, self._cache.scratch() as own:
                self._lay_out(job, shipment, folder, own)
                run_worker(own, self._time_limit, self._stop).report(self._title(job), self._time_limit)
                check_made(self._title(job), job.makes, own / worker.WORK)
                for file in job.makes:
                    move(own / worker.WORK / file, entry / file)
        self._side_files.release(shipment)
        for file in job.makes:  # copied, so that an edit to the bundle never reaches the cache
            copy(self._cache.path(_KIND, key) / file, folder / file)

    def _lay_out(self, job: Job, shipment: Shipment, folder: Path, own: Path) -> None:
        (own / worker.JOB).write_bytes(shipment.pickled)
        (own / worker.WORK).mkdir()
        for name, weight in shipment.weights.items():
            if self._stop.is_set():
                raise CancelledError
            link(self._side_files.path(name, weight), own / worker.WEIGHTS / name)
        for file in job.needs:
            copy(folder / file, own / worker.WORK / file)
        for file in job.makes:
            (own / worker.WORK / file).parent.mkdir(parents=True, exist_ok=True)

    def _pack(self, job: Job) -> Shipment:
        try:
            return pack(job.run)
        except Error:
            raise
        except Exception as error:
            raise Error(
                f"The {self._title(job)} cannot be sent to a worker: {error}. Its arguments must pickle."
            ) from error

    def _title(self, job: Job) -> str:
        return f"{self._target} job {job.name!r}"


def _packages(target: str) -> tuple[str, ...]:
    with suppress(InputError):
        return find_target(target).packages
    return ()
