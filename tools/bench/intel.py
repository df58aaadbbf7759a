"""Intel's NPUs: what the compiler costs, and accuracy in the plugin's CPU mode."""

from __future__ import annotations

from tools.bench import pages
from tools.bench.measure import Measurement
from tools.bench.workspace import Workspace, folder_megabytes

_INTEL_CHIPS = ("npu3720", "npu4000", "npu5010")
_INTEL = ("-t", "openvino", "-p", "A16W4", "--jobs", 1, *(word for chip in _INTEL_CHIPS for word in ("--soc", chip)))
_CALIBRATION = ("--calibration-tokens", 8192)


def _memory(run: Measurement) -> list[str]:
    return [f"{run.mebibytes:,.0f}", f"{run.result['predicted_peak_memory'] / 2**20:,.0f}"]


def intel_npu(workspace: Workspace) -> None:
    model = workspace.model("135M")
    run = workspace.export(model, "intel", *_INTEL, *_CALIBRATION)
    blobs = (f"{folder_megabytes(workspace.output('intel') / 'openvino' / chip):,.0f}" for chip in _INTEL_CHIPS)
    score = workspace.score("intel", model, "--device", "npu")
    header = ["135M at A16W4", *(f"{chip} MB" for chip in _INTEL_CHIPS), "KL", "top-1", "peak MiB", "predicted MiB"]
    row = ["`gptq`", *blobs, *workspace.figures("intel", score)[1:], *_memory(run)]
    pages.publish("intel npu", pages.table(header, [row]))


def intel_npu_at_8b(workspace: Workspace) -> None:
    flags = (*_INTEL, "--method", "rtn", "--no-verify", "--shapes", "256t2048c,1t2048c")
    run = workspace.export(workspace.random_model("llama-3.1-8b", 1), "intel-8B", *flags, cold=True)
    seconds, rows = workspace.report("intel-8B")["targets"][0]["job_seconds"], []
    for chip in _INTEL_CHIPS:
        slices = [time for job, time in seconds.items() if job.startswith("head") and job.endswith(chip)]
        rows.append([chip, f"{seconds[f'chunk0 for {chip}']:.0f}", len(slices), f"{max(slices):.0f}"])
    table = pages.table(
        ["8B width", "seconds, one layer in both shapes", "head slices", "seconds, slowest slice"], rows
    )
    peak, predicted = _memory(run)
    pages.publish("intel npu 8B", f"{table}\n\nThe whole export peaked at {peak} MiB, of {predicted} MiB predicted.")
