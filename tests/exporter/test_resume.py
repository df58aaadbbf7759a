"""The same inputs give the same bytes, however the work was split, interrupted or cached."""

import json
import logging
import subprocess
import sys

import pytest
from safetensors.torch import load_file, save_file

import llmc
from llmc.compiler.work_cache import WorkCache
from llmc.passes.quantize.gptq import walk
from tests.support.models import reference_logits, tiny_model
from tests.support.programs import bundle_files, divergence

OPTIONS = {"shapes": "8t32c,1t32c", "calibration_tokens": 1500, "verify": False, "force": True}


class KilledError(KeyboardInterrupt):
    pass


class Exports:
    """Exports one four-layer model, and notes which layers each export calibrated."""

    def __init__(self, folder, monkeypatch):
        self.folder, self.monkeypatch = folder, monkeypatch
        self.model = tiny_model(folder / "model", num_hidden_layers=4, tie_word_embeddings=True)
        self.fitted, self.die_in = [], None
        self._fit = walk.fit_group
        monkeypatch.setattr(walk, "fit_group", self._watch)

    def _watch(self, nodes, *rest):
        if nodes[0].layer == self.die_in and "down_proj" in nodes[0].module:
            self.die_in = None
            raise KilledError
        if nodes[0].layer is not None and nodes[0].layer not in self.fitted:
            self.fitted.append(nodes[0].layer)
        self._fit(nodes, *rest)

    def __call__(self, cache="cache", **options):
        self.fitted = []
        self.monkeypatch.setenv("LLMC_CACHE", str(self.folder / cache))
        return bundle_files(llmc.export(self.model, **{"output": self.folder / "out", **OPTIONS, **options}).path)


@pytest.fixture
def export(tmp_path, monkeypatch):
    return Exports(tmp_path, monkeypatch)


def test_an_interrupted_export_goes_on_and_gives_the_same_bytes(export):
    whole = export("other cache", output=export.folder / "elsewhere", max_memory="16GiB", jobs=2)
    export.die_in = 2
    with pytest.raises(KilledError):
        export()
    assert "activations" in {entry.kind for entry in WorkCache().entries()}
    assert export() == whole
    assert export.fitted == [2, 3]
    assert "activations" not in {entry.kind for entry in WorkCache().entries()}


def test_other_shapes_chunks_and_targets_reuse_the_calibration(export):
    first = export()
    assert export() == first
    assert export.fitted == []
    export(shapes="4t1024c", chunks=3, targets="openvino", precision="A8W4")
    assert export.fitted == []


def test_a_damaged_layer_alone_is_redone(export):
    first = export()
    cache = WorkCache()
    (entry,) = (entry for entry in cache.entries() if entry.label == "layer 1")
    file = cache.path(entry.kind, entry.key) / "0.bin"
    file.write_bytes(file.read_bytes()[::-1])
    assert export() == first
    assert export.fitted == [1]


def test_whatever_determines_a_layer_is_in_its_key(export):
    export()
    export(overrides={"layers.2.mlp.up_proj": "int8"})
    assert export.fitted == [2, 3]
    export(calibration_tokens=1200)
    assert export.fitted == [0, 1, 2, 3]
    tensors = load_file(export.model / "model.safetensors")
    tensors["model.layers.0.mlp.up_proj.weight"] *= 2  # a fine-tune has the same header as its base
    save_file(tensors, export.model / "model.safetensors", {"format": "pt"})
    export()
    assert export.fitted == [0, 1, 2, 3]


def test_the_manifest_records_the_source_and_no_path(export):
    text = export.folder / "text.txt"
    text.write_text("\n".join(f"Prompt number {number} asks for something." for number in range(80)))
    manifest = export(calibration=text)["manifest.json"].decode()
    assert str(export.folder) not in manifest
    recorded = json.loads(manifest)
    assert recorded["model"]["files"].keys() == {"config.json", "model.safetensors"}
    assert recorded["recipe"]["calibration"] == {"name": "text.txt", "sha256": WorkCache().file_digest(text)}
    assert (recorded["recipe"]["method"], recorded["recipe"]["group_size"]) == ("gptq", 64)


def test_max_size_is_spent_and_kept(export):
    plain = sum(map(len, export().values()))
    export(max_size=plain + 130_000)
    bundle = llmc.Bundle.open(export.folder / "out")
    assert bundle.size <= plain + 130_000
    assert "i8" in {storage for layer in bundle.report["layers"] for storage in layer["formats"].values()}


def test_one_line_of_calibration_warns_and_is_no_worse_than_rounding(export, caplog):
    (export.folder / "line.txt").write_text("Hello there.\n")
    texts = [list(f"The {word} ran on to the mill.".encode()) for word in ("river", "old road", "horse", "story")]

    def loss(**options):
        export(calibration_tokens=None, **options)
        session = llmc.load(export.folder / "out")
        return sum(divergence(reference_logits(export.model, ids), session.logits(ids)) for ids in texts)

    with caplog.at_level(logging.WARNING, "llmc"):
        assert loss(calibration=export.folder / "line.txt") <= loss(method="rtn")
    assert "has only 1" in caplog.text


def test_two_exports_share_one_cache_at_once(export):
    command = [sys.executable, "-m", "llmc", "export", export.model, "--shapes", OPTIONS["shapes"], "--no-verify"]
    alone = export("other cache")
    export.monkeypatch.setenv("LLMC_CACHE", str(export.folder / "shared"))
    outputs = [export.folder / name for name in "ab"]
    running = [subprocess.Popen([*command, "--calibration-tokens", "1500", "-o", output]) for output in outputs]
    assert [process.wait() for process in running] == [0, 0]
    assert bundle_files(outputs[0]) == bundle_files(outputs[1]) == alone
