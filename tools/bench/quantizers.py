"""The strongest stand-alone quantizers, AutoRound and llm-compressor: beside `--refine`, and as sources to import."""

from __future__ import annotations

import json
import shutil
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import llmc
from llmc.compiler.checkpoint import open_checkpoint
from llmc.compiler.checkpoint.quantized import IntegerTensor
from llmc.inputs.calibration_text import sample_calibration
from llmc.runtime.bundle import Bundle
from llmc.runtime.text import Tokenizer
from tools.bench import pages
from tools.bench.accuracy import OTHER_TEXTS, other_text
from tools.bench.exporting import MEMORY_HEADER, memory_row
from tools.bench.measure import Measurement, measure
from tools.bench.stored_integers import READERS
from tools.bench.workspace import DRIVERS, Workspace

_WINDOW, _REFINING_TOKENS = 512, 49_152
_PER_CHANNEL = ("-p", "A16W4", "--group-size", "channel")
_PEERS: dict[str, tuple[str, dict[str, Any]]] = {
    "AutoRound, 100 steps a layer": (
        "auto_round",
        {"group_size": -1, "sym": True, "iters": 100, "batch_size": 2, "format": "auto_round"},
    ),
    "llm-compressor, GPTQ with rotations R1, R2 and R4": (
        "llm_compressor",
        {"strategy": "channel", "symmetric": True, "rotations": ["R1", "R2", "R4"], "dtype": "float32"},
    ),
}
_BRIEFLY = {"group_size": 64, "iters": 4, "batch_size": 1, "enable_torch_compile": False}
_SOURCES: dict[str, tuple[str, dict[str, Any]]] = {
    "AutoRound, GPTQ format, negative scales": ("auto_round", {**_BRIEFLY, "sym": True, "format": "auto_gptq"}),
    "AutoRound, AWQ format, zero points": ("auto_round", {**_BRIEFLY, "sym": False, "format": "auto_awq"}),
    "llm-compressor, zero points": (
        "llm_compressor",
        {"strategy": "group", "group_size": 64, "symmetric": False, "dtype": "float16"},
    ),
}


def per_channel(workspace: Workspace) -> None:
    model, rows = workspace.model("135M"), []
    for label, flags in {"llmc `gptq`": (), "llmc `gptq --refine`": ("--refine",)}.items():
        run = workspace.export(model, "per-channel", *_PER_CHANNEL, *flags, cold=True)
        others = (workspace.score("per-channel", model, "--windows", 4, text=other_text(kind)) for kind in OTHER_TEXTS)
        rows.append(_row(label, run, [found["kl"] for found in (workspace.score("per-channel", model), *others)]))
    rows += [peer_row(workspace, label) for label in _PEERS]
    header = ["135M, 4 bits per channel", "CPU minutes", "peak MiB", "KL", *(f"KL, {kind}" for kind in OTHER_TEXTS)]
    pages.publish("per channel", pages.table(header, rows))


def peer_row(workspace: Workspace, label: str) -> list[str]:
    model = workspace.model("135M")
    folder, run = _quantize(workspace, *_PEERS[label], _REFINING_TOKENS)
    texts = [_windows(model, workspace.text, 8), *(_windows(model, other_text(kind), 4) for kind in OTHER_TEXTS)]
    ids, reference = np.concatenate(texts), AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    with torch.no_grad():
        pairs = zip(ids, _own_logits(workspace, folder, ids), strict=True)
        found = np.array([_kl(reference(torch.tensor(x)[None]).logits[0].numpy(), logits) for x, logits in pairs])
    return _row(label, run, [part.mean() for part in np.split(found, np.cumsum([len(x) for x in texts])[:-1])])


def imports(workspace: Workspace) -> None:
    ids, rows = _windows(workspace.model("135M"), workspace.text, 4), []
    for label, (tool, settings) in _SOURCES.items():
        if not (folder := _folder(workspace, tool, settings, 2048)).exists():
            _quantize(workspace, tool, settings, 2048)
        expected = _own_logits(workspace, folder, ids)
        workspace.export(folder, "imported", "-p", "A16W4", "-t", "onnx", "-t", "openvino")
        bundle, cells = Bundle.open(workspace.output("imported")), []
        packed = [x for x in open_checkpoint(folder).tensors.values() if isinstance(x, IntegerTensor)]
        integers = _sorted_rows([x.integers(0, x.shape[0]).numpy() for x in packed])
        for target, read in READERS.items():
            with llmc.load(bundle.path, target=target) as session:
                divergences = [_kl(logits, session.logits(x.tolist())) for x, logits in zip(ids, expected, strict=True)]
            same = _sorted_rows(list(read(bundle, "chunk"))) == integers
            cells += ["equal" if same else "DIFFERENT", f"{np.mean(divergences):.4f}"]
        rows.append([label, *cells])
    header = ["135M in groups of 64", *(f"{name}, {what}" for name in READERS for what in ("integers", "KL"))]
    pages.publish("imports", pages.table(header, rows))


def gpt_oss(workspace: Workspace) -> None:
    model = workspace.random_model("gpt-oss-20b", 2)
    run = workspace.export(model, "gpt-oss", "-p", "A8W4", "--calibration-tokens", 2048, cold=True)
    label, _, *memory = memory_row("gpt-oss-20b's width, 2 layers, MXFP4", run)
    pages.publish("gpt-oss", pages.table([MEMORY_HEADER[0], *MEMORY_HEADER[2:]], [[label, *memory]]))


def _row(label: str, run: Measurement, divergences: list[float]) -> list[str]:
    return [label, f"{run.cpu_seconds / 60:.1f}", f"{run.mebibytes:,.0f}", *(f"{kl:.3f}" for kl in divergences)]


def _folder(workspace: Workspace, tool: str, settings: dict[str, Any], tokens: int) -> Path:
    return workspace.output(f"{tool}-{tokens}-{settings.get('format', 'packed')}")


def _quantize(workspace: Workspace, tool: str, settings: dict[str, Any], tokens: int) -> tuple[Path, Measurement]:
    """Runs a peer on the tokens that llmc calibrates on, cut into windows of one length."""
    model, sequences = workspace.model("135M"), workspace.output(f"{tool}-{tokens}.json")
    sample = sample_calibration("general", Tokenizer(model), preformatter=None, tokens=tokens, window=_WINDOW)
    ids = np.concatenate(sample.sequences)
    sequences.write_text(json.dumps(ids[: len(ids) // _WINDOW * _WINDOW].reshape(-1, _WINDOW).tolist()))
    folder = workspace.output(_folder(workspace, tool, settings, tokens).name, fresh=True)
    script = [workspace.peer_python("quantizers"), DRIVERS / f"quantize_{tool}.py"]
    run = measure([*script, model, folder, sequences, json.dumps(settings)])
    shutil.rmtree(f"{folder}-parent", ignore_errors=True)
    return folder, run


def _windows(model: Path, text: Path, count: int) -> np.ndarray:
    ids = AutoTokenizer.from_pretrained(model).encode(text.read_text()[:60_000], add_special_tokens=False)
    return np.reshape(ids[: min(count, len(ids) // _WINDOW) * _WINDOW], (-1, _WINDOW))


def _own_logits(workspace: Workspace, folder: Path, ids: np.ndarray) -> np.ndarray:
    np.save(windows := folder / "windows.npy", ids)
    script = [workspace.peer_python("quantized-models"), DRIVERS / "quantized_logits.py"]
    measure([*script, folder, windows, folder / "logits.npy"])
    return np.load(folder / "logits.npy", mmap_mode="r")


def _kl(expected: np.ndarray, found: np.ndarray) -> float:
    p, q = (torch.tensor(np.array(logits)).log_softmax(-1) for logits in (expected, found))
    return float((p.exp() * (p - q)).sum(-1).mean())


def _sorted_rows(matrices: list[np.ndarray]) -> list[bytes]:
    """Targets stack and order matrices in their own ways, so it is the rows that are compared."""
    return sorted(row.tobytes() for matrix in matrices for row in matrix.astype(np.int8))
