"""The worker and guard processes of an isolated job. This file is run as a script, on a job's folder:

    job.pickle  weights/   the job, as `shipping` wrote it
    work/                  the job's working folder: it starts with `needs`, and receives `makes`
    paths.json             the exporter's import path
    result.json            what the worker reported

The worker first starts a guard, which kills it and its children when the exporter exits. A thread could not do that,
because a hung vendor compiler may hold the GIL.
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
import traceback
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

JOB, WEIGHTS, WORK, PATHS, RESULT = "job.pickle", "weights", "work", "paths.json", "result.json"


def command(role: str, argument: Path | int) -> list[str]:
    return [sys.executable, "-P", "-u", __file__, role, str(argument)]


def kill_family(worker: int) -> None:
    """Kills a worker, its descendants, and its process group, which includes orphaned descendants."""
    with suppress(psutil.Error):
        head = psutil.Process(worker)
        for process in (*head.children(recursive=True), head):
            if process.pid != os.getpid():
                with suppress(psutil.Error):
                    process.kill()
    if sys.platform != "win32":
        with suppress(OSError):
            os.killpg(worker, signal.SIGKILL)


def _guard(worker: int) -> None:
    os.read(0, 1)  # nothing is ever sent: this returns when the exporter's end of the pipe closes
    kill_family(worker)


class _Notices(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self.records: list[tuple[int, str]] = []

    def emit(self, record: logging.LogRecord) -> None:
        self.records.append((record.levelno, record.getMessage()))


def _work(folder: Path) -> None:
    subprocess.Popen(command("guard", os.getpid()), cwd=Path(sys.executable).parent)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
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
    if sys.argv[1] == "guard":
        _guard(int(sys.argv[2]))
    else:
        _work(Path(sys.argv[2]))
    os._exit(0)  # a vendor's threads and destructors can hang or crash after the work is done
