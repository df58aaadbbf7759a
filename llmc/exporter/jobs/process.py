"""Runs one worker on this machine, and turns a failure, crash or timeout into an error."""

from __future__ import annotations

import json
import logging
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterable
from concurrent.futures import CancelledError
from contextlib import suppress
from dataclasses import dataclass
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

from llmc.errors import Error
from llmc.exporter.jobs import worker

_LOG_BYTES, _LOG_LINES = 32_000, 20
_POLL_SECONDS = 0.1
KEPT = "Finished jobs are kept, so a rerun carries on from here."


@dataclass(frozen=True)
class Outcome:
    log: str  # the tail of the worker's log
    result: dict[str, Any] | None  # None if the worker died before reporting
    status: int | None  # the exit status; None after a timeout

    @property
    def succeeded(self) -> bool:
        return self.result is not None and "classes" not in self.result

    @property
    def killed(self) -> bool:
        """Returns whether SIGKILL or SIGTERM ended the worker, in which case a retry may succeed."""
        return self.result is None and self.status in (-9, -15)

    @property
    def notices(self) -> list[tuple[int, str]]:
        return self.result["notices"] if self.result else []

    def report(self, title: str, time_limit: float) -> None:
        """Passes on the worker's notices, and raises if it failed."""
        log = f"\nThe end of its log:\n{self.log}" if self.log else ""
        if self.result is None:
            raise Error(f"The {title} {self._ending(time_limit)} {KEPT}{log}")
        pass_on(self.notices)
        if self.succeeded:
            return
        for module, name in self.result["classes"]:
            kind = getattr(sys.modules.get(module), name, None)
            if isinstance(kind, type) and issubclass(kind, Error):
                # Bypass `__init__`, because a subclass may take other arguments.
                raise kind.__new__(kind, f"The {title} failed: {self.result['message']}")
        raise Error(f"The {title} failed: {self.result['classes'][0][1]}: {self.result['message']}\n{KEPT}{log}")

    def _ending(self, time_limit: float) -> str:
        if self.status is None:
            return f"passed its time limit of {time_limit:g} s. Raise --job-timeout, or use more --chunks."
        if self.killed:
            return "was killed, perhaps for lack of memory. Use fewer --jobs, or more --chunks."
        if self.status < 0:
            return f"crashed ({signal.strsignal(-self.status)})."
        return f"stopped early, with exit status {self.status}."


def pass_on(notices: Iterable[tuple[int, str]]) -> None:
    for level, notice in notices:
        logging.getLogger("llmc").log(level, "%s", notice)


def run_worker(folder: Path, makes: Iterable[str], time_limit: float, stop: threading.Event) -> Outcome:
    """Runs the job in `folder`, laid out as `worker` describes. It leaves no process behind, even if it raises."""
    (folder / worker.PATHS).write_text(json.dumps([str(Path(entry).absolute()) for entry in sys.path]))
    for file in makes:
        (folder / worker.WORK / file).parent.mkdir(parents=True, exist_ok=True)
    deadline = time.monotonic() + time_limit
    with (
        (folder / "log").open("wb") as log,
        subprocess.Popen(
            worker.command("work", folder),
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            cwd=folder / worker.WORK,  # vendors' tools leave files where they are started
            start_new_session=True,
        ) as process,
    ):
        try:
            while (status := process.poll()) is None and time.monotonic() < deadline:
                if stop.is_set():
                    raise CancelledError
                with suppress(subprocess.TimeoutExpired):
                    process.wait(_POLL_SECONDS)
        finally:
            worker.kill_family(process.pid)
    return Outcome(_tail(folder / "log"), _read(folder / worker.RESULT), status)


def _read(path: Path) -> Any:
    try:
        return json.loads(path.read_text())
    except (OSError, ValueError):
        return None


def _tail(path: Path) -> str:
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - _LOG_BYTES))
        lines = file.read().decode(errors="replace").splitlines()
    # faulthandler ends with a long list of extension modules, which would hide the crash itself.
    shown = [line[:300] for line in lines if line.strip() and not line.startswith("Extension modules:")]
    return "\n".join(f"  {line}" for line in shown[-_LOG_LINES:])


def installed_versions(packages: Iterable[str]) -> dict[str, str | None]:
    versions: dict[str, str | None] = dict.fromkeys(packages)
    for name in versions:
        with suppress(PackageNotFoundError):
            versions[name] = version(name)
    return versions
