"""Whole exports, on ExecuTorch's runtime."""

import logging
import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

import llmc
from llmc.targets.executorch import TARGET
from tests.support.executorch_files import calls, methods, without_workers
from tests.support.families import FAMILIES, family_model
from tests.support.models import reference_greedy, reference_logits, tiny_model

IDS = np.random.default_rng(0).integers(0, 298, 27).tolist()
OPTIONS = {"targets": ["executorch"], "shapes": "8t32c,1t32c", "method": "rtn", "calibration_tokens": 512}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("model"), tie_word_embeddings=True)


def export(model, output, precision, **options):
    with without_workers():
        return llmc.export(model, output=output, precision=precision, **OPTIONS | options)


def error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


@pytest.fixture(scope="module")
def float_bundle(model, tmp_path_factory):
    return export(model, tmp_path_factory.mktemp("float") / "out", "FP32", chunks=2).path


def test_float32_matches_transformers(model, float_bundle):
    session = llmc.load(float_bundle)
    assert error(session.logits(IDS), reference_logits(model, IDS)) < 1e-5
    reply = [piece.id for piece in session.generate(IDS[:11], max_new_tokens=8, temperature=0)]
    assert reply == reference_greedy(model, IDS[:11], 8)


def test_a_file_for_each_stage_and_a_method_for_each_shape(float_bundle):
    assert {file.name: sorted(methods(file)) for file in (float_bundle / "executorch").glob("*.pte")} == {
        "embedding.pte": ["embedding_1t", "embedding_8t"],
        "chunk0.pte": ["chunk0_1t32c", "chunk0_8t32c"],
        "chunk1.pte": ["chunk1_1t32c", "chunk1_8t32c"],
        "head0.pte": ["head0_1t", "head0_8t"],
    }


@pytest.mark.parametrize(
    ("precision", "limit"), [("FP16", 1e-4), ("A8W8", 0.06), ("A8W4", 0.06), ("A16W8", 0.003), ("A16W4", 0.003)]
)
def test_each_precision_matches_the_same_weights_on_onnx(model, tmp_path, precision, limit):
    out = export(model, tmp_path / "out", precision, targets=["executorch", "onnx"]).path
    assert error(*(llmc.load(out, target=name).logits(IDS) for name in ("executorch", "onnx"))) < limit
    steps = calls(methods(out / "executorch/chunk0.pte")["chunk0_8t32c"])
    if precision.startswith("A16"):
        assert "XnnpackBackend" not in steps
        assert "quantized_decomposed::quantize_per_tensor" in steps
    else:
        assert [step for step in steps if step not in ("aten::embedding", "executorch_prim::et_view")] == [
            "XnnpackBackend"
        ]


@pytest.mark.parametrize("precision", ["A8W4", "A16W4"])
def test_weights_are_stored_once_for_all_shapes_and_for_a_tied_head_in_slices(tmp_path, monkeypatch, precision):
    sizes = {"hidden_size": 256, "intermediate_size": 2048, "vocab_size": 4096, "num_hidden_layers": 1}
    model = tiny_model(tmp_path / "model", tie_word_embeddings=True, **sizes)
    capabilities = TARGET.capabilities
    monkeypatch.setattr(TARGET, "capabilities", lambda self: replace(capabilities(self), head_slice_elements=2**19))
    bundle = export(model, tmp_path / "out", precision, shapes="8t32c,4t32c,1t32c")
    stages = bundle.manifest.targets["executorch"].stages
    assert [stage.role for stage in stages] == ["embedding", "chunk", "head", "head"]
    written = sum(file.stat().st_size for file in bundle.path.glob("executorch/*.pt[ed]"))
    assert 1 < written / (stages[0].weight_bytes + stages[1].weight_bytes) < 1.12


@pytest.mark.parametrize("options", [{"tie_word_embeddings": False}, {"tie_word_embeddings": True}])
def test_a_table_that_the_head_cannot_share_has_no_data_file(tmp_path, options):
    model = tiny_model(tmp_path / "model", num_hidden_layers=1, **options)
    out = export(model, tmp_path / "out", "A8W8", overrides={"embed_tokens": "int4"}).path
    assert sorted(file.name for file in out.glob("executorch/*.pt[ed]")) == ["chunk0.pte", "embedding.pte", "head0.pte"]


@pytest.mark.parametrize(("precision", "group_size"), [("A8W4", 16), ("A8W8", 32), ("A16W4", 32)])
def test_groups_that_the_kernels_lack_are_refused(model, tmp_path, precision, group_size):
    with pytest.raises(llmc.UnsupportedError, match=r"--group-size to one of: .*channel"):
        export(model, tmp_path / "out", precision, group_size=group_size)


def test_integer_weights_beside_float_activations_are_refused_by_module(model, tmp_path):
    with pytest.raises(llmc.UnsupportedError, match=r"only with 8-bit activations.*layers\.0\.mlp\.up_proj"):
        export(model, tmp_path / "out", "FP32", overrides={"up_proj": "int8"})


def test_a_missing_extra_gets_an_install_hint(model, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "executorch", None)
    with pytest.raises(llmc.UnsupportedError, match=r'pip install "\.\[executorch\]"'):
        export(model, tmp_path / "out", "A8W4")


def test_a_moved_bundle_runs_quietly_and_without_the_compiler(float_bundle, tmp_path):
    moved = shutil.copytree(float_bundle, tmp_path / "moved here")
    script = (
        "import sys, llmc; print(llmc.load(sys.argv[1], threads=1).logits([1, 2, 3]).shape);"
        "print([name for name in ('executorch.exir', 'transformers', 'llmc.compiler') if name in sys.modules])"
    )
    result = subprocess.run([sys.executable, "-c", script, moved], capture_output=True, text=True, check=False)
    assert (result.stdout, result.stderr) == ("(3, 320)\n[]\n", "")


def test_a_second_session_cannot_replace_the_threads_of_an_open_one(float_bundle, caplog):
    first = llmc.load(float_bundle)
    before = first.logits(IDS)
    with caplog.at_level(logging.WARNING, "llmc"):
        llmc.load(float_bundle, threads=97).logits(IDS)
    assert "in place of 97" in caplog.text
    np.testing.assert_array_equal(first.logits(IDS), before)


def test_workers_write_what_this_process_does_and_print_nothing(model, tmp_path, capfd):
    here = export(model, tmp_path / "here", "A8W4", verify=False)
    capfd.readouterr()
    there = llmc.export(model, output=tmp_path / "there", precision="A8W4", verify=False, **OPTIONS)
    assert capfd.readouterr() == ("", "")
    assert here.manifest.files == there.manifest.files


@pytest.mark.full
@pytest.mark.parametrize("family", FAMILIES)
def test_families(tmp_path, family):
    """The quantized exports verify each stage against the interpreter, and raise if one is off."""
    model = family_model(tmp_path / "model", family)
    expected = reference_logits(model, IDS)
    for precision, limit in (("FP32", 1e-4), ("A8W4", 0.7), ("A16W8", 0.08)):
        bundle = export(model, tmp_path / precision, precision)
        assert error(llmc.load(bundle.path).logits(IDS), expected) < limit, precision
