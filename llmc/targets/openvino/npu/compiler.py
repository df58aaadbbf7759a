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
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from llmc.errors import Error, UnsupportedError

VARIABLE = "LLMC_NPU_PYTHON"

# OpenVINO's own pipeline for language models sets the same. The first keeps the arithmetic inside norms in float32.
# The second makes the chip multiply by the integers of a weight that is an input, without widening it first.
PROPERTIES = {
    "NPU_COMPILATION_MODE_PARAMS": "compute-layers-with-higher-precision=Sqrt,Power,ReduceMean,Add_RMSNorm",
    "NPU_COMPILER_DYNAMIC_QUANTIZATION": "YES",
}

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
    """The compiler's process failed. The message is the rest of a sentence that starts with "It"."""


class Source(NamedTuple):
    """The files of one compile."""

    graph: str
    constants: str
    blob: str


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
                f"--soc {chip} needs Intel's NPU compiler, and {VARIABLE} is {named!r}, which is not a program. {_WAYS}"
            )
        try:
            return cls(python, _run_script(python or sys.executable, chip, PROPERTIES, (), None, _PROBE_SECONDS))
        except _ScriptError as error:
            found = f"{VARIABLE} ({named}) has none that works. It {error}\n" if named else "this Python has none. "
            raise UnsupportedError(f"--soc {chip} needs Intel's NPU compiler, and {found}{_WAYS}") from None

    def compile(self, chip: str, sources: Sequence[Source], properties: Mapping[str, str], folder: Path) -> None:
        """Compiles the sources in one process. Their paths are relative to `folder`, so they also work under Wine."""
        # A cluster's machine may keep its compiler elsewhere.
        python = _program(os.environ.get(VARIABLE, "")) or self.python or sys.executable
        for source in sources:
            (folder / source.blob).parent.mkdir(exist_ok=True)
        files = [file for source in sources for file in source]
        try:
            version = _run_script(python, chip, properties, files, folder, None)
        except _ScriptError as error:
            failed = next((source for source in sources if not (folder / source.blob).exists()), sources[-1])
            raise Error(
                f"Intel's NPU compiler could not compile {Path(failed.graph).stem}. It {error}\n"
                "Try other --shapes, or another --group-size. Finished jobs are kept."
            ) from None
        if version != self.version:
            raise Error(f"{python} has NPU compiler {version}, and the export began with {self.version}. Use one only.")


def _program(name: str) -> str | None:
    """Returns the program's absolute path, because each job runs in a folder of its own. None if it is not found."""
    found = shutil.which(os.path.expanduser(name))  # noqa: PTH111 (a Path would drop a leading "./")
    return found and str(Path(found).absolute())


def _run_script(
    python: str,
    chip: str,
    properties: Mapping[str, str],
    files: Sequence[str],
    folder: Path | None,
    seconds: float | None,
) -> str:
    """Runs compile_script.py, and returns the compiler's version."""
    command = [python, "-", chip.removeprefix("npu"), json.dumps(properties), *files]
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
