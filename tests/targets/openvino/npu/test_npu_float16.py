"""The graphs that go to the NPU's compiler, evaluated in float16. No compiler is needed."""

import json
import logging

import numpy as np
import pytest

import llmc
from llmc.errors import UnsupportedError
from llmc.passes.half_safety import safety
from llmc.runtime.engines.openvino import EMULATE_NPU
from tests.support.half_device import (
    HUGE_TOKEN,
    altered,
    half_logits,
    huge_embedding,
    huge_residual,
    one_huge_token,
    skip_the_compiler,
    slow_channel_biases,
    squares_overflow,
)
from tests.support.models import reference_logits, tiny_model

IDS = [HUGE_TOKEN, 250, 3, 99, 0, 141, 42, 42, 7, 280, 64, 5, 201, 33, 120, 9, 77, 12, 190]


@pytest.fixture
def export(tmp_path, monkeypatch):
    skip_the_compiler(monkeypatch)

    def run(model, **options):
        defaults = {"precision": "FP16", "socs": ["npu4000"], "shapes": "8t32c", "chunks": 2, "verify": False}
        if options.get("calibration") != "none":
            defaults |= {"calibration_tokens": 1100, "calibration_window": 32}
        output = tmp_path / f"bundle{len(list(tmp_path.iterdir()))}"
        llmc.export(model, output=output, targets=["openvino"], **defaults | options)
        return output

    return run


def error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def breaks(bundle, expected):
    try:
        return error(half_logits(bundle, IDS), expected) > 0.1
    except llmc.Error as problem:
        return "not finite" in str(problem)


def findings(bundle):
    return json.loads((bundle / "report.json").read_text())["findings"]["float16"]


@pytest.mark.parametrize(
    ("change", "family", "config", "remedy"),
    [
        (huge_residual, "llama", {}, "scaled_norms"),
        (huge_embedding, "llama", {}, "scaled_norms"),
        (squares_overflow, "gpt2", {}, "scaled_norms"),
        (one_huge_token, "llama", {}, "self_scaling_norms"),
        (slow_channel_biases, "qwen2", {"rope_theta": 1e7}, "centred_keys"),
    ],
)
def test_a_model_that_breaks_in_float16_is_right_once_rescaled(tmp_path, export, change, family, config, remedy):
    model = altered(tmp_path, change, family, **config)
    expected, plain, safe = reference_logits(model, IDS), export(model, socs=[]), export(model)
    assert breaks(plain, expected)
    assert error(half_logits(safe, IDS), expected) < 0.01
    assert error(llmc.load(safe, threads=1).logits(IDS), expected) < 0.01
    assert findings(safe)[remedy]


def test_layers_share_their_factors_so_that_few_functions_remain(tmp_path, export, monkeypatch):
    def growing_residual(weights):
        for layer in range(6):
            weights[f"model.layers.{layer}.mlp.down_proj.weight"] *= 100 * 2**layer

    model = altered(tmp_path, growing_residual, num_hidden_layers=6)
    shared = export(model)
    monkeypatch.setattr(safety, "uniform_rescaling", safety.Rescaling)
    separate, expected = export(model), reference_logits(model, IDS)
    few, many = (len(list(bundle.glob("openvino/functions/layer*.xml"))) for bundle in (shared, separate))
    assert few <= 2 and many >= 5
    assert error(half_logits(shared, IDS), expected) < 1.1 * error(half_logits(separate, IDS), expected) < 0.02


def test_without_calibration_text_random_tokens_find_the_overflow(tmp_path, export, caplog):
    model = altered(tmp_path, huge_residual)
    bundle = export(model, precision="A16W8", calibration="none")
    assert "random tokens" in caplog.text
    assert findings(bundle)["largest_value"] > 65504
    assert error(half_logits(bundle, IDS), reference_logits(model, IDS)) < 0.05


def test_scores_beyond_any_remedy_are_refused_with_the_layers_name(tmp_path, export):
    def biases_in_every_channel(weights):
        for name in ("q_proj", "k_proj"):
            weights[f"model.layers.1.self_attn.{name}.bias"] += 300

    with pytest.raises(UnsupportedError, match=r"model\.layers\.1\.self_attn.* float16.*scores reach"):
        export(altered(tmp_path, biases_in_every_channel, "qwen2"))


def test_padded_rows_give_no_nan_and_the_check_says_what_it_ran(tmp_path, export):
    model = tiny_model(tmp_path / "model")
    bundle = export(model, verify=True)
    assert error(half_logits(bundle, IDS[:3]), reference_logits(model, IDS[:3])) < 0.01
    assert "only compiled" in (bundle / "report.json").read_text()


@pytest.mark.parametrize(("socs", "warnings"), [([], 1), (["npu4000"], 0)])
def test_the_runtime_says_when_a_bundle_was_never_checked(tmp_path, export, monkeypatch, caplog, socs, warnings):
    bundle = export(tiny_model(tmp_path / "model"), socs=socs)
    monkeypatch.setenv(EMULATE_NPU, "1")
    with caplog.at_level(logging.WARNING, "llmc"):
        llmc.load(bundle, device="npu", threads=1).logits(IDS[:3])
    assert sum("never checked" in message for message in caplog.messages) == warnings
