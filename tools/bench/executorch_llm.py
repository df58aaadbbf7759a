"""The `executorch-llm` target beside the file of ExecuTorch's own exporter, both on the stock runner."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from llmc.runtime.text import TOKENIZER_NAME, Tokenizer
from tools.bench import pages
from tools.bench.devices import executorch_exporter
from tools.bench.measure import high_water_mark, measure
from tools.bench.running import start_driver
from tools.bench.workspace import DRIVERS, Workspace

_PROMPT_TOKENS, _NEW_TOKENS = 256, 64


def beside_export_llm(workspace: Workspace) -> None:
    """It reuses the peer's file from the `executorch-export` section, since making that takes long."""
    model, python = workspace.model("135M"), workspace.peer_python("executorch")
    workspace.export(model, "executorch-llm", "-t", "executorch-llm", "-p", "A8W4")
    bundle = workspace.output("executorch-llm")
    folders = [bundle / "executorch-llm", workspace.output("export_llm")]
    if not (folders[1] / "model.pte").exists():
        executorch_exporter(workspace, model)
    scores = [measure([python, DRIVERS / "score_peer.py", model, item, workspace.text]).result for item in folders]
    prompts = _prompts(Tokenizer(bundle), workspace.text, 5 * workspace.repeats + 1)
    (prefill, decode), memory = _speeds(python, folders, bundle / TOKENIZER_NAME, prompts)
    rows = [
        _row("file, MB", [[(folder / "model.pte").stat().st_size / 1e6] for folder in folders], 1),
        _row("KL", [[score["kl"]] for score in scores], 3),
        _row("top-1, %", [[100 * score["top1"]] for score in scores], 0),
        _row("prefill, tokens/s", prefill, 1),
        _row("decode, tokens/s", decode, 1),
        _row("peak MiB", [[peak] for peak in memory], 0),
    ]
    pages.publish("executorch-llm", pages.table(["135M at A8W4", "llmc", "`export_llm`", "llmc over peer"], rows))


def _prompts(tokenizer: Tokenizer, text: Path, count: int) -> list[tuple[str, int]]:
    """Returns passages of the text, each with its number of tokens."""
    ids = tokenizer.encode(text.read_text()[:60_000], special_tokens=False)
    starts = np.linspace(0, len(ids) - _PROMPT_TOKENS, count).astype(int)
    passages = [tokenizer.decode(ids[start : start + _PROMPT_TOKENS]) for start in starts]
    return [(passage, len(tokenizer.encode(passage, special_tokens=False))) for passage in passages]


def _speeds(
    python: Path, folders: list[Path], tokenizer: Path, prompts: list[tuple[str, int]]
) -> tuple[list[list[list[float]]], list[float]]:
    """Returns tokens a second as [prefill or decode][file][round], without the first round, and each peak in MiB."""
    with (
        start_driver(python, "time_executorch_llm.py", folders[0], str(tokenizer)) as ours,
        start_driver(python, "time_executorch_llm.py", folders[1], str(tokenizer)) as theirs,
    ):
        seconds = np.array([[driver.reply(text, _NEW_TOKENS) for driver in (ours, theirs)] for text, _ in prompts])
        memory = [high_water_mark(driver.process.pid) / 2**20 for driver in (ours, theirs)]
    tokens = np.array([[[count, _NEW_TOKENS - 1]] for _, count in prompts])
    return (tokens / seconds)[1:].T.tolist(), memory


def _row(label: str, runs: list[list[float]], digits: int) -> list[str]:
    return [label, *(f"{np.median(values):,.{digits}f}" for values in runs), pages.ratios(*runs)]
