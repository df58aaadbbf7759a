"""Jobs that get a process of their own, and whose results are cached."""

from __future__ import annotations

import json
import logging
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Self

from llmc.compiler.code_identity import code_identity
from llmc.compiler.work_cache import WorkCache, digest
from llmc.errors import Error
from llmc.exporter.jobs import worker
from llmc.exporter.jobs.cluster import Cluster
from llmc.exporter.jobs.connection import connected
from llmc.exporter.jobs.files import check_made, copy, link, move
from llmc.exporter.jobs.process import Outcome, installed_versions, pass_on, run_worker
from llmc.exporter.jobs.shipping import Shipment, SideFiles, pack
from llmc.exporter.jobs.slots import Slots
from llmc.inputs.options import ExportOptions
from llmc.targets import target_packages
from llmc.targets.base import Job

_KIND = "job"
_NOTICES = ".notices.json"  # the job's warnings, which also hold for files that come from the cache


class IsolatedJobs:
    """Runs one target's isolated jobs. Up to `at_once` threads may call `run`, which aborts once `slots` stop."""

    def __init__(
        self, target: str, jobs: Sequence[Job], options: ExportOptions, cache: WorkCache, slots: Slots
    ) -> None:
        self._target, self._options, self._cache, self._slots = target, options, cache, slots
        self._shipments = {id(job): self._pack(job) for job in jobs if job.isolated}
        self._packages = target_packages(target)
        self._versions = installed_versions(["torch", "numpy", *self._packages])
        self._reused: list[Job] = []
        self._cluster: Cluster | None = None
        self.at_once = slots.count

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            self._side_files = SideFiles(stack.enter_context(self._cache.scratch()), self._shipments.values())
            if self._options.ray:
                ray = stack.enter_context(connected(self._options.ray))
                self._cluster = Cluster(ray, self._packages, self._options.job_timeout, self._slots.stop)
                self.at_once = self._options.jobs or max(self._cluster.cores, self.at_once)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        self._stack.close()
        if self._reused:
            counts = len(self._reused), len(self._shipments), self._target
            logging.getLogger("llmc").info("%d of %d compiled %s jobs came from the cache.", *counts)

    def run(self, job: Job, folder: Path) -> None:
        shipment = self._shipments[id(job)]
        key = digest(
            code_identity(job.run, outside=False),
            shipment.labels,
            job.makes,
            {file: self._cache.file_digest(folder / file) for file in job.needs},
            self._versions,
        )
        if self._cache.get(_KIND, key):
            self._reused.append(job)
            pass_on(json.loads((self._cache.path(_KIND, key) / _NOTICES).read_text()))
        else:
            with self._cache.put(_KIND, key, f"{self._target} {job.name}") as entry, self._cache.scratch() as own:
                outcome = self._work(job, shipment, folder, own)
                # On a full disk a vendor's tool may crash, or cut its files short and report success.
                self._cache.disk.check_room(own)
                outcome.report(self._title(job), self._options.job_timeout)
                check_made(self._title(job), job.makes, own / worker.WORK)
                for file in job.makes:
                    move(own / worker.WORK / file, entry / file)
                (entry / _NOTICES).write_text(json.dumps(outcome.notices))
        self._side_files.release(shipment)
        for file in job.makes:  # copied, so that an edit to the bundle never reaches the cache
            copy(self._cache.path(_KIND, key) / file, folder / file)

    def _work(self, job: Job, shipment: Shipment, folder: Path, own: Path) -> Outcome:
        with self._slots.taken():
            self._lay_out(job, shipment, folder, own)
            if self._cluster is None:
                return run_worker(own, job.makes, self._options.job_timeout, self._slots.stop)
        return self._cluster.run(self._title(job), job, own)

    def _lay_out(self, job: Job, shipment: Shipment, folder: Path, own: Path) -> None:
        (own / worker.JOB).write_bytes(shipment.pickled)
        (own / worker.WORK).mkdir()
        for name, weight in shipment.weights.items():
            self._slots.check()
            link(self._side_files.path(name, weight), own / worker.WEIGHTS / name)
        for file in job.needs:
            copy(folder / file, own / worker.WORK / file)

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
