"""Exports of checkpoints that are already quantized, on the real engines."""

import json
import logging

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import llmc
from llmc.compiler.checkpoint.quantized import gptq
from llmc.errors import InputError, QualityError, UnsupportedError
from tests.support.executorch_files import without_workers
from tests.support.models import reference_logits
from tests.support.quantized_checkpoints import Bitsandbytes, Float4, Float8, Integers, quantized_model, save
from tests.support.runtime_bundles import random_ids
from tools.bench.stored_integers import READERS
from tools.random_checkpoint import CONFIGS, write_checkpoint

SMALL = {"shapes": "8t32c,1t32c", "chunks": 1}
full = pytest.mark.full


def export(model, tmp_path, **options):
    return llmc.export(model.folder, output=tmp_path / "out", **SMALL | {"precision": "FP32"} | options)


def plan(model, **options):
    return llmc.export(model.folder, dry_run=True, **SMALL | options)


def assert_logits(bundle, model, target, static=False, atol=3e-4):
    ids = random_ids(13)
    with llmc.load(bundle.path, target=target, static=static, threads=1) as session:
        np.testing.assert_allclose(session.logits(ids), reference_logits(model.twin, ids), atol=atol)


@pytest.mark.parametrize(
    "scheme",
    [
        Integers("gptq", act_order=True),
        Integers("awq", symmetric=True, negative_scales=True),
        Integers("compressed-tensors", bits=8, group_size=-1),
        pytest.param(Integers("compressed-tensors", group_size=-1, scale_type=torch.bfloat16), marks=full),
        pytest.param(Integers("gptq_v2", bits=8), marks=full),
        pytest.param(Integers("gptq", group_size=64), marks=full),
    ],
    ids=str,
)
def test_the_integers_reach_the_files_unchanged(tmp_path, scheme):
    model = quantized_model(tmp_path, scheme, num_hidden_layers=1, intermediate_size=192)
    bundle = export(model, tmp_path, targets=["onnx", "openvino"])
    expected = sorted(row for matrix in model.integers for row in matrix.tolist())
    for target in ("onnx", "openvino"):
        assert sorted(row for matrix in READERS[target](bundle, "chunk") for row in matrix.tolist()) == expected
        for static in (False, True):
            assert_logits(bundle, model, target, static)


@pytest.mark.parametrize(
    ("model_type", "config"),
    [
        ("qwen3_moe", {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}),
        pytest.param("mixtral", {"num_local_experts": 4, "intermediate_size": 96}, marks=full),
        ("gpt2", {}),
        pytest.param("phi3", {}, marks=full),
    ],
)
def test_experts_and_transposed_layers_keep_their_integers(tmp_path, model_type, config):
    model = quantized_model(tmp_path, Integers("awq"), model_type, num_hidden_layers=1, **config)
    bundle = export(model, tmp_path, targets=["onnx", "openvino"])
    for target in ("onnx", "openvino"):
        assert_logits(bundle, model, target)


@pytest.mark.parametrize("bits", [4, pytest.param(8, marks=full)])
def test_a_table_and_a_head_may_have_zero_points(tmp_path, bits):
    scheme = Integers("compressed-tensors", bits)
    model = quantized_model(tmp_path, scheme, chosen=lambda name: "embed" in name or "head" in name, hidden_size=96)
    bundle = export(model, tmp_path, targets=["onnx", "openvino"])
    for target in ("onnx", "openvino"):
        assert_logits(bundle, model, target)


@full
@pytest.mark.parametrize("precision", ["A8W4", "A16W4"])
@pytest.mark.parametrize("target", ["onnx", "openvino", "onnx-genai", "openvino-genai", "native"])
def test_zero_points_and_activation_order_pass_the_closing_check(tmp_path, target, precision):
    model = quantized_model(tmp_path, Integers("gptq", act_order=True))
    bundle = export(model, tmp_path, targets=[target], precision=precision)
    assert json.loads((bundle.path / "report.json").read_text())["verification"]["targets"][target]["kl"] < 0.01


def test_matrices_that_were_left_as_floats_follow_the_precision(tmp_path):
    model = quantized_model(tmp_path, Integers("gptq"), chosen=lambda name: "mlp" in name, num_hidden_layers=1)
    bundle = export(model, tmp_path, precision="A16W4", calibration_tokens=512, dump_ir=tmp_path / "ir")
    lines = next((tmp_path / "ir").glob("*quantize*")).read_text().splitlines()
    assert "i4g32z[" in next(line for line in lines if "up_proj" in line and "linear" in line)
    assert "i4g64[" in next(line for line in lines if "q_proj" in line and "linear" in line)
    assert (bundle.manifest.recipe["method"], bundle.manifest.recipe["rotate"]) == ("gptq", False)


def test_a_fully_quantized_checkpoint_needs_no_calibration(tmp_path):
    planned = plan(quantized_model(tmp_path, Integers("awq")))
    assert (planned.method, planned.calibration_tokens) == ("rtn", 0)
    assert planned.quantized_source.startswith("The checkpoint is quantized as 4-bit AWQ. 14 matrices keep")


@pytest.mark.parametrize(
    ("scheme", "options", "reason"),
    [
        (Integers("gptq"), {"targets": "executorch", "precision": "A8W4"}, "zero points"),
        (
            Integers("awq", symmetric=True, negative_scales=True),
            {"targets": "executorch", "precision": "A8W4"},
            "negative",
        ),
        (Integers("gptq", symmetric=True, act_order=True), {"targets": "executorch", "precision": "A8W4"}, "order"),
        (Integers("gptq", symmetric=True), {"targets": "mediatek"}, "groups of 32"),
        (Integers("gptq", symmetric=True), {"targets": "qnn"}, "sixteenths"),
        (Integers("gptq", group_size=48), {}, "groups of 48"),
        (Integers("gptq"), {"rotate": True}, "--rotate would change"),
        (Integers("gptq"), {"refine": True}, "nothing to work on"),
        (Integers("gptq"), {"targets": "openvino", "method": "nncf"}, "--method nncf would change"),
    ],
)
def test_what_cannot_keep_them_says_why_before_reading_a_weight(tmp_path, monkeypatch, scheme, options, reason):
    model = quantized_model(tmp_path, scheme, num_hidden_layers=1)
    monkeypatch.delattr(gptq, "signed_fields")
    with pytest.raises(InputError, match=f"{reason}.*Add --requantize"):
        plan(model, **options)
    assert "decoded exactly" in plan(model, **options, requantize=True).quantized_source


def test_a_pass_that_changes_a_kept_matrix_is_refused(tmp_path):
    class Halve(llmc.Pass):
        changes_model = True

        def run(self, program, context):
            def rule(node):
                chosen = node.matches("linear", "*up_proj")
                return node.with_weights(weight=llmc.MappedWeight(lambda x: x / 2, node.weight)) if chosen else None

            return program.rewrite(rule)

    with pytest.raises(UnsupportedError, match=r"up_proj cannot be kept.*a pass changes"):
        plan(quantized_model(tmp_path, Integers("gptq")), passes=[Halve()])


def test_undeclared_negative_scales_never_reach_a_target_without_them(tmp_path):
    model = quantized_model(tmp_path, Integers("gptq", symmetric=True, negative_scales=True), num_hidden_layers=1)
    save(model.folder, quantization_config=Integers("gptq", symmetric=True).config())
    with without_workers(), pytest.raises(UnsupportedError, match="negative scales"):
        export(model, tmp_path, targets="executorch", precision="A8W4")


@pytest.mark.parametrize(
    "scheme",
    [Float4("nvfp4"), *(pytest.param(x, marks=full) for x in (Float8((24, 48)), Bitsandbytes("nested")))],
    ids=str,
)
def test_small_floats_are_decoded_exactly_and_then_quantized(tmp_path, caplog, scheme):
    model = quantized_model(tmp_path, scheme, num_hidden_layers=1)
    assert_logits(export(model, tmp_path), model, "onnx")
    with caplog.at_level(logging.WARNING, "llmc"):
        planned = plan(model, requantize=True)
    assert planned.method == "gptq"
    assert "decoded exactly" in planned.quantized_source
    assert "--requantize changes nothing" in caplog.text


def test_requantizing_calibrates_from_the_values(tmp_path):
    model = quantized_model(tmp_path, Integers("gptq", act_order=True), num_hidden_layers=1)
    options = {"precision": "A16W4", "calibration_tokens": 512, "verify": False}
    bundle = export(model, tmp_path, requantize=True, **options)
    twin = llmc.export(model.twin, output=tmp_path / "twin-out", **SMALL | options)
    assert [x.tolist() for x in READERS["onnx"](bundle, "chunk")] == [
        x.tolist() for x in READERS["onnx"](twin, "chunk")
    ]


def test_the_closing_check_catches_a_fault_in_the_decoder(tmp_path, monkeypatch):
    monkeypatch.setattr(gptq, "_AWQ_FIELDS", list(range(8)))
    with pytest.raises(QualityError, match="Wrong trace"):
        export(quantized_model(tmp_path, Integers("awq"), num_hidden_layers=1), tmp_path)


def test_a_config_that_declares_other_tensors_is_refused(tmp_path):
    model = quantized_model(tmp_path, Integers("gptq"), num_hidden_layers=1)
    save(model.folder, load_file(model.twin / "model.safetensors"))
    with pytest.raises(InputError, match="declares 4-bit GPTQ weights, and its files hold none"):
        plan(model)


@full
def test_a_size_limit_is_spent_on_the_float_matrices_alone(tmp_path):
    model = quantized_model(tmp_path, Integers("gptq"), chosen=lambda name: "mlp" in name, num_hidden_layers=1)
    bundle = export(model, tmp_path, precision="A16W4", calibration_tokens=512, max_size="1MB")
    rows = {tuple(row) for matrix in READERS["onnx"](bundle, "chunk") for row in matrix.tolist()}
    assert {tuple(row) for matrix in model.integers for row in matrix.tolist()} < rows
    assert max(map(max, rows)) > 7


def test_gpt_oss_exports_from_its_published_form(tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = CONFIGS["gpt-oss-20b"] | sizes | {"num_hidden_layers": 2, "num_local_experts": 6, "vocab_size": 1024}
    write_checkpoint(tmp_path / "model", config)
    assert "model.layers.1.mlp.experts.down_proj_blocks" in load_file(next((tmp_path / "model").glob("*.safetensors")))
    bundle = llmc.export(tmp_path / "model", output=tmp_path / "out", calibration_tokens=512, **SMALL)
    assert bundle.report["verification"]["targets"]["onnx"]["kl"] < 0.05
