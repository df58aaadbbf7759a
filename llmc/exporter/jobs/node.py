"""The code that runs on a cluster's node. It needs no shared disk: files are sent and fetched in pieces."""

from __future__ import annotations

import sys
import threading
from collections.abc import Sequence
from contextlib import ExitStack

from llmc.compiler.full_disk import naming_full_disk
from llmc.compiler.package_identity import source_identity
from llmc.compiler.work_cache import WorkCache
from llmc.exporter.jobs import worker
from llmc.exporter.jobs.process import Outcome, installed_versions, run_worker
from llmc.version import __version__

PIECE_BYTES = 8 * 2**20


def software(packages: Sequence[str]) -> dict[str, str | None]:
    """Returns the versions that a node must share with the exporter to write the same bytes."""
    versions = installed_versions(packages)
    return {
        "Python": f"{sys.version_info.major}.{sys.version_info.minor}",
        "llmc": f"{__version__} (source {source_identity()[:8]})",
        # Ignore the local version (after "+"), which only separates builds such as torch for CPU and for CUDA.
        **{name: version and version.partition("+")[0] for name, version in versions.items()},
    }


class NodeJob:
    """One attempt at one job. If its process is killed, the next user of the node's work cache clears its folder."""

    def __init__(self) -> None:
        self._stack = ExitStack()
        self._stop, self._running = threading.Event(), threading.Lock()

    def open(self, packages: Sequence[str]) -> dict[str, str | None]:
        cache = self._stack.enter_context(WorkCache())
        self._disk, self._folder = cache.disk, self._stack.enter_context(cache.scratch())
        return software(packages)

    def append(self, file: str, piece: bytes) -> None:
        with naming_full_disk(self._disk):
            (self._folder / file).parent.mkdir(parents=True, exist_ok=True)
            with (self._folder / file).open("ab") as output:
                output.write(piece)

    def run(self, makes: Sequence[str], time_limit: float) -> Outcome:
        with self._running, naming_full_disk(self._disk):
            outcome = run_worker(self._folder, makes, time_limit, self._stop)
            self._disk.check_room(self._folder)
            return outcome

    def read(self, file: str, offset: int) -> bytes | None:
        """Returns the piece of an output file at `offset`, or None if the job did not write that file."""
        path = self._folder / worker.WORK / file
        if not path.is_file():
            return None
        with path.open("rb") as source:
            source.seek(offset)
            return source.read(PIECE_BYTES)

    def close(self) -> None:
        """Removes the job's folder, first stopping `run` if it is in progress."""
        self._stop.set()
        with self._running:
            self._stack.close()
