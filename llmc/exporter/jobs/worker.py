"""The two processes of an isolated job. It is run by its path, with a job's folder:

    job.pickle  weights/   the job, as `shipping` wrote it
    work/                  what the job is given: it holds `needs`, and gets `makes`
    paths.json             the exporter's import path
    result.json  status    what the worker reported, and its exit status

The first process is a guard, which starts the worker and ends it when the exporter goes. A thread of the worker could
not do that, because a vendor's compiler may hold the interpreter's lock for as long as it hangs.
"""

from __future__ import annotations

import faulthandler
import json
import logging
import os
import pickle
import signal
import subprocess
import sys
import threading
import traceback
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

JOB, WEIGHTS, WORK, PATHS, RESULT, STATUS = "job.pickle", "weights", "work", "paths.json", "result.json", "status"


def command(role: str, folder: Path) -> list[str]:
    return [sys.executable, "-P", "-u", __file__, role, str(folder)]


def kill_family(guard: int) -> None:
    """Ends a guard's descendants, and its process group, which still holds those whose parent has gone."""
    with suppress(psutil.Error):
        for process in psutil.Process(guard).children(recursive=True):
            with suppress(psutil.Error):
                process.kill()
    if sys.platform != "win32":
        with suppress(OSError):
            os.killpg(guard, signal.SIGKILL)


def _guard(folder: Path) -> None:
    worker = subprocess.Popen(command("work", folder), stdin=subprocess.DEVNULL)
    ended = threading.Event()

    def watch_worker() -> None:
        try:
            (folder / STATUS).write_text(str(worker.wait()))
        finally:
            ended.set()

    def watch_exporter() -> None:
        os.read(0, 1)  # nothing is ever sent: this returns when the pipe's other end closes
        ended.set()

    for watch in (watch_worker, watch_exporter):
        threading.Thread(target=watch, daemon=True).start()
    ended.wait()
    kill_family(os.getpid())


class _Notices(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self.records: list[tuple[int, str]] = []

    def emit(self, record: logging.LogRecord) -> None:
        self.records.append((record.levelno, record.getMessage()))


def _work(folder: Path) -> None:
    faulthandler.enable()
    sys.path[:] = json.loads((folder / PATHS).read_text())
    notices, logger = _Notices(), logging.getLogger("llmc")
    logger.addHandler(notices)
    logger.setLevel(logging.INFO)
    logger.propagate = False

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, name: str) -> Path:
            return folder / WEIGHTS / name

    result: dict[str, Any] = {"notices": notices.records}
    try:
        with (folder / JOB).open("rb") as file:
            run = Unpickler(file).load()
        run(folder / WORK)
    except Exception as error:
        traceback.print_exc()
        result["classes"] = [(kind.__module__, kind.__name__) for kind in type(error).__mro__]
        result["message"] = str(error)
    (folder / RESULT).write_text(json.dumps(result))


if __name__ == "__main__":
    {"guard": _guard, "work": _work}[sys.argv[1]](Path(sys.argv[2]))
    os._exit(0)  # a vendor's threads and destructors can hang or crash after the work is done
