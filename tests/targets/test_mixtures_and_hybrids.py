"""Mixtures of experts and hybrid layers on each target that takes them, and the others' refusals."""

from collections import Counter

import numpy as np
import onnx
import pytest

import llmc
from llmc.compiler.checkpoint import StoredTensor
from llmc.errors import UnsupportedError
from llmc.runtime.engines.openvino_import import import_without_telemetry
from tests.support.families import HYBRIDS, MIXTURES, family_model
from tests.support.models import reference_logits
from tests.support.programs import random_ids

BY_DEFAULT = {("gpt_oss", "onnx"), ("glm4_moe", "openvino"), ("granite4", "executorch"), ("mamba", "onnx")}
CASES = [
    pytest.param(family, target, marks=() if (family, target) in BY_DEFAULT else pytest.mark.full)
    for family in MIXTURES | HYBRIDS
    for target in ("onnx", "openvino", "executorch")
    if (family, target) != ("mamba", "executorch")
]


@pytest.mark.parametrize(("family", "target"), CASES)
def test_logits_match_transformers_in_steps_of_several_blocks(tmp_path, family, target):
    source, ids = family_model(tmp_path / "model", family), random_ids(200)
    options = {"targets": target, "precision": "FP32", "shapes": "130t256c,1t256c", "verify": False}
    bundle = llmc.export(source, output=tmp_path / "out", **options)
    for static in {True, target == "executorch"}:
        logits = llmc.load(bundle, static=static, threads=1).logits(ids)
        np.testing.assert_allclose(logits, reference_logits(source, ids), atol=2e-4)


@pytest.mark.parametrize(
    ("family", "on_onnx", "on_openvino"),
    [
        (
            "granite4",
            {"QMoE": 2, "CausalConvWithState": 1, "LinearAttention": 1},
            {"GatherMatmul": 4, "SelectiveSSM": 1},
        ),
        ("qwen3_5", {"CausalConvWithState": 1, "LinearAttention": 1}, {"GatedDeltaNet": 1}),
        ("gpt_oss", {"QMoE": 2}, {"GatherMatmul": 4}),
    ],
)
def test_calibrated_exports_pass_the_check_on_the_engines_own_kernels(tmp_path, family, on_onnx, on_openvino):
    options = {
        "targets": ["onnx", "openvino"],
        "precision": "A16W4",
        "shapes": "8t32c,1t32c",
        "calibration_tokens": 512,
    }
    folder = llmc.export(family_model(tmp_path / "model", family), output=tmp_path / "out", **options).path
    nodes = onnx.load(folder / "onnx" / "model.onnx", load_external_data=False).graph.node
    assert on_onnx.items() <= Counter(node.op_type for node in nodes).items()
    core, precision = import_without_telemetry("openvino").Core(), {"INFERENCE_PRECISION_HINT": "f32"}
    compiled = core.compile_model(folder / "openvino" / "model.xml", "CPU", precision)
    kinds = (node.get_rt_info()["layerType"].astype(str) for node in compiled.get_runtime_model().get_ops())
    assert on_openvino.items() <= Counter(kinds).items()


@pytest.mark.full
@pytest.mark.parametrize("target", ["onnx", "openvino", "executorch"])
@pytest.mark.parametrize(
    "options",
    [
        {"precision": "A8W8"},
        {"precision": "FP16"},
        {"precision": "A8W4", "group_size": "channel"},
        {"precision": "A8W4", "max_size": "400KB"},
        {"precision": "A8W4", "cache_precision": "int8"},
    ],
    ids=str,
)
def test_other_formats_pass_the_check_and_the_self_test(tmp_path, target, options):
    options = options | {"targets": target, "shapes": "8t32c,1t32c", "calibration_tokens": 512}
    if "max_size" in options and target != "onnx":
        options["max_size"] = "900KB"
    bundle = llmc.export(family_model(tmp_path / "model", "granite4"), output=tmp_path / "out", **options)
    assert bundle.report["verification"]["targets"][target]["ran"]
    assert llmc.verify(bundle.path, self_test=True)["passed"]


@pytest.mark.parametrize(
    ("family", "options", "reason"),
    [
        ("granitemoe", {"targets": "openvino", "socs": "npu4000", "dry_run": True}, "it cannot run a mixture"),
        ("granitemoe", {"targets": "qnn"}, "qnn: it cannot run a mixture of experts"),
        ("granitemoe", {"targets": "executorch"}, "executorch: it cannot run a mixture of experts"),
        ("granitemoe", {"targets": "onnx", "socs": "cuda"}, "onnx: it cannot run a mixture of experts"),
        ("lfm2", {"targets": "mediatek"}, "mediatek: it cannot run short convolutions"),
        ("qwen3_5", {"targets": "executorch-llm", "precision": "A8W4"}, "it cannot run linear attention"),
        ("mamba", {"targets": "executorch", "precision": "A8W4"}, "a decay for each channel"),
        ("mamba", {"targets": "onnx-genai"}, "has no attention"),
    ],
)
def test_a_target_refuses_what_it_cannot_take_before_any_matrix_is_read(tmp_path, monkeypatch, family, options, reason):
    source, read = family_model(tmp_path / "model", family), StoredTensor.read

    def only_vectors(tensor, *rows):
        assert len(tensor.shape) < 2
        return read(tensor, *rows)

    monkeypatch.setattr(StoredTensor, "read", only_vectors)
    with pytest.raises(UnsupportedError, match=reason):
        llmc.export(source, output=tmp_path / "out", **{"precision": "A16W4", "shapes": "8t32c,1t32c"} | options)


@pytest.mark.parametrize("family", [pytest.param("lfm2", marks=pytest.mark.full), "qwen3_5"])
def test_a_dense_hybrid_compiles_for_qualcomm_and_is_right_on_the_emulator(tmp_path, family):
    options = {"targets": "qnn", "socs": "sm8650", "precision": "A16W8", "method": "rtn", "calibration_tokens": 1024}
    source = family_model(tmp_path / "model", family)
    bundle = llmc.export(source, output=tmp_path / "out", shapes="8t32c,1t32c", **options)
    found = bundle.report["verification"]["targets"]["qnn"]
    assert {stage["device"] for stage in found["stages"]} == {"npu"}
    assert max(stage["error"] for stage in found["stages"]) < 0.02
    assert found["kl"] < 0.005
    assert (bundle.path / "qnn" / "chunk0.sm8650.bin").exists()


@pytest.mark.npu
@pytest.mark.parametrize("family", ["lfm2", "qwen3_5"])
def test_a_dense_hybrid_compiles_for_intel_and_is_right_in_the_plugins_cpu_mode(tmp_path, family):
    options = {"targets": "openvino", "socs": "npu4000", "precision": "A16W8", "method": "rtn"}
    source = family_model(tmp_path / "model", family)
    bundle = llmc.export(source, output=tmp_path / "out", shapes="128t256c,1t256c", calibration_tokens=1024, **options)
    found = bundle.report["verification"]["targets"]["openvino"]
    assert all("npu" in stage["device"] for stage in found["stages"][1:])
    assert found["kl"] < 0.005
    assert len(list(bundle.path.glob("openvino/npu4000/layer*"))) == 4  # two kinds of layer in two shapes
