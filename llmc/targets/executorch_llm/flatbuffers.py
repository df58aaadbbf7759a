"""Encodes tables with the schemas and the `flatc` of ExecuTorch's wheel, without importing its compiler."""

from __future__ import annotations

import json
import subprocess
import tempfile
from collections.abc import Iterable
from importlib.metadata import distribution
from pathlib import Path
from typing import Any

from llmc.errors import Error

PROGRAM = "exir/_serialize/program.fbs"
XNNPACK_GRAPH = "backends/xnnpack/serialization/schema.fbs"


def encode(schema: str, tables: Iterable[dict[str, Any]]) -> list[bytes]:
    """Returns a flatbuffer for each table."""
    package = Path(str(distribution("executorch").locate_file("executorch")))
    with tempfile.TemporaryDirectory() as scratch:
        folder, names = Path(scratch), []
        for number, table in enumerate(tables):
            names.append(f"{number}.json")
            (folder / names[-1]).write_text(json.dumps(table), encoding="utf-8")
        command = [str(package / "data/bin/flatc"), "--binary", "-o", "out", str(package / schema), *names]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        if done.returncode:
            raise Error(f"ExecuTorch's flatc could not encode the model: {(done.stderr or done.stdout).strip()[-500:]}")
        return [file.read_bytes() for file in sorted((folder / "out").iterdir(), key=lambda file: int(file.stem))]
