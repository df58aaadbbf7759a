"""The Qualcomm targets: accuracy on the emulator, and the compiler's own figures."""

from __future__ import annotations

import shutil

from tools.bench import pages
from tools.bench.qnn_binary import declared_memory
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


def compiler_figures(workspace: Workspace) -> None:
    """Only the layer is compiled: the head would take most of the time."""
    from llmc.targets.qnn.compiler import compile_binary

    shapes = ("256t1024c", "1t1024c", "256t4096c", "1t4096c")
    flags = ("-t", "qnn", "-p", "A16W4", "--method", "rtn", "--shapes", ",".join(shapes), "--calibration-tokens", 2048)
    workspace.export(workspace.random_model("qwen3-0.6b", 1), "qualcomm-layer", *flags, "--no-verify")
    folder, rows = workspace.output("qualcomm-layer") / "qnn", []
    for shape in shapes:
        for mode in ("0", "3"):
            compile_binary({f"chunk0_{shape}.onnx": "layer.onnx"}, "layer.bin", "sm8650", folder, mode)
            found = declared_memory(folder / "layer.bin")
            sizes = (found.ddr_tensors, found.spill_fill, (folder / "layer.bin").stat().st_size)
            rows.append([f"`{shape}`", mode, *(f"{size / 1e6:.1f}" for size in sizes)])
    shutil.rmtree(workspace.output("qualcomm-layer"))
    header = ["one layer", "`--htp-finalization`", "DDR tensors, MB", "spill-fill, MB", "binary, MB"]
    pages.publish("qualcomm compiler", pages.table(header, rows))
