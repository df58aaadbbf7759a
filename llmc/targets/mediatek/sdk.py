"""Runs `sdk_script.py` in the interpreter that has MediaTek's SDK, whose wheels are for Python 3.10 only."""

from __future__ import annotations

import gc
import hashlib
import json
import logging
import os
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from llmc.compiler.heap import release_memory
from llmc.errors import Error, InputError, UnsupportedError
from llmc.targets.executorch.values import CAST, Method, Value, reachable

VARIABLE = "LLMC_MTK_PYTHON"
SCRIPT = Path(__file__).with_name("sdk_script.py")

_RESULT_PREFIX = "llmc result: "
_CHECK_SECONDS = 300
_LOG_LINES = 12
_REMEDY = (
    f"Set {VARIABLE} to a Python 3.10 that has executorch, and mtk_converter and mtk_neuron from MediaTek's "
    "NeuroPilot Express SDK. Without --soc, the same files are written for portable kernels."
)


@dataclass(frozen=True)
class Sdk:
    python: str
    soc: str
    versions: dict[str, str]  # of that interpreter's packages. They and the script are part of a job's cache key
    script_hash: str

    @classmethod
    def find(cls, soc: str) -> Sdk:
        """Returns the SDK once its partitioner has been imported, so that a fault shows before any calibration."""
        if not (named := os.environ.get(VARIABLE)):
            raise UnsupportedError(f"Compiling for {soc} needs MediaTek's SDK. {_REMEDY}")
        if not (found := shutil.which(Path(named).expanduser())):
            raise InputError(f"{VARIABLE} is {named!r}, which is not a program. {_REMEDY}")
        python = str(Path(found).absolute())  # not resolved, because a virtual environment's interpreter is a link
        try:
            versions = _run(python, "versions", timeout=_CHECK_SECONDS)
        except (Error, OSError, subprocess.TimeoutExpired) as error:
            raise UnsupportedError(f"{python} cannot load MediaTek's backend. {_REMEDY}\n{error}") from None
        return cls(python, soc, versions, hashlib.sha256(SCRIPT.read_bytes()).hexdigest())

    def compile(self, make_methods: Callable[[], Mapping[str, Method]], path: Path) -> None:
        """Writes a `.pte` file. The methods are made here so that their weights are freed before the SDK starts."""
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            graphs = Path(scratch, "graphs.pt")
            torch.save({name: _described(method) for name, method in make_methods().items()}, graphs)
            gc.collect()
            release_memory()
            # The backend shares weights by this key among all programs in a process, those of other models too.
            with graphs.open("rb") as file:
                key = f"{path.stem}_{hashlib.file_digest(file, 'sha256').hexdigest()[:16]}"
            result = _run(self.python, "compile", str(graphs), self.soc, key, str(path.absolute()))
        if not result["delegated"]:
            raise UnsupportedError(
                f"MediaTek's partitioner took no part of {path.name}. Check that the SDK in {self.python} is one "
                "that its ExecuTorch supports."
            )
        if result["left"]:
            logging.getLogger("llmc").warning(
                "MediaTek's partitioner left these ops of %s to the CPU, so the runner must link their kernels: %s.",
                path.name,
                ", ".join(result["left"]),
            )


def _described(method: Method) -> dict[str, Any]:
    """Returns the method as plain data, which does not tie the two interpreters to one version of torch."""
    values = [*method.inputs, *(value for value in reachable(method.outputs) if value.op != "input")]
    index = {value: number for number, value in enumerate(values)}

    def argument(arg: Any) -> Any:
        if isinstance(arg, list):
            return list(map(argument, arg))
        return {"value": index[arg]} if isinstance(arg, Value) else arg

    described = [
        {
            "op": value.op,
            "shape": value.shape,
            "data": value.data,
            "args": argument(list(value.args)),
            "kwargs": {"dtype": value.dtype} if value.op == CAST else {},
        }
        for value in values
    ]
    return {"values": described, "outputs": [index[value] for value in method.outputs]}


def _run(python: str, *arguments: str, timeout: float | None = None) -> Any:
    # ExecuTorch looks for its `flatc` on the path.
    path = os.pathsep.join([str(Path(python).parent), os.environ.get("PATH", os.defpath)])
    done = subprocess.run(
        [python, str(SCRIPT), *arguments],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        env=os.environ | {"PATH": path},
        timeout=timeout,
    )
    lines = done.stdout.decode(errors="replace").splitlines()
    results = [line.removeprefix(_RESULT_PREFIX) for line in lines if line.startswith(_RESULT_PREFIX)]
    if done.returncode or not results:
        log = "".join(f"\n  {line[:300]}" for line in lines[-_LOG_LINES:])
        raise Error(f"{python} ended with status {done.returncode} and no result. The end of its log:{log}")
    return json.loads(results[-1])
