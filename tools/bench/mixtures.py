"""Mixtures of experts and hybrids: a real mixture beside llama.cpp, a large one's memory, and a hybrid's speed."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

import numpy as np

import llmc
from tools.bench import llama_cpp, pages
from tools.bench.exporting import DATA_FREE, MEMORY_HEADER, memory_row
from tools.bench.measure import measure
from tools.bench.running import start_driver, timed_round
from tools.bench.workspace import DRIVERS, Workspace, folder_megabytes

Runner = tuple[Path | str, str, Path]  # an interpreter, a driver and its model

_HEADS = {"qwen3.5": (), "qwen3.5-head4": ("--override", "lm_head=int4")}


def granite(workspace: Workspace) -> None:
    model = workspace.model("granite")
    run = workspace.export(model, "granite", "-p", "A8W4", cold=True)
    with llmc.load(workspace.output("granite")) as session:
        question = [{"role": "user", "content": "What is the capital of France?"}]
        reply = "".join(piece.text for piece in session.generate(question, 30, temperature=0))
    if "Paris" not in reply:
        raise RuntimeError(f"Granite's reply is {reply!r}.")
    folder = llama_cpp.export(workspace, model, "llama.cpp-granite")
    score = measure([llama_cpp.python(workspace), DRIVERS / "score_peer.py", model, folder, workspace.text]).result
    rows = [
        ["llmc `gptq`", *workspace.figures("granite", workspace.score("granite", model)), *memory_row("", run)[2:4]],
        ["llama.cpp Q4_0", *workspace.figures(folder.name, score), "", ""],
    ]
    pages.publish("granite", pages.table(["Granite", "MB", "KL", "top-1", "export's peak MiB", "predicted MiB"], rows))


def granite_speed(workspace: Workspace) -> None:
    """It runs the bundle of the `granite` section, if that is there."""
    model, bundle = workspace.model("granite"), workspace.output("granite")
    if not bundle.exists():
        workspace.export(model, "granite", "-p", "A8W4")
    peer = (llama_cpp.python(workspace), "time_llama_cpp.py", llama_cpp.export(workspace, model, "llama.cpp-granite"))
    rows = _speeds(workspace, [(sys.executable, "time_llmc.py", bundle), peer])
    pages.publish("granite speed", pages.table(["Granite", "llmc", "llama.cpp", "llmc over peer"], rows))


def hybrid_speed(workspace: Workspace) -> None:
    model, python = workspace.random_model("qwen3.5-0.8b", 24), workspace.peer_python("onnxruntime-genai")
    theirs = workspace.output("builder-qwen3.5")
    if not (theirs / "genai_config.json").exists():
        measure([python, DRIVERS / "wrap_qwen3_5.py", model, wrapped := workspace.output("wrapped", fresh=True)])
        workspace.peer_export("onnxruntime-genai", wrapped, theirs.name, "--extra_options", "exclude_embeds=false")
    for name, flags in _HEADS.items():
        if not workspace.output(name).exists():
            workspace.export(model, name, *DATA_FREE, *flags)
    ours = [(sys.executable, "time_llmc.py", workspace.output(name)) for name in _HEADS]
    rows = _speeds(workspace, [*ours, (python, "time_onnx_genai.py", theirs)])
    rows.append(["MB", *(f"{folder_megabytes(x):,.0f}" for x in (*map(workspace.output, _HEADS), theirs)), "", ""])
    header = ["llmc", "with a 4-bit head", "onnxruntime-genai", "llmc over peer", "with a 4-bit head"]
    pages.publish("hybrid speed", pages.table(["Qwen3.5-0.8B's size", *header], rows))


def _speeds(workspace: Workspace, runners: Sequence[Runner]) -> list[list[str]]:
    """The peer is the last runner."""
    with ExitStack() as stack:
        drivers = [stack.enter_context(start_driver(*runner)) for runner in runners]
        rounds = np.array([timed_round(seed, *drivers) for seed in range(workspace.repeats + 3)])[1:]
    return [
        [label, *(f"{np.median(rates):,.1f}" for rates in each), *(pages.ratios(x, each[-1]) for x in each[:-1])]
        for label, each in zip(("prefill, tokens/s", "decode, tokens/s"), rounds.T.tolist(), strict=False)
    ]


def large_mixture(workspace: Workspace) -> None:
    model = workspace.random_model("qwen3-30b-a3b", 2)
    run = workspace.export(model, "large-mixture", "-p", "A8W4", "--calibration-tokens", 8192, cold=True)
    label, _, *memory = memory_row("30B-A3B width, 2 layers", run)
    pages.publish("large mixture", pages.table([MEMORY_HEADER[0], *MEMORY_HEADER[2:]], [[label, *memory]]))
