"""Intel's NPUs: what the compiler costs, beside the last release, and accuracy in the plugin's CPU mode."""

from __future__ import annotations

import io
import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path
from typing import Any

from tools.bench import pages
from tools.bench.measure import measure
from tools.bench.workspace import ROOT, Workspace, folder_megabytes

_RELEASE = "ac87a0c"  # its blobs hold their weights
_CHIP = "npu4000"
_A16W4 = ("-p", "A16W4", "--jobs", 1)
_QUICK = ("--method", "rtn", "--no-verify")
# Runs llmc, and then prints the CPU time of its child processes, which are the compile jobs.
_TIMED = (
    "import atexit, os, runpy; atexit.register(lambda: print(sum(os.times()[2:4])));"
    "runpy.run_module('llmc', run_name='__main__')"
)


def _released_source(workspace: Workspace) -> Path:
    folder = workspace.output(_RELEASE, fresh=True)
    archive = subprocess.run(["git", "archive", _RELEASE], cwd=ROOT, check=True, capture_output=True).stdout
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(folder, filter="data")
    return folder


def _phase(report: dict[str, Any], name: str) -> dict[str, Any]:
    return next(phase for phase in report["stages"] if phase["name"].startswith(name))


def _memory(report: dict[str, Any], mebibytes: float) -> str:
    return f"{mebibytes:,.0f} ({report['predicted_peak_memory'] / 2**20:,.0f})"


def _cpu_seconds() -> float:
    """Returns the CPU time of the commands that have ended so far."""
    return os.times().children_user + os.times().children_system


def intel_npu(workspace: Workspace) -> None:
    """Each version exports from an empty cache. The present code packs and scores both bundles."""
    model, rows = workspace.model("135M"), []
    workspace.export(model, "intel-portable", "-t", "openvino", *_A16W4, *_QUICK)
    portable = folder_megabytes(workspace.output("intel-portable"))
    for label, source in (("shared functions", ROOT), ("weights in each blob", _released_source(workspace))):
        output, packed = workspace.output("intel", fresh=True), workspace.output("intel-packed", fresh=True)
        flags = ("-t", "openvino", *_A16W4, "--soc", _CHIP, "--calibration-tokens", 8192, "--no-verify")
        settings = {"PYTHONPATH": str(source), "LLMC_CACHE": str(workspace.output("intel-cache", fresh=True))}
        began = _cpu_seconds()
        run = measure([sys.executable, "-P", "-c", _TIMED, "export", model, "-o", output, *flags], settings)
        whole, compiling = _cpu_seconds() - began, float(run.output.split()[-1])
        workspace.llmc("pack", output, "-o", packed, "--soc", _CHIP)
        blobs, size = folder_megabytes(packed / "openvino" / _CHIP), folder_megabytes(packed)
        score = workspace.score("intel", model, "--device", "npu")
        sizes = (f"{blobs:.1f}", f"{size:.1f}", f"{size / portable:.2f}")
        rows.append([label, *sizes, f"{compiling:.0f}", f"{whole:.0f}", f"{score['kl']:.4f}", f"{score['top1']:.1%}"])
        print(rows[-1], flush=True)
    header = ["135M", "blobs MB", "packed MB", "times portable", "compile CPU s", "export CPU s", "KL", "top-1"]
    pages.publish("intel npu", f"{pages.table(header, rows)}\n\nThe portable bundle is {portable:.1f} MB.")


def intel_npu_at_8b(workspace: Workspace) -> None:
    model = workspace.random_model("llama-3.1-8b", 32)
    flags = ("-t", "openvino", *_A16W4, *_QUICK, "--soc", _CHIP, "--shapes", "256t2048c,1t2048c")
    began = _cpu_seconds()
    run = workspace.export(model, "intel-8B", *flags, "--max-memory", "4GiB", cold=True)
    cpu, report, output = _cpu_seconds() - began, workspace.report("intel-8B"), workspace.output("intel-8B")
    parts = (f"{_phase(report, name)['cpu_seconds'] / 60:.1f}" for name in ("Measuring", "Writing"))
    sizes = (f"{folder_megabytes(folder):,.0f}" for folder in (output / "openvino" / _CHIP, output))
    row = [f"{run.seconds / 60:.1f}", f"{cpu / 60:.1f}", *parts, _memory(report, run.mebibytes), *sizes]
    header = ["minutes", "CPU minutes", "measuring for float16", "writing and compiling", "peak MiB (predicted)"]
    pages.publish("intel npu 8B", pages.table([*header, "blobs MB", "bundle MB"], [row]))
    shutil.rmtree(model)


def genai_pipeline(workspace: Workspace) -> None:
    flags = ("-t", "openvino-genai", *_A16W4, *_QUICK, "--soc", _CHIP, "--context", 1024)
    run = workspace.export(workspace.model("135M"), "intel-genai", *flags, cold=True)
    report, folder = workspace.report("intel-genai"), workspace.output("intel-genai") / "openvino-genai"
    sizes = (f"{folder_megabytes(part):.1f}" for part in (folder / _CHIP, folder))
    row = [*sizes, f"{_phase(report, 'Writing')['cpu_seconds']:.0f}", _memory(report, run.mebibytes)]
    pages.publish("intel genai", pages.table(["blob MB", "folder MB", "compile CPU s", "peak MiB (predicted)"], [row]))
