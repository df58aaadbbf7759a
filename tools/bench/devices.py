"""The device targets: what their compilers cost, and accuracy as far as it can be run without the chips."""

from __future__ import annotations

from pathlib import Path

from tools.bench import pages
from tools.bench.exporting import DATA_FREE, MEMORY_HEADER, mediatek_command, memory_row
from tools.bench.measure import Measurement, measure
from tools.bench.workspace import DRIVERS, Workspace

_CALIBRATION = ("--calibration-tokens", 8192)
_SHORT = ("--windows", 1, "--window", 64)
_EXPORT_LLM = """
    base.model_class=smollm2 model.use_kv_cache=True model.use_sdpa_with_kv_cache=True model.dtype_override=fp32
    quantization.qmode=8da4w quantization.group_size=32 quantization.embedding_quantize='8,0'
    backend.xnnpack.enabled=True backend.xnnpack.extended_ops=True
    export.max_seq_length=1024 export.max_context_length=1024
"""


def _memory(run: Measurement) -> list[str]:
    return [f"{run.mebibytes:,.0f}", f"{run.result['predicted_peak_memory'] / 2**20:,.0f}"]


def executorch_accuracy(workspace: Workspace) -> None:
    model, rows = workspace.model("135M"), []
    workspace.export(model, "executorch", "-t", "executorch", "-t", "onnx", "-p", "A8W4", *_CALIBRATION)
    for target in ("executorch", "onnx"):
        score = workspace.score("executorch", model, "-t", target)
        rows.append([f"A8W4, `{target}`", "8 of 512", *workspace.figures("executorch", score)[1:]])
    workspace.export(model, "executorch-int16", "-t", "executorch", "-p", "A16W4", *_CALIBRATION)
    score = workspace.score("executorch-int16", model, *_SHORT)
    rows.append(["A16W4, `executorch`", "1 of 64", *workspace.figures("executorch-int16", score)[1:]])
    pages.publish("executorch", pages.table(["135M by `gptq`", "windows", "KL", "top-1"], rows))


def executorch_export(workspace: Workspace) -> None:
    model, flags = workspace.model("135M"), ("-t", "executorch", *DATA_FREE)
    runs = [workspace.export(model, "executorch-rtn", *flags, cold=True) for _ in range(workspace.repeats)]
    seconds, peer = [run.seconds for run in runs], executorch_exporter(workspace, model)
    slower = pages.ratios([peer.seconds] * len(runs), seconds)
    rows = [
        ["llmc, both shapes", pages.spread(seconds), *_memory(max(runs, key=lambda run: run.mebibytes)), ""],
        ["`export_llm`, one method, one run", f"{peer.seconds:,.1f}", f"{peer.mebibytes:,.0f}", "", slower],
    ]
    header = ["135M at A8W4", "seconds", "peak MiB", "predicted MiB", "time over llmc's"]
    pages.publish("executorch export", pages.table(header, rows))


def executorch_exporter(workspace: Workspace, model: Path) -> Measurement:
    """Converting the checkpoint to the exporter's own names is not timed."""
    python, folder = workspace.peer_python("executorch"), workspace.output("export_llm", fresh=True)
    measure([python, DRIVERS / "convert_for_executorch.py", model, folder])
    files = {"base.checkpoint": "weights.pth", "base.params": "params.json", "export.output_name": "model.pte"}
    paths = [f"{key}='{folder / name}'" for key, name in files.items()]
    paths += [f"hydra.run.dir='{folder}'"]
    return measure([python, "-m", "executorch.extension.llm.export.export_llm", *paths, *_EXPORT_LLM.split()])


def executorch_at_3b(workspace: Workspace) -> None:
    """The check that ends the export loads and runs every file."""
    run = mediatek_command(workspace, "llama-3.2-3b", 8, 2, "-t", "executorch")
    label, _, *memory = memory_row("3B width, 8 layers in 2 chunks", run)
    pages.publish("executorch 3B", pages.table([MEMORY_HEADER[0], *MEMORY_HEADER[2:]], [[label, *memory]]))


def mediatek_at_3b(workspace: Workspace) -> None:
    """Four layers to a chunk, as in the whole model's seven chunks. The last also holds the head."""
    run = mediatek_command(workspace, "llama-3.2-3b", 8, 2, "-t", "mediatek")
    label, _, *memory = memory_row("3B width, 8 layers in 2 chunks", run)
    pages.publish("mediatek 3B", pages.table([MEMORY_HEADER[0], *MEMORY_HEADER[2:]], [[label, *memory]]))
