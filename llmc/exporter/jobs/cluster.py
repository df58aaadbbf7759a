"""Runs isolated jobs on a Ray cluster."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Sequence
from concurrent.futures import CancelledError
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from llmc.compiler.full_disk import FullDiskError
from llmc.errors import Error, InputError
from llmc.exporter.jobs import worker
from llmc.exporter.jobs.connection import connected
from llmc.exporter.jobs.node import PIECE_BYTES, NodeJob, software
from llmc.exporter.jobs.process import KEPT, Outcome
from llmc.targets import target_packages
from llmc.units import format_size

if TYPE_CHECKING:
    from llmc.inputs.options import ExportOptions
    from llmc.targets.base import Job

_TRIES = 3
_TRANSFERS = 2  # concurrent transfers, limited because each holds a few pieces in the exporter's memory
_POLL_SECONDS = 0.2
_SURVEY_SECONDS = 120
_CLOSE_SECONDS = 5

_logger = logging.getLogger("llmc")


def check_cluster(options: ExportOptions) -> None:
    """Raises if the cluster is unreachable, or if a node's software differs from this machine's."""
    if options.ray is None:
        return
    packages = [package for target in options.targets for package in target_packages(target)]
    with connected(options.ray) as ray:
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        survey = ray.remote(num_cpus=0, max_retries=0)(software)
        answers = [
            (node, survey.options(scheduling_strategy=NodeAffinitySchedulingStrategy(node["NodeID"], False)))
            for node in _working_nodes(ray)
        ]
        for node, answer in [(node, task.remote(packages)) for node, task in answers]:
            title = f"Ray node {node['NodeManagerAddress']}"
            try:
                _compare(title, ray.get(answer, timeout=_SURVEY_SECONDS), packages)
            except ray.exceptions.RayTaskError as error:
                raise InputError(
                    f"{title} cannot run llmc: {_last_line(error)}. Install there the same llmc and extras as here."
                ) from error
            except ray.exceptions.RayError as error:  # a node that has only just died still counts as alive
                _logger.warning("%s did not answer: %s", title, _last_line(error))


def _working_nodes(ray: ModuleType) -> list[dict[str, Any]]:
    return [node for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU", 0) >= 1]


def _compare(title: str, theirs: dict[str, str | None], packages: Sequence[str]) -> None:
    differences = [
        f"{name} is {theirs.get(name) or 'missing'} there and {version or 'missing'} here"
        for name, version in software(packages).items()
        if theirs.get(name) != version
    ]
    if differences:
        raise InputError(f"{title} has other software: {'; '.join(differences)}. Install the same versions on both.")


def _last_line(error: Exception) -> str:
    return (str(error).strip().splitlines() or [type(error).__name__])[-1].rstrip(".")


class Cluster:
    """Runs jobs on Ray. Each attempt is an actor that holds the job's files on its node and runs the usual worker."""

    def __init__(self, ray: ModuleType, packages: Sequence[str], time_limit: float, stop: threading.Event) -> None:
        self._ray, self._packages, self._time_limit, self._stop = ray, packages, time_limit, stop
        self._actors = ray.remote(num_cpus=1, max_concurrency=2)(NodeJob)
        self._transfers = threading.Semaphore(_TRANSFERS)

    @property
    def cores(self) -> int:
        return int(sum(node["Resources"]["CPU"] for node in _working_nodes(self._ray)))

    def run(self, title: str, job: Job, folder: Path) -> Outcome:
        """Runs a job like `run_worker`, copying `folder` to a node and the job's `makes` back."""
        files = [path for path in sorted(folder.rglob("*")) if path.is_file()]
        for tried in range(1, _TRIES + 1):
            actor = self._actors.options(memory=job.memory or None).remote()
            try:
                outcome = self._try(actor, title, job, folder, files)
                if not outcome.killed or tried == _TRIES:
                    return outcome
            except self._ray.exceptions.RayError as error:
                if isinstance(cause := getattr(error, "cause", None), FullDiskError):
                    raise FullDiskError(f"The {title} failed on its Ray node: {cause}") from error
                if isinstance(error, self._ray.exceptions.RayTaskError):
                    raise Error(f"The {title} failed on its Ray node: {_last_line(error)}. {KEPT}") from error
                if tried == _TRIES:
                    raise Error(f"The {title} lost its worker {tried} times: {_last_line(error)}. {KEPT}") from error
            finally:
                # Killing the actor alone would orphan a compiler that has left the worker's process group.
                self._ray.wait([actor.close.remote()], timeout=_CLOSE_SECONDS)
                self._ray.kill(actor)
            _logger.warning("The %s lost its worker or its Ray node. Trying again.", title)
        raise AssertionError("the last try returns or raises")

    def _try(self, actor: Any, title: str, job: Job, folder: Path, files: Sequence[Path]) -> Outcome:
        opened = actor.open.remote(self._packages)
        self._wait_for_a_node(opened, title, job)
        _compare(f"The Ray node that took the {title}", self._get(opened), self._packages)
        with self._transfers:
            for path in files:
                self._send(actor, path, path.relative_to(folder).as_posix())
        outcome: Outcome = self._get(actor.run.remote(job.makes, self._time_limit))
        if outcome.succeeded:
            with self._transfers:
                for file in job.makes:
                    self._fetch(actor, file, folder / worker.WORK / file)
        return outcome

    def _wait_for_a_node(self, opened: Any, title: str, job: Job) -> None:
        """Waits for the actor to start: indefinitely on a busy cluster, or up to the time limit if no node fits."""
        deadline = None
        while not self._is_ready(opened):
            if any(node["Resources"].get("memory", 0) >= job.memory for node in _working_nodes(self._ray)):
                deadline = None
                continue
            lack = f"No Ray node has a core and {format_size(job.memory)} of memory for the {title}"
            if deadline is None:
                _logger.warning("%s. Waiting for one to join.", lack)
                deadline = time.monotonic() + self._time_limit
            if time.monotonic() > deadline:
                raise Error(f"{lack}. Add a larger node, or use more --chunks. {KEPT}")

    def _send(self, actor: Any, path: Path, name: str) -> None:
        with path.open("rb") as source:
            for _ in range(0, path.stat().st_size or 1, PIECE_BYTES):
                self._get(actor.append.remote(name, source.read(PIECE_BYTES)))

    def _fetch(self, actor: Any, name: str, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("wb") as output:
            while piece := self._get(actor.read.remote(name, output.tell())):
                output.write(piece)
        if piece is None:
            path.unlink()

    def _is_ready(self, reference: Any) -> bool:
        if self._stop.is_set():
            raise CancelledError
        return bool(self._ray.wait([reference], timeout=_POLL_SECONDS)[0])

    def _get(self, reference: Any) -> Any:
        while not self._is_ready(reference):
            pass
        return self._ray.get(reference)
