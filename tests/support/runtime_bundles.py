"""Tiny FP32 bundles for the tests of the runtime and its commands."""

import hashlib
import json
import shutil
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from safetensors.torch import load_file, save_file

import llmc
from tests.support.models import BOS_ID, reference_greedy, reference_logits, tiny_model

TARGETS = ["onnx", "openvino"]
# Every way to run a bundle on a CPU, as keywords of llmc.load.
WAYS = {
    f"{target}-{graphs}": {"target": target, "static": graphs == "static", "threads": 1}
    for target in TARGETS
    for graphs in ("flexible", "static")
}


@dataclass(frozen=True)
class Exported:
    source: Path
    path: Path

    def assert_logits(self, session, ids):
        np.testing.assert_allclose(session.logits(ids), reference_logits(self.source, ids), atol=2e-4)

    def greedy(self, ids, count):
        """What `greedy_ids` should give."""
        return reference_greedy(self.source, ids, count, stop_ids=())

    def copy(self, folder):
        return Exported(self.source, Path(shutil.copytree(self.path, folder / "copy")))

    def edit_manifest(self, edit):
        manifest = json.loads((self.path / "manifest.json").read_text())
        edit(manifest)
        (self.path / "manifest.json").write_text(json.dumps(manifest))

    def replace_file(self, name, text):
        """Changes a text file as if the export had written it so. None removes it."""
        if text is None:
            (self.path / name).unlink()
            self.edit_manifest(lambda manifest: manifest["files"].pop(name))
            return
        (self.path / name).write_text(text)
        entry = {"size": len(text.encode()), "sha256": hashlib.sha256(text.encode()).hexdigest()}
        self.edit_manifest(lambda manifest: manifest["files"].update({name: entry}))


def export(source, folder, shapes="8t32c,1t32c", chunks=2, targets=TARGETS) -> Exported:
    options = {"targets": targets, "precision": "FP32", "shapes": shapes, "chunks": chunks, "verify": False}
    return Exported(source, Path(llmc.export(source, output=folder / "bundle", **options)))


def export_tiny(folder, model_type="llama", shapes="8t32c,1t32c", chunks=2, targets=TARGETS, **config) -> Exported:
    return export(tiny_model(folder / "source", model_type, **config), folder, shapes, chunks, targets)


def edit_weights(source, edit):
    weights = load_file(source / "model.safetensors")
    weights = {name: weight.clone() for name, weight in weights.items()}
    edit(weights)
    save_file(weights, source / "model.safetensors", metadata={"format": "pt"})


def random_ids(count, seed=0):
    return np.random.default_rng(seed).integers(BOS_ID, size=count).tolist()


def greedy_ids(session, prompt, count, **options):
    return [piece.id for piece in session.generate(prompt, count, temperature=0, stop_ids=[], **options)]
