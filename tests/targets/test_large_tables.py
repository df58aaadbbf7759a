from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file

import llmc
from llmc.compiler.weights import ArrayWeight, Grid, HalfWeight, RoundedWeight, Weight
from llmc.runtime.engines.tables import HostTable
from llmc.units import GIB
from tests.support.models import reference_logits, tiny_model, tiny_tokenizer
from tests.support.programs import divergence, random_ids
from tools.model_table import save_tiny_model
from tools.random_checkpoint import CONFIGS, write_config

SMALL = {"method": "rtn", "shapes": "8t32c,1t32c", "calibration_tokens": 1024}
NARROW_TABLE = {"embed_tokens_per_layer": "int4"}


@pytest.fixture(scope="module")
def gemma4(tmp_path_factory):
    """Its image and audio tokens read the padding token's row. Gives the folder, ids with those tokens, and logits."""
    folder = tmp_path_factory.mktemp("gemma4")
    ids, logits = save_tiny_model("gemma4", folder)
    tiny_tokenizer().save_pretrained(folder)
    return folder, ids, logits


@pytest.fixture(scope="module")
def e2b(tmp_path_factory):
    folder = tmp_path_factory.mktemp("e2b")
    write_config(folder, {"model_type": "gemma4", "text_config": CONFIGS["gemma-4-e2b"], "tie_word_embeddings": True})
    return folder


@pytest.mark.parametrize(("target", "most"), [("onnx", 1.55), pytest.param("executorch", 1.7, marks=pytest.mark.full)])
def test_gemma_4_e2b_plans_a_small_bundle_in_little_memory(e2b, target, most):
    """ExecuTorch's compiler runs in a worker, which holds the token embedding whole."""
    pytest.importorskip(target)
    plan = llmc.export(e2b, targets=target, precision="A8W4", overrides=NARROW_TABLE, dry_run=True)
    assert plan.bundle_bytes < 2.9e9
    assert plan.memory.phases["verification"] - plan.memory.at_start < 0.8 * GIB
    assert plan.peak_memory - plan.memory.at_start < most * GIB


def test_no_executorch_file_is_planned_over_its_limit(e2b):
    pytest.importorskip("executorch")
    plan = llmc.export(e2b, targets="executorch", precision="A8W4", method="rtn", dry_run=True)
    assert max(stage.weight_bytes for stage in plan.targets[0].stages) < 2 * GIB


@pytest.mark.parametrize(
    ("target", "precision", "limit"),
    [
        ("onnx", "FP32", 1e-6),
        ("onnx", "A16W8", 0.01),
        ("openvino", "A16W8", 0.01),
        pytest.param("executorch", "A8W8", 0.05, marks=pytest.mark.full),
        pytest.param("qnn", "A16W8", 0.05, marks=pytest.mark.full),
    ],
)
def test_a_table_with_redirected_rows_stays_tied(gemma4, tmp_path, target, precision, limit):
    folder, ids, expected = gemma4
    bundle = llmc.export(folder, output=tmp_path / "out", targets=target, precision=precision, **SMALL)
    assert divergence(expected, llmc.load(bundle.path, device="cpu").logits(ids)) < limit
    assert bundle.report["targets"][0]["stages"][-1]["weight_bytes"] < 2000


def test_the_closing_check_reads_no_table_whole(gemma4, tmp_path, monkeypatch):
    read = Weight.read
    monkeypatch.setenv("LLMC_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(Weight, "read", lambda self: pytest.fail(self.name) if self.rows == 320 else read(self))
    assert llmc.export(gemma4[0], output=tmp_path / "out", **SMALL).report["verification"]["targets"]["onnx"]["ran"]


def test_executorch_splits_tables_that_are_over_its_file_limit(tmp_path, monkeypatch):
    pytest.importorskip("executorch")
    from llmc.targets.executorch.target import ExecuTorchTarget

    limit, capabilities = 400_000, ExecuTorchTarget.capabilities
    monkeypatch.setattr(
        ExecuTorchTarget, "capabilities", lambda self: replace(capabilities(self), max_file_bytes=limit)
    )
    sizes = {"vocab_size": 8000, "vocab_size_per_layer_input": 8000, "hidden_size_per_layer_input": 64}
    model, ids = tiny_model(tmp_path / "model", "gemma4_text", global_head_dim=16, **sizes), random_ids(20, 0, 8000)
    bundle = llmc.export(model, output=tmp_path / "out", targets="executorch", precision="A8W8", **SMALL)
    assert max(path.stat().st_size for path in (bundle.path / "executorch").iterdir()) <= limit
    assert divergence(reference_logits(model, ids), llmc.load(bundle.path).logits(ids)) < 0.02


@pytest.mark.parametrize("storage", [Grid(4, 32), Grid(4, None), Grid(8, None), Grid(8, 32), 16, 32])
def test_table_files_give_back_the_quantized_rows(tmp_path, storage):
    from llmc.targets.executorch.host_tables import TableFiles

    table = ArrayWeight(torch.randn(101, 45, generator=torch.Generator().manual_seed(0)))
    table = RoundedWeight(table, storage) if isinstance(storage, Grid) else {16: HalfWeight(table), 32: table}[storage]
    files, ids = TableFiles("table0", table, 1000), np.array([100, 0, 37, 37, 50, 99])
    for job in files.jobs():
        job.run(tmp_path)
        assert (tmp_path / job.makes[0]).stat().st_size == job.size <= 1000
    np.testing.assert_array_equal(HostTable(Path(), files.entry(str(tmp_path))).look_up(ids), table.read()[ids])


@pytest.mark.parametrize("target", ["onnx", "openvino"])
def test_loading_drops_exactly_the_lookup_only_tables_from_the_page_cache(gemma4, tmp_path, monkeypatch, target):
    monkeypatch.setattr("llmc.targets.tables.LARGE_TABLE", 10_000)
    bundle = llmc.export(gemma4[0], output=tmp_path / "out", targets=target, precision="FP32", verify=False, **SMALL)
    dropped = []
    monkeypatch.setattr("os.posix_fadvise", lambda _file, offset, size, _advice: dropped.append((offset, size)))
    llmc.load(bundle.path).close()
    [table] = [table for table in bundle.manifest.targets[target].settings["mapped_tables"] if not table["tied"]]
    assert dropped == [(table["offset"], table["size"])]
    stored = np.fromfile(bundle.path / table["file"], np.float32, table["size"] // 4, offset=table["offset"])
    weights = load_file(gemma4[0] / "model.safetensors")
    [source] = [tensor for name, tensor in weights.items() if "embed_tokens_per_layer" in name]
    np.testing.assert_array_equal(stored.reshape(source.shape)[:100], source[:100])
