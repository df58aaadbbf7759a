"""ARC-Easy and LAMBADA, scored by lm-eval through `llmc serve`."""

from __future__ import annotations

import json
import re
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tools.bench import pages
from tools.bench.accuracy import quantized_forms
from tools.bench.measure import environment, measure
from tools.bench.workspace import Workspace

_TASKS: dict[str, dict[str, Any]] = {
    "arc_easy": {
        "output_type": "multiple_choice",
        "doc_to_text": "{{query}}\nAnswer:",
        "doc_to_choice": "choices",
        "doc_to_target": "gold",
    },
    "lambada_1000": {"output_type": "loglikelihood", "doc_to_text": "context", "doc_to_target": " {{continuation}}"},
}
_COLUMNS = {
    "ARC-Easy, accuracy": ("arc_easy", "acc"),
    "by length": ("arc_easy", "acc_norm"),
    "LAMBADA, accuracy": ("lambada_1000", "acc"),
    "perplexity": ("lambada_1000", "perplexity"),
}
# lm-eval batches by length, so a question's choices share their start only if all the prompts are in one request.
_BATCH = 16_384


def by_method(workspace: Workspace, size: str) -> None:
    _write_tasks(workspace)
    model, rows = workspace.model(size), []
    for label, flags in {"FP32": ("-p", "FP32", "--no-verify"), **quantized_forms(size)}.items():
        workspace.export(model, f"tasks-{size}", "-t", "native", *flags)
        bundle = workspace.output(f"tasks-{size}")
        with _served(bundle, workspace.output("server.log")) as url:
            arguments = f"model=llmc,base_url={url}/completions,tokenizer={model},timeout=86400"
            results = evaluate(workspace, "local-completions", "--model_args", arguments, "--batch_size", _BATCH)
        rows.append([label, *(_cell(results["results"][task], metric) for task, metric in _COLUMNS.values())])
    questions, passages = (results["n-samples"][task]["effective"] for task in _TASKS)
    note = (
        f"{questions:,} questions and {passages:,} passages, with no examples in the prompt. ± is one standard error."
    )
    pages.publish(f"tasks {size}", f"{pages.table([size, *_COLUMNS], rows)}\n\n{note}")


def evaluate(workspace: Workspace, back_end: str, *flags: object) -> dict[str, Any]:
    folder = workspace.output("lm-eval-results", fresh=True)
    command = [workspace.peer_python("lm-eval"), "-m", "lm_eval", "--model", back_end, *flags]
    command += ["--tasks", ",".join(map(str, _write_tasks(workspace))), "--output_path", folder]
    limit = ["--limit", workspace.task_limit] if workspace.task_limit else []
    measure([*command, *limit], {"HF_DATASETS_CACHE": str(workspace.output("lm-eval-data"))})
    [results] = folder.rglob("results*.json")
    return json.loads(results.read_text())


def _write_tasks(workspace: Workspace) -> list[Path]:
    """Returns a task's definition for each data file. JSON is also the YAML that lm-eval reads."""
    files = []
    for name, form in _TASKS.items():
        data = (workspace.task_folder or workspace.text.parent) / f"{name}.jsonl"
        if not data.is_file():
            raise SystemExit(f"{data} does not exist. Name the folder that holds it with --task-folder.")
        source = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(data)}}, "test_split": "test"}
        metrics = [{"metric": metric} for task, metric in _COLUMNS.values() if task == name]
        files.append(workspace.output(f"{name}.yaml"))
        files[-1].write_text(json.dumps({"task": name, **source, **form, "metric_list": metrics}))
    return files


def _cell(result: dict[str, float], metric: str) -> str:
    value, error = result[f"{metric},none"], result[f"{metric}_stderr,none"]
    return f"{value:.2f} ± {error:.2f}" if metric == "perplexity" else f"{value:.1%} ± {100 * error:.1f}"


@contextmanager
def _served(bundle: Path, log: Path) -> Iterator[str]:
    command = [sys.executable, "-m", "llmc", "serve", bundle, "--port", "0", "--model-name", "llmc"]
    with log.open("w") as errors, subprocess.Popen(command, stderr=errors, env=environment()) as server:
        try:
            while not (url := re.search(r"http://\S+/v1", log.read_text())):
                if server.poll() is not None:
                    raise RuntimeError(f"The server failed:\n{log.read_text()}")
                time.sleep(0.1)
            yield url[0]
        finally:
            server.terminate()
