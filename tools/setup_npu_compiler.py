#!/usr/bin/env python3
"""Gives a Linux build machine Intel's NPU compiler, which ships only in OpenVINO's Windows wheel and runs under Wine.

Prints the path of a launcher:

    export LLMC_NPU_PYTHON="$(python tools/setup_npu_compiler.py)"
"""

from __future__ import annotations

import argparse
import fcntl
import os
import platform
import shlex
import shutil
import subprocess
import sys
from collections.abc import Callable, Sequence
from importlib import metadata, util
from pathlib import Path

PYTHON = "3.11"
NUMPY = "1.26.4"  # numpy 2 calls C functions that Wine lacks
TESTED_OPENVINO = "2026.4.1"
MARKER = "llmc-npu-compiler"

PROBE = """
import sys
sys.modules["openvino_telemetry"] = None
import openvino, openvino.opset13 as ops
x = ops.parameter([1, 16], openvino.Type.f32)
options = {"NPU_COMPILER_TYPE": "PLUGIN", "NPU_PLATFORM": "4000"}
openvino.Core().compile_model(openvino.Model([ops.relu(x)], [x]), "NPU", options).export_model()
"""

LAUNCHER = """#!/bin/sh
# Windows Python with OpenVINO, under Wine. Written by llmc's tools/setup_npu_compiler.py.
unset PYTHONPATH PYTHONHOME DISPLAY WAYLAND_DISPLAY
export LC_ALL=C.UTF-8 WINEARCH=win64 WINEDEBUG=-all WINEPREFIX={prefix} WINEPATH={libraries}
# Wine's services are left out, so that only its server runs beside Python. It ends with the last program.
export WINEDLLOVERRIDES='mscoree,mshtml,services.exe,winemenubuilder.exe='
exec {wine} {python} "$@"
"""


class SetupError(Exception):
    pass


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", nargs="?", type=Path, default="~/.cache/llmc-npu", help="default: %(default)s")
    parser.add_argument("--openvino", metavar="VERSION", help="default: the version that this Python has")
    arguments = parser.parse_args()
    try:
        print(set_up(arguments.folder.expanduser().resolve(), arguments.openvino or _installed_openvino()))
    except (SetupError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    return 0


def set_up(folder: Path, openvino: str) -> Path:
    """Each step leaves a stamp when it ends, so a rerun does only what is missing or out of date."""
    wine, conda = _find_programs(needs_conda=not (folder / "python.done").exists())
    if folder.exists() and any(folder.iterdir()) and not (folder / MARKER).exists():
        raise SetupError(f"{folder} holds other files. Name a new or empty folder.")
    folder.mkdir(parents=True, exist_ok=True)
    python, prefix, launcher = folder / "python", folder / "wine", folder / "npu-python"
    wheels = python / "Lib" / "npu-packages"
    script = LAUNCHER.format(
        prefix=shlex.quote(str(prefix)),
        libraries=shlex.quote("Z:" + str(python / "Library" / "bin").replace("/", "\\")),
        wine=shlex.quote(wine),
        python=shlex.quote(str(python / "python.exe")),
    )
    with (folder / MARKER).open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        wine_version = _run([wine, "--version"], WINEDEBUG="-all").strip()
        _step(f"Installing Python {PYTHON} for Windows", python, PYTHON, lambda: _install_python(conda, python))
        _step(f"Installing OpenVINO {openvino}", wheels, openvino, lambda: _install_wheels(openvino, wheels))
        _step("Preparing Wine", prefix, wine_version, lambda: _make_prefix(wine, prefix))
        state = "\n".join([script, openvino, wine_version])
        _step("Trying the compiler", launcher, state, lambda: _write_launcher(launcher, script))
    return launcher


def _installed_openvino() -> str:
    try:
        return metadata.version("openvino")
    except metadata.PackageNotFoundError:
        return TESTED_OPENVINO


def _find_programs(needs_conda: bool) -> tuple[str, str]:
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        raise SetupError("This is for Linux on x86-64. On Windows, OpenVINO has the compiler already.")
    wine = shutil.which("wine64") or shutil.which("wine") or ""
    conda = shutil.which("micromamba") or shutil.which("mamba") or shutil.which("conda") or ""
    missing = []
    if not wine:
        missing.append("wine: on Debian or Ubuntu, `sudo apt-get install --no-install-recommends wine wine64`")
    if needs_conda and not conda:
        missing.append(
            "micromamba, mamba or conda, to fetch Python for Windows: Miniforge's installer has the last two"
        )
    if needs_conda and not util.find_spec("pip"):
        missing.append(f"pip: `{sys.executable} -m ensurepip`")
    if missing:
        raise SetupError("\n  ".join(["Install these, then run this again:", *missing]))
    return wine, conda


def _step(title: str, result: Path, state: str, make: Callable[[], None]) -> None:
    stamp = result.with_name(f"{result.name}.done")
    if result.exists() and stamp.exists() and stamp.read_text() == state:
        return
    print(f"{title}...", file=sys.stderr)
    stamp.unlink(missing_ok=True)
    if result.is_dir():
        shutil.rmtree(result)
    make()
    stamp.write_text(state)


def _install_python(conda: str, python: Path) -> None:
    if not conda:
        raise SetupError(f"{python} must be installed again, which needs micromamba, mamba or conda.")
    channel = ["--override-channels", "--channel", "conda-forge"]
    _run([conda, "create", "--yes", "--prefix", python, *channel, f"python={PYTHON}"], CONDA_SUBDIR="win-64")


def _install_wheels(openvino: str, wheels: Path) -> None:
    windows = ["--platform", "win_amd64", "--python-version", PYTHON, "--only-binary", ":all:"]
    place = ["--target", str(wheels), "--no-deps", "--no-compile"]
    _run([sys.executable, "-m", "pip", "install", *windows, *place, f"openvino=={openvino}", f"numpy=={NUMPY}"])
    (wheels.parent / "site-packages").mkdir(exist_ok=True)
    (wheels.parent / "site-packages" / "npu.pth").write_text(f"../{wheels.name}\n")


def _make_prefix(wine: str, prefix: Path) -> None:
    settings = {"WINEPREFIX": str(prefix), "WINEARCH": "win64", "WINEDEBUG": "-all", "LC_ALL": "C.UTF-8"}
    # No dialogs that offer Mono or Gecko, and no entries in the user's desktop menus.
    settings |= {"WINEDLLOVERRIDES": "mscoree,mshtml,winemenubuilder.exe=", "DISPLAY": "", "WAYLAND_DISPLAY": ""}
    _run([wine, "wineboot", "--init"], **settings)
    _run([wine, "winecfg", "-v", "win10"], **settings)


def _write_launcher(launcher: Path, script: str) -> None:
    launcher.write_text(script)
    launcher.chmod(0o755)
    _run([launcher, "-c", PROBE], PYTHONDONTWRITEBYTECODE="")  # this also caches the bytecode, for quicker starts


def _run(command: Sequence[str | Path], **environment: str) -> str:
    # Pipes, because Python does not start under Wine when its output is a file.
    done = subprocess.run(
        command, stdin=subprocess.DEVNULL, capture_output=True, errors="replace", env=os.environ | environment
    )
    if done.returncode:
        ending = (done.stdout + done.stderr)[-2000:]
        raise SetupError(f"{command[0]} failed with status {done.returncode}. Its output ends:\n{ending}")
    return done.stdout


if __name__ == "__main__":
    sys.exit(main())
