"""What it costs to refuse an oversized prompt, and to stop a runaway chat template."""

from __future__ import annotations

import shutil
import sys
from pathlib import Path

from tools.bench import pages
from tools.bench.measure import measure
from tools.bench.workspace import Workspace

PROMPT_BYTES = 10_000_000
TEMPLATES = {
    "a template that loops": "{% set r = range(99999) %}{% for i in r %}{% for j in r %}{% endfor %}{% endfor %}",
    "a template that doubles a string": (
        "{% set n = namespace(s='ab') %}{% for i in range(40) %}{% set n.s = n.s ~ n.s %}{% endfor %}"
    ),
}
FLAGS = ("-p", "A8W4", "--method", "rtn", "--no-verify")


def refusals(workspace: Workspace) -> None:
    model, prompt = workspace.model("135M"), workspace.output("long-prompt.txt")
    text = workspace.text.read_text("utf-8")
    prompt.write_text((text * (PROMPT_BYTES // len(text) + 1))[:PROMPT_BYTES], "utf-8")
    workspace.export(model, "refusals", *FLAGS)
    rows = [
        _row(workspace, "an answer of one token, for scale", 0, "Hello", "--max-new-tokens", 1),
        _row(workspace, "a 10 MB prompt", 2, "--prompt-file", prompt),
        _row(workspace, "the same with `--raw`", 2, "--prompt-file", prompt, "--raw"),
    ]
    for name, template in TEMPLATES.items():
        source = Path(shutil.copytree(model, workspace.output("refusals-source", fresh=True)))
        (source / "chat_template.jinja").write_text(template)
        workspace.export(source, "refusals", *FLAGS)
        rows.append(_row(workspace, name, 2, "Hello"))
    pages.publish("refusals", pages.table(["135M, `llmc run` with", "seconds", "peak MiB"], rows))


def _row(workspace: Workspace, name: str, status: int, *arguments: object) -> list[str]:
    command = [sys.executable, "-m", "llmc", "run", workspace.output("refusals"), *arguments]
    runs = [measure(command, status=status) for _ in range(workspace.repeats)]
    return [name, pages.spread([run.seconds for run in runs]), f"{max(run.mebibytes for run in runs):,.0f}"]
