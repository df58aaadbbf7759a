"""Data-free export: time and memory beside the peers, and their growth with depth."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from statistics import median

import llmc
from tools.bench import pages
from tools.bench.measure import Measurement
from tools.bench.workspace import ROOT, Workspace

DATA_FREE = ("-p", "A8W4", "--method", "rtn", "--no-verify")
PEER_OF = {"onnx": "onnxruntime-genai", "openvino": "optimum-intel"}


def exporters(workspace: Workspace, size: str) -> dict[str, Callable[[], Measurement]]:
    """By the name of the folder that each writes."""
    model, commands = workspace.model(size), {}
    for target, peer in PEER_OF.items():
        name = f"llmc-{target}-{size}"
        commands[name] = partial(workspace.export, model, name, "-t", target, *DATA_FREE, cold=True)
        commands[f"{peer}-{size}"] = partial(workspace.peer_export, peer, model, f"{peer}-{size}")
    return commands


def export_speed(workspace: Workspace, size: str) -> None:
    commands = exporters(workspace, size)
    for peer in PEER_OF.values():
        workspace.peer_python(peer)
    for file in workspace.model(size).iterdir():  # so that the first tool does not pay for the disk
        with file.open("rb") as stream:
            while stream.read(2**24):
                pass
    rounds = [{name: command() for name, command in commands.items()} for _ in range(workspace.repeats)]
    rows, panels = [], {"Seconds": {}, "Peak memory, MiB": {}}
    for target, peer in PEER_OF.items():
        ours = [found[f"llmc-{target}-{size}"] for found in rounds]
        for label, runs in ((f"llmc -t {target}", ours), (peer, [found[f"{peer}-{size}"] for found in rounds])):
            seconds, memory = [run.seconds for run in runs], [run.mebibytes for run in runs]
            slower = "" if runs is ours else pages.ratios(seconds, [run.seconds for run in ours])
            larger = "" if runs is ours else pages.ratios(memory, [run.mebibytes for run in ours])
            rows.append([label, pages.spread(seconds), f"{max(memory):,.0f}", slower, larger])
            panels["Seconds"][label], panels["Peak memory, MiB"][label] = median(seconds), max(memory)
    header = [f"{size}, {workspace.repeats} runs", "seconds", "peak MiB", "time over llmc's", "memory over llmc's"]
    pages.publish(f"export {size}", pages.table(header, rows))
    if size == "1.7B":
        pages.bar_chart("export", "Exporting SmolLM2-1.7B to 4 bits", panels)


def memory_row(label: str, run: Measurement) -> list[object]:
    predicted = run.result["predicted_peak_memory"] / 2**20
    return [
        label,
        f"{run.seconds:,.0f}",
        f"{run.mebibytes:,.0f}",
        f"{predicted:,.0f}",
        f"{predicted / run.mebibytes:.2f}",
    ]


MEMORY_HEADER = ["random checkpoint", "seconds", "peak MiB", "predicted MiB", "predicted over measured"]


def growth(workspace: Workspace) -> None:
    flags = ("--method", "rtn", "--no-verify", "--jobs", 1, "--max-memory", "1GiB")
    cases = {
        "3B width, 4 layers": (4, "--chunks", 1),
        "3B, 28 layers in 7 chunks": (28, "--chunks", 7),
        "3B width, 40 layers": (40, "--chunks", 10),
        "3B width, 4 layers, 8192c": (4, "--chunks", 1, "--shapes", "256t8192c,1t8192c"),
        "3B, 28 layers, `-t openvino`": (28, "--chunks", 7, "-t", "openvino"),
    }
    rows = [
        memory_row(
            label, workspace.export(workspace.random_model("llama-3.2-3b", layers), "large", *flags, *more, cold=True)
        )
        for label, (layers, *more) in cases.items()
    ]
    pages.publish("growth", pages.table(MEMORY_HEADER, rows))


def checking(workspace: Workspace) -> None:
    model, flags = workspace.model("135M"), ("-p", "A8W4", "--method", "rtn")
    rows = [
        memory_row(f"`{switch}`", workspace.export(model, "checked", *flags, switch, cold=True))
        for switch in ("--no-verify", "--verify")
    ]
    pages.publish("checking", pages.table(["135M at A8W4", *MEMORY_HEADER[1:]], rows))


def mediatek_command(workspace: Workspace, name: str, layers: int, chunks: int, *more: object) -> Measurement:
    """The command line of ExecuTorch's MediaTek exporter, on a random checkpoint."""
    data = ("-d", ROOT / "examples" / "prompts.txt", "--preformatter", ROOT / "examples" / "llama3.json")
    flags = ("-p", "A16W4", "--num_chunks", chunks, *data, "-shapes", "256t1024c", "1t1024c", *more)
    return workspace.export(workspace.random_model(name, layers) / "config.json", "calibrated-large", *flags, cold=True)


def large_calibration(workspace: Workspace) -> None:
    rows = []
    for label, name, layers, chunks in (
        ("8B width, 2 layers", "llama-3.1-8b", 2, 2),
        ("3B, 28 layers", "llama-3.2-3b", 28, 7),
    ):
        rows.append(memory_row(label, mediatek_command(workspace, name, layers, chunks)))
        with llmc.load(workspace.output("calibrated-large"), static=True) as session:
            if len(list(session.generate(list(range(800)), 4, temperature=0, stop_ids=[]))) != 4:
                raise RuntimeError(f"{label}: an 800-token prompt got no reply.")
        pages.publish("large calibration", pages.table(MEMORY_HEADER, rows))
