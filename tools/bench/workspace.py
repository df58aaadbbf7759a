"""The benchmark's folder: the peers' environments, the models, and every tool's exports."""

from __future__ import annotations

import json
import shutil
import subprocess
import sys
import venv
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tools.bench.measure import Measurement, measure

ROOT = Path(__file__).parents[2]
DRIVERS = Path(__file__).parent / "drivers"
MODELS = {size: f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M", "1.7B")}
_MIXTURES = {"granite": "ibm-granite/granite-3.1-1b-a400m-instruct"}

_SCORES: dict[object, dict[str, Any]] = {}  # several sections score the same bundle

_TORCH = "torch==2.13.0"
_PEERS = {
    "onnxruntime-genai": ["onnxruntime-genai==0.18.0", "onnx", "onnx-ir", "transformers==5.27.1"],
    "executorch": ["executorch==1.4.1", "safetensors", "transformers==5.27.1"],
    "llama.cpp": ["sentencepiece", "protobuf", "requests", "transformers==5.27.1"],  # what its converter needs
    "quantizers": ["auto-round==0.16.1", "llmcompressor==0.15.*", "compressed-tensors==0.20.1"],
    # llm-compressor needs the older compressed-tensors, and transformers loads zero points only with the newer.
    "quantized-models": ["auto-round==0.16.1", "compressed-tensors==0.21.*", "transformers==5.27.1"],
    "optimum-intel": ["optimum-intel==2.2.*", "nncf==3.4.0", "openvino==2026.4.1", "openvino-genai==2026.4.1.0"],
    "lm-eval": ["lm-eval[api]==0.4.13", "transformers==5.27.1", "onnxruntime-genai==0.18.0"],
}
_WITHOUT_TORCH = {"lm-eval"}


@dataclass(frozen=True)
class Workspace:
    folder: Path
    text: Path  # to score on
    calibration_text: Path | None
    repeats: int
    task_folder: Path | None = None  # by default, that of `text`
    task_limit: int | None = None  # how many items of each task are scored

    def peer_python(self, name: str) -> Path:
        environment = self.folder / "environments" / name
        python, stamp = environment / "bin" / "python", environment / "installed.json"
        if not stamp.exists() or json.loads(stamp.read_text()) != _PEERS[name]:
            venv.create(environment, with_pip=True, clear=True)
            pip = [str(python), "-m", "pip", "--quiet"]
            if name in _WITHOUT_TORCH:
                subprocess.run([*pip, "install", *_PEERS[name]], check=True)
            else:
                subprocess.run([*pip, "install", _TORCH], check=True)
                subprocess.run([*pip, "install", _TORCH, *_PEERS[name]], check=True)
                # The torchvision that comes along does not import beside a CPU build of torch.
                subprocess.run([*pip, "uninstall", "--yes", "torchvision"], check=True)
            stamp.write_text(json.dumps(_PEERS[name]))
        return python

    def model(self, size: str) -> Path:
        from llmc.compiler.checkpoint import open_checkpoint

        checkpoint = open_checkpoint((MODELS | _MIXTURES)[size])
        checkpoint.fetch_weights()
        return checkpoint.folder

    def random_model(self, name: str, layers: int, weights: bool = True) -> Path:
        folder = self.folder / "models" / f"{name}-{layers}{'' if weights else '-config'}"
        if not folder.exists():
            command = [sys.executable, ROOT / "tools" / "random_checkpoint.py", name, folder, "--layers", str(layers)]
            subprocess.run([*command, *([] if weights else ["--config-only"])], check=True)
        return folder

    def output(self, name: str, fresh: bool = False) -> Path:
        folder = self.folder / "exports" / name
        if fresh:
            shutil.rmtree(folder, ignore_errors=True)
        folder.parent.mkdir(parents=True, exist_ok=True)
        return folder

    def llmc(self, *arguments: object, cache: str = "cache", kill_at: float | None = None) -> Measurement:
        command = [sys.executable, "-m", "llmc", *arguments, "--json"]
        return measure(command, {"LLMC_CACHE": str(self.output(cache)), "LLMC_EMULATE_NPU": "1"}, kill_at)

    def export(self, model: Path, name: str, *flags: object, cold: bool = False) -> Measurement:
        """With `cold`, from an empty cache."""
        cache = self.output(f"{name}-cache", fresh=True).name if cold else "cache"
        try:
            return self.llmc("export", model, "-o", self.output(name), "--force", *flags, cache=cache)
        finally:
            self.output(f"{name}-cache", fresh=True)

    def score(self, name: str, model: Path, *flags: object, text: Path | None = None) -> dict[str, Any]:
        arguments = ("--model", model, "--text", text or self.text, *flags)
        key = ((self.output(name) / "manifest.json").read_text(), arguments)  # it holds every file's hash
        if key not in _SCORES:
            _SCORES[key] = self.llmc("verify", self.output(name), *arguments).result
        return _SCORES[key]

    def figures(self, name: str, score: dict[str, Any]) -> list[str]:
        """The cells under MB, KL and top-1."""
        return [f"{folder_megabytes(self.output(name)):,.1f}", f"{score['kl']:.3f}", f"{score['top1']:.0%}"]

    def report(self, name: str) -> dict[str, Any]:
        return json.loads((self.output(name) / "report.json").read_text())

    def peer_export(self, peer: str, model: Path, name: str, *more: str) -> Measurement:
        python, output = self.peer_python(peer), self.output(name, fresh=True)
        if peer == "onnxruntime-genai":
            scratch = self.output("builder-cache", fresh=True)
            builder = [python, "-m", "onnxruntime_genai.models.builder", "-c", scratch]
            return measure([*builder, "-i", model, "-o", output, "-p", "int4", "-e", "cpu", *more])
        flags = "--task text-generation-with-past --weight-format int4 --sym --ratio 1.0 --group-size 64"
        return measure([python.with_name("optimum-cli"), "export", "openvino", "-m", model, *flags.split(), output])


def folder_megabytes(folder: Path) -> float:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file()) / 1e6
