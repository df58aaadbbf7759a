"""Finds Intel's NPU compiler and calls it. It may be in another interpreter, even one that runs under Wine."""

from __future__ import annotations

import json
import os
import shutil
import signal
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from llmc.errors import Error, UnsupportedError

VARIABLE = "LLMC_NPU_PYTHON"

# What OpenVINO's own pipeline for language models asks for: the arithmetic inside norms stays in float32.
PROPERTIES = {"NPU_COMPILATION_MODE_PARAMS": "compute-layers-with-higher-precision=Sqrt,Power,ReduceMean,Add_RMSNorm"}

_SCRIPT = Path(__file__).with_name("compile_script.py")
_DONE = "llmc-npu: "
_PROBE_SECONDS = 600
_LOG_LINES, _LOG_COLUMNS = 10, 300
_WAYS = f"""To get one:
  - On Linux, run tools/setup_npu_compiler.py from llmc's source. It installs the compiler under Wine, and prints the
    value for {VARIABLE}.
  - Export on Windows, where the openvino package has it.
  - Set {VARIABLE} to any Python whose openvino package has it.
Or leave out --soc: the device then compiles the graphs when it loads them."""


class _ScriptError(Exception):
    """The message completes "It ..."."""


@dataclass(frozen=True)
class Compiler:
    python: str | None  # None is the interpreter that runs llmc
    version: str

    @classmethod
    def find(cls, chip: str) -> Compiler:
        named = os.environ.get(VARIABLE)
        python = _program(named) if named else None
        if named and not python:
            raise UnsupportedError(
                f"--soc {chip} needs Intel's NPU compiler, and {VARIABLE} is {named!r}, which is no program. {_WAYS}"
            )
        try:
            return cls(python, _run_script(python or sys.executable, chip, (), None, _PROBE_SECONDS))
        except _ScriptError as error:
            found = f"{VARIABLE} ({named}) has none that works. It {error}\n" if named else "this Python has none. "
            raise UnsupportedError(f"--soc {chip} needs Intel's NPU compiler, and {found}{_WAYS}") from None

    def compile(self, chip: str, folder: Path, graph: str, weights: str, blob: str) -> None:
        """File names are relative to `folder`, so they mean the same to a Windows program."""
        # A cluster's machine may keep its compiler elsewhere.
        python = _program(os.environ.get(VARIABLE, "")) or self.python or sys.executable
        try:
            version = _run_script(python, chip, (graph, weights, blob), folder, None)
        except _ScriptError as error:
            raise Error(
                f"Intel's NPU compiler could not compile {graph}. It {error}\n"
                "Try more --chunks, other --shapes, or --group-size channel. Finished jobs are kept."
            ) from None
        if version != self.version:
            raise Error(f"{python} has NPU compiler {version}, and the export began with {self.version}. Use one only.")


def _program(name: str) -> str | None:
    """As an absolute path, because each job runs in a folder of its own."""
    found = shutil.which(os.path.expanduser(name))  # noqa: PTH111 (a Path would drop a leading "./")
    return found and str(Path(found).absolute())


def _run_script(python: str, chip: str, files: Sequence[str], folder: Path | None, seconds: float | None) -> str:
    """Returns the compiler's version."""
    command = [python, "-", chip.removeprefix("npu"), json.dumps(PROPERTIES), *files]
    # Pipes, because Python does not start under Wine when its output is a file.
    pipe, lines = subprocess.PIPE, deque[str](maxlen=_LOG_LINES)
    try:
        process = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.STDOUT, cwd=folder)
    except OSError as error:
        raise _ScriptError(f"did not start: {error.strerror}.") from None
    finished = threading.Event()

    def read() -> None:
        assert process.stdout
        with process.stdout:
            for raw in process.stdout:
                if line := raw.decode(errors="replace").strip()[:_LOG_COLUMNS]:
                    lines.append(line)
                if line.startswith(_DONE):
                    finished.set()
        finished.set()

    threading.Thread(target=read, daemon=True).start()
    assert process.stdin
    try:
        with suppress(OSError), process.stdin:
            process.stdin.write(_SCRIPT.read_bytes())
        status = process.wait(seconds)
    except subprocess.TimeoutExpired:
        raise _ScriptError(f"did not answer in {seconds:g} s.") from None
    finally:
        process.kill()
    # Wine's server inherits the pipe, and holds it open for as long as any other job uses that server.
    finished.wait(5)
    log = list(lines)
    versions = [line.removeprefix(_DONE) for line in log if line.startswith(_DONE)]
    if versions and not status:
        return versions[0]
    ending = f"crashed ({signal.strsignal(-status)})" if status < 0 else f"stopped with exit status {status}"
    raise _ScriptError("\n  ".join([f"{ending}, after writing:" if log else f"{ending}.", *log]))
