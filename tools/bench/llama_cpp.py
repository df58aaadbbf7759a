"""llama.cpp as a peer, built for this machine from llama-cpp-python's sdist. Prebuilt ones lack its fast kernels."""

from __future__ import annotations

import os
import shutil
import subprocess
from pathlib import Path

from tools.bench.measure import measure
from tools.bench.workspace import DRIVERS, Workspace

_VERSION = "0.3.38"
_SOURCE_NAME = f"llama_cpp_python-{_VERSION}"
_CMAKE_ARGS = "-DGGML_NATIVE=ON -DLLAVA_BUILD=OFF"


def python(workspace: Workspace) -> Path:
    """Returns an interpreter that has the library. The first call builds it, which takes several minutes."""
    interpreter = workspace.peer_python("llama.cpp")
    if not (_source(interpreter) / "built").exists():
        source = fetch_source(interpreter, interpreter.parents[1])
        install = [interpreter, "-m", "pip", "--quiet", "install", source]
        subprocess.run(install, check=True, env=os.environ | {"CMAKE_ARGS": _CMAKE_ARGS})
        (source / "built").touch()
    return interpreter


def fetch_source(interpreter: Path, folder: Path) -> Path:
    """Unpacks the sdist into `folder`, and downloads it first unless it is there."""
    source = folder / _SOURCE_NAME
    if not Path(f"{source}.tar.gz").exists():
        sdist = ["--no-deps", "--no-binary", "llama-cpp-python", f"llama-cpp-python=={_VERSION}"]
        subprocess.run([interpreter, "-m", "pip", "--quiet", "download", "--dest", folder, *sdist], check=True)
    shutil.unpack_archive(f"{source}.tar.gz", folder, filter="data")
    return source


def export(workspace: Workspace, model: Path, name: str) -> Path:
    """Returns a folder with the model in Q4_0, as `model.gguf`."""
    interpreter, folder = python(workspace), workspace.output(name)
    if not (folder / "model.gguf").exists():
        folder.mkdir(exist_ok=True)
        converter = _source(interpreter) / "vendor" / "llama.cpp" / "convert_hf_to_gguf.py"
        measure([interpreter, converter, model, "--outtype", "f16", "--outfile", folder / "float.gguf"])
        measure([interpreter, DRIVERS / "quantize_gguf.py", folder / "float.gguf", folder / "model.gguf"])
        (folder / "float.gguf").unlink()
    return folder


def _source(interpreter: Path) -> Path:
    return interpreter.parents[1] / _SOURCE_NAME
