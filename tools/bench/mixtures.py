"""Mixtures of experts: a real one's accuracy, and a large one's memory."""

from __future__ import annotations

import llmc
from tools.bench import pages
from tools.bench.exporting import MEMORY_HEADER, memory_row
from tools.bench.workspace import Workspace


def granite(workspace: Workspace) -> None:
    model = workspace.model("granite")
    run = workspace.export(model, "granite", "-p", "A8W4", cold=True)
    with llmc.load(workspace.output("granite")) as session:
        question = [{"role": "user", "content": "What is the capital of France?"}]
        reply = "".join(piece.text for piece in session.generate(question, 30, temperature=0))
    if "Paris" not in reply:
        raise RuntimeError(f"Granite's reply is {reply!r}.")
    row = ["`gptq`", *workspace.figures("granite", workspace.score("granite", model)), *memory_row("", run)[1:4]]
    pages.publish("granite", pages.table(["method", "MB", "KL", "top-1", *MEMORY_HEADER[1:4]], [row]))


def large_mixture(workspace: Workspace) -> None:
    model = workspace.random_model("qwen3-30b-a3b", 2)
    run = workspace.export(model, "large-mixture", "-p", "A8W4", "--calibration-tokens", 8192, cold=True)
    pages.publish("large mixture", pages.table(MEMORY_HEADER, [memory_row("30B-A3B width, 2 layers", run)]))
