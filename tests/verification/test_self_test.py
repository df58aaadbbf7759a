import hashlib
import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
from click.testing import CliRunner

import llmc
from llmc.cli.main import main
from llmc.runtime.engines import onnx as onnx_engine
from llmc.runtime.self_test.probe import sketch
from llmc.runtime.self_test.run import self_test
from llmc.runtime.state.buffers import AppendBuffer
from llmc.targets.base import Checking
from llmc.targets.onnx.target import OnnxTarget
from llmc.verification import export_check
from tests.runtime.test_runtime_install import WITHOUT_COMPILER
from tests.support.families import FAMILIES, family_model
from tests.support.models import tiny_model

OPTIONS = {"precision": "A16W4", "method": "rtn", "shapes": "16t32c,1t32c", "chunks": 2}
full = pytest.mark.full


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def bundle(model, tmp_path_factory):
    return llmc.export(model, output=tmp_path_factory.mktemp("tested") / "out", targets=["onnx", "openvino"], **OPTIONS)


def command(*arguments):
    return CliRunner().invoke(main, ["verify", *map(str, arguments), "--self-test"])


def spoil(bundle, folder, name, start=0.3, stop=0.7, rehash=True):
    """Returns a copy with part of a file's bytes changed. With `rehash`, only running it can show that."""
    copy = shutil.copytree(bundle, folder / "copy")
    data = np.frombuffer((copy / name).read_bytes(), np.uint8).copy()
    data[int(start * len(data)) : int(stop * len(data))] ^= 0x11
    (copy / name).write_bytes(data)
    if rehash:
        manifest = json.loads((copy / "manifest.json").read_text())
        manifest["files"][name]["sha256"] = hashlib.sha256(data).hexdigest()
        (copy / "manifest.json").write_text(json.dumps(manifest))
    return llmc.Bundle.open(copy)


@pytest.mark.parametrize("target", ["onnx", "openvino"])
def test_it_checks_and_times_every_graph(bundle, target):
    result = llmc.verify(bundle, self_test=True, target=target, threads=1)
    graphs = sum(len(stage.graphs) for stage in bundle.manifest.targets[target].stages)
    assert result["passed"] and len(result["graphs"]) == graphs + 1
    assert all(item["error"] <= item["limit"] and item["step_seconds"] > 0 for item in result["graphs"])
    assert list(result["tokens_per_second"]) == ["16t32c", "1t32c", "flexible"]


def test_a_packed_bundle_passes_with_the_compilers_imports_blocked(bundle, tmp_path):
    packed = llmc.pack(bundle, tmp_path / "packed")
    printed = subprocess.check_output(
        [sys.executable, "-c", WITHOUT_COMPILER, "verify", packed, "--self-test"], text=True
    )
    assert "chunk1     1       1t32c" in printed and "Self-test  passed" in printed


@pytest.mark.parametrize("rehash", [True, False])
def test_it_names_a_corrupted_chunk_and_no_later_one(bundle, tmp_path, rehash):
    result = command(spoil(bundle, tmp_path, "onnx/chunk0.bin", rehash=rehash), "--json")
    assert result.exit_code == 3 and "chunk0 (layers 0 to 0, 1" in result.stderr
    assert json.loads(result.stdout)["failed"] == (["chunk0", "model"] if rehash else ["chunk0"])


def test_it_names_the_chunk_that_a_shared_weights_file_spoils(bundle, tmp_path):
    damaged = spoil(bundle, tmp_path, "openvino/model.bin", 0.55, 0.6, rehash=False)
    with pytest.raises(llmc.QualityError, match=r"failed\.\n  chunk\d .*\nDamaged: openvino/model\.bin"):
        llmc.verify(damaged, self_test=True, target="openvino")


def test_it_tells_a_wrong_kv_cache_from_wrong_arithmetic(bundle, monkeypatch):
    monkeypatch.setattr(AppendBuffer, "store", lambda *_: None)
    result = self_test(bundle, "openvino")
    assert result["failed"] == ["chunk0", "chunk1"]
    assert all("read the KV cache" in item["problem"] for item in result["graphs"] if item["problem"])


def test_a_graph_that_does_not_load_stops_no_other(bundle, monkeypatch):
    load = onnx_engine.OnnxEngine.load
    monkeypatch.setattr(
        onnx_engine.OnnxEngine,
        "load",
        lambda self, graph, device: 1 / 0 if "chunk0_1t" in graph.file else load(self, graph, device),
    )
    result = self_test(bundle)
    assert [(item["stage"], item["shape"]) for item in result["graphs"] if item["problem"]] == [("chunk0", "1t32c")]
    assert list(result["tokens_per_second"]) == ["16t32c", "flexible"]


def test_a_sketch_shows_a_change_in_any_logit():
    logits = np.random.default_rng(0).normal(size=(1, 50_000)).astype(np.float32)
    assert np.linalg.norm(sketch(logits)) == pytest.approx(np.linalg.norm(logits), rel=0.15)
    np.testing.assert_allclose(np.abs(sketch(np.eye(1000, dtype=np.float32))).sum(1), 1)


def test_the_probe_is_planned_and_the_same_from_the_cache_and_from_scratch(model, bundle, tmp_path, monkeypatch):
    options = {"targets": ["onnx", "openvino"], **OPTIONS}
    cached = llmc.export(model, output=tmp_path / "cached", **options)
    monkeypatch.setenv("LLMC_CACHE", str(tmp_path / "cache"))
    fresh = llmc.export(model, output=tmp_path / "fresh", **options)
    assert cached.report["verification"]["cached"] and not fresh.report["verification"]["cached"]
    assert cached.manifest.files == fresh.manifest.files == bundle.manifest.files
    planned = llmc.export(model, dry_run=True, **options).targets[0].other_bytes["self-test"]
    assert 0.9 * planned < bundle.manifest.files["onnx/self_test.npz"].size <= planned


def test_a_target_that_the_export_could_not_run_has_a_probe_too(model, tmp_path, monkeypatch):
    monkeypatch.setattr(OnnxTarget, "checking", lambda self: Checking(0.001, runs=False))
    monkeypatch.setattr(export_check, "runs_whole", lambda *_: False)
    bundle = llmc.export(model, output=tmp_path / "out", targets=["onnx", "onnx-genai"], **OPTIONS)
    for target, found in bundle.report["verification"]["targets"].items():
        assert not found["ran"] and llmc.verify(bundle, self_test=True, target=target)["passed"]


def test_what_it_cannot_use_is_refused(model, bundle, tmp_path):
    unverified = llmc.export(model, output=tmp_path / "out", verify=False, **OPTIONS)
    damaged = spoil(bundle, tmp_path, "onnx/self_test.npz", rehash=False)
    cases = {"--no-verify": [unverified], "no use for --max-kl": [bundle, "--max-kl", 0], "npz is damaged": [damaged]}
    for message, arguments in cases.items():
        result = command(*arguments)
        assert result.exit_code == 2 and message in result.stderr


@full
@pytest.mark.parametrize(
    ("target", "device", "options", "file"),
    [
        ("onnx", "cpu", {"precision": "A8W4"}, "chunk1.bin"),
        ("onnx", "cpu", {"precision": "FP32", "cache_precision": "int8"}, "chunk1.bin"),
        ("openvino", "npu", {}, "chunk1_1t32c.xml"),
        ("qnn", "cpu", {}, "chunk1.weights"),
        ("qnn", "npu", {"socs": ["sm8650"]}, "chunk1.weights"),
        ("qnn", "npu", {"socs": ["sm8650"], "share_weights": False}, "chunk1_1t32c.sm8650.bin"),
        ("qnn-genai", "npu", {}, "chunk1.weights"),
        ("executorch", "cpu", {"precision": "A8W4"}, "chunk1.pte"),
        ("onnx", "cpu", {"socs": ["cuda"]}, "chunk1.bin"),
        ("mediatek", "cpu", {}, "chunk1.pte"),
        ("executorch-llm", "cpu", {"precision": "A8W4"}, "model.pte"),
        ("native", "cpu", {"precision": "A8W4"}, "model.llmc"),
        ("onnx-genai", "cpu", {}, "chunk1.bin"),
        ("openvino-genai", "cpu", {}, "openvino_model.bin"),
    ],
    ids=str,
)
def test_it_passes_on_each_engine_and_emulator_until_a_file_is_corrupted(
    model, tmp_path, monkeypatch, target, device, options, file
):
    monkeypatch.setenv("LLMC_EMULATE_NPU", "1")
    bundle = llmc.export(model, output=tmp_path / "out", targets=[target], **OPTIONS | options)
    if options.get("share_weights") is False:
        bundle = llmc.pack(bundle, tmp_path / "packed")
    assert llmc.verify(bundle, self_test=True, device=device)["passed"]
    name = f"{target}/{file}"
    # Changed weights are found by running them. A changed program is not loaded, as it could crash the engine.
    rehash = not name.endswith((".xml", ".pte", ".sm8650.bin"))
    assert self_test(spoil(bundle, tmp_path, name, rehash=rehash), device=device)["failed"][0] == (
        "chunk1" if bundle.manifest.targets[target].stages else "model"
    )


@full
@pytest.mark.parametrize("family", FAMILIES)
def test_it_passes_for_each_family(family, tmp_path):
    options = OPTIONS | {"precision": "FP32", "shapes": "8t8c,16t32c,3t32c,1t32c", "targets": ["onnx", "openvino"]}
    bundle = llmc.export(family_model(tmp_path / "model", family), output=tmp_path / "out", **options)
    assert all(llmc.verify(bundle, self_test=True, target=target)["passed"] for target in options["targets"])
