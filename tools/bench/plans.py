"""Holds each target's plan against the export that follows it: size and peak memory."""

from __future__ import annotations

from pathlib import Path

from tools.bench import pages
from tools.bench.workspace import Workspace

SIZE_TOLERANCE = 0.05
_DATA_FREE = ("--method", "rtn", "--calibration-tokens", 2048)
_PRECISIONS = (
    *((target, "A8W4") for target in ("native", "onnx", "openvino", "onnx-genai", "openvino-genai", "executorch")),
    *((target, "A16W4") for target in ("executorch", "qnn")),
)
_HEADER = ["MB", "planned over written", "peak MiB", "planned over measured"]


def every_target(workspace: Workspace) -> None:
    """A large vocabulary on one layer, where the embedding and the head are nearly all of the model."""
    model = workspace.random_model("gemma-3-1b", 1)
    cases = {
        f"`{name}`, {precision}": (model, "-t", name, "-p", precision, *_DATA_FREE) for name, precision in _PRECISIONS
    }
    cases["`onnx`, `--max-memory 1200MiB`"] = (model, *_DATA_FREE, "--max-memory", "1200MiB")
    cases["`make demo`: SmolLM2-135M by `gptq`"] = (workspace.model("135M"), "-p", "A8W4", "--calibration-tokens", 8192)
    _compare(workspace, "plans", "random Gemma 3 1B, 1 layer", cases)


def large_tables(workspace: Workspace) -> None:
    model, narrow = workspace.random_model("gemma-4-e2b", 2), ("--override", "embed_tokens_per_layer=int4")
    flags = ("-p", "A8W4", *_DATA_FREE)
    cases = {
        "`onnx`": (model, *flags),
        "`onnx`, 4-bit table": (model, *flags, *narrow),
        **{f"`{name}`, 4-bit table": (model, "-t", name, *flags, *narrow) for name in ("openvino", "executorch")},
    }
    _compare(workspace, "tables", "random Gemma 4 E2B, 2 layers", cases)


def _compare(workspace: Workspace, block: str, title: str, cases: dict[str, tuple[Path, *tuple[object, ...]]]) -> None:
    rows, broken = [], []
    for label, (model, *flags) in cases.items():
        [planned] = workspace.llmc("export", model, *flags, "--dry-run").result["targets"]
        run = workspace.export(model, "planned", *flags, cold=True)
        size, peak = (
            run.result["targets"][planned["name"]]["size"],
            max(run.mebibytes, run.result["peak_memory"] / 2**20),
        )
        sizes, peaks = planned["size"] / size, run.result["predicted_peak_memory"] / 2**20 / peak
        rows.append([label, f"{size / 1e6:,.0f}", f"{sizes:.3f}", f"{peak:,.0f}", f"{peaks:.2f}"])
        if abs(sizes - 1) > SIZE_TOLERANCE or peaks < 1:
            broken.append(label)
    pages.publish(block, pages.table([title, *_HEADER], rows))
    if broken:
        raise RuntimeError(f"The plan's size or memory does not hold for: {'; '.join(broken)}.")
