"""Runs the template sandbox in a process of its own.

Jinja limits what a template can reach, but any filter, method or operator can take unbounded time or memory. Only the
operating system can stop all of them.
"""

from __future__ import annotations

import logging
import os
import pickle
import subprocess
import sys
import threading
import time
import weakref
from contextlib import suppress
from pathlib import Path
from typing import Any

from llmc.errors import Error

log = logging.getLogger("llmc")

MAX_MEMORY = 512 * 2**20


class SandboxProcess:
    """The sandbox's process. It starts on first use, restarts if a template kills it, and ends when collected."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None
        self._owner = os.getpid()
        self._has_interpreter = bool(sys.executable) and not getattr(sys, "frozen", False)
        if not self._has_interpreter:
            log.warning("This program cannot start Python, so chat templates run without limits on time and memory.")

    def render(self, source: str, variables: dict[str, Any], seconds: float) -> tuple[str, str, float]:
        """Returns the result of `sandbox.answer`, or the outcome `late`, and the seconds that it took."""
        if not self._has_interpreter:
            from llmc.runtime.text.sandbox import answer

            return *answer(source, variables), 0.0
        if seconds <= 0:
            return "late", "", 0.0
        if self._owner != os.getpid():  # a fork must not share its parent's pipes
            self._lock, self._process, self._owner = threading.Lock(), None, os.getpid()
        with self._lock:
            outcome = ""
            try:
                if self._process is None or self._process.poll() is not None:
                    self._start()
                began = time.monotonic()
                outcome, text = self._exchange((seconds, source, variables))
                spent = time.monotonic() - began
                if not outcome:
                    return ("late", "", spent) if spent >= seconds else ("overstepped", "it crashed Python", spent)
                return outcome, text, spent
            finally:
                # After an interruption, the next request would read this one's answer.
                if outcome in ("", "overstepped") and self._process is not None:
                    self._stop()
                    self._process = None

    def _start(self) -> None:
        command = [sys.executable, "-P", str(Path(__file__).with_name("sandbox.py")), str(MAX_MEMORY)]
        try:
            self._process = process = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path)), "MALLOC_ARENA_MAX": "1"},
                start_new_session=True,  # Ctrl-C must reach only the caller
            )
        except OSError as error:
            raise Error(f"Cannot start {sys.executable} to render the chat template: {error.strerror}.") from error
        self._stop = weakref.finalize(self, _stop, process, os.getpid())
        assert process.stdout
        for line in process.stdout:  # a site's start-up files may print
            if line.endswith(b"ready 0\n"):
                return
        raise Error(f"The process that renders chat templates did not start. Check that {command[0]} has jinja2.")

    def _exchange(self, request: tuple[float, str, dict[str, Any]]) -> tuple[str, str]:
        """Returns the outcome and its text, both empty if the process ended first. No answer is ever unpickled."""
        assert self._process and self._process.stdin and self._process.stdout
        with suppress(OSError):  # the process has exited, and its last output says why
            pickle.dump(request, self._process.stdin)
            self._process.stdin.flush()
        outcome, _, size = self._process.stdout.readline().partition(b" ")
        if not size.endswith(b"\n") or len(data := self._process.stdout.read(int(size))) < int(size):
            return "", ""
        return outcome.decode(), data.decode("utf-8", "surrogatepass")


def _stop(process: subprocess.Popen[bytes], owner: int) -> None:
    if os.getpid() == owner:
        process.kill()
        with suppress(OSError), process:  # closes the pipes, and waits
            pass
