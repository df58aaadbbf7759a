"""The Qualcomm targets: accuracy on the emulator, and the compiler's own figures."""

from __future__ import annotations

from tools.bench import pages
from tools.bench.workspace import Workspace

_CALIBRATION = ("--calibration-tokens", 8192)
_SHORT = ("--windows", 1, "--window", 64)


def accuracy(workspace: Workspace) -> None:
    model, rows = workspace.model("135M"), []
    for precision, method in (("A16W4", "gptq"), ("A16W8", "rtn")):
        flags = ("-t", "qnn", "--soc", "sm8650", "-p", precision, "--no-share-weights", "--no-verify", *_CALIBRATION)
        run = workspace.export(model, "qualcomm", *flags)
        emulated = workspace.figures("qualcomm", workspace.score("qualcomm", model, "--device", "npu", *_SHORT))
        on_cpu = workspace.figures("qualcomm", workspace.score("qualcomm", model, "--device", "cpu"))
        memory = [f"{run.mebibytes:,.0f}", f"{run.result['predicted_peak_memory'] / 2**20:,.0f}"]
        rows.append([f"{precision} `{method}`", *emulated[1:], *on_cpu[1:], *memory])
        header = ["135M", "KL, emulator", "top-1", "KL, CPU", "top-1", "peak MiB", "predicted MiB"]
        pages.publish("qualcomm", pages.table(header, rows))
