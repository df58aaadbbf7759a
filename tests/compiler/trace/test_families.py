"""Whole families against transformers, on the real engines."""

from functools import cache

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer, LlavaConfig

import llmc
from llmc.compiler.interpreter import run_program
from llmc.compiler.structure import split_sections
from llmc.errors import UnsupportedError
from tests.support.families import FAMILIES, WINDOW, family_model
from tests.support.models import TINY_CONFIG, reference_logits, tiny_model
from tests.support.programs import divergence, fused_program
from tests.support.tracing import IDS, assert_runs_as_transformers, export_fp32, traced
from tools.model_table import reason_of, save_tiny_model

TARGETS = ["onnx", "openvino"]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return cache(lambda name: family_model(tmp_path_factory.mktemp("family") / "model", name))


@pytest.fixture(scope="module")
def exported(saved):
    return cache(lambda name: export_fp32(saved(name), targets=TARGETS, chunks=2))


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", FAMILIES)
def test_a_family_matches_transformers(saved, exported, name, target):
    assert_runs_as_transformers(exported(name), saved(name), target)


@pytest.mark.parametrize("name", FAMILIES)
def test_nothing_is_left_spelled_out(saved, name):
    graph = fused_program(saved(name)).graph
    assert not {node.op for node in graph} & {"mean", "pow", "rsqrt", "sqrt", "erf", "neg", "concat", "transpose"}
    assert len(graph.find("position")) == (name == "gpt2")
    assert [node.layer for node in graph.find("attention")] == [0, 1]


@pytest.mark.full
@pytest.mark.parametrize("name", FAMILIES)
def test_a_family_quantizes_with_gptq(saved, tmp_path, name):
    folder, divergences = saved(name), {}
    ids = AutoTokenizer.from_pretrained(folder).encode("The cat sat on the mat, and then it went to sleep in the sun.")
    for method, options in {"gptq": {"calibration_tokens": 4096, "targets": TARGETS}, "rtn": {}}.items():
        output = tmp_path / method
        llmc.export(folder, output=output, method=method, shapes="8t64c", group_size=32, verify=False, **options)
        for target in options.get("targets", ["onnx"]):
            logits = llmc.load(output, target=target).logits(ids)
            divergences[method, target] = divergence(reference_logits(folder, ids), logits)
    assert max(divergences["gptq", target] for target in TARGETS) < divergences["rtn", "onnx"]


@pytest.mark.full
def test_real_gpt2_matches_transformers(tmp_path):
    llmc.export("gpt2", output=tmp_path / "out", targets=TARGETS, precision="FP32", shapes="8t64c,1t64c", verify=False)
    ids = AutoTokenizer.from_pretrained("gpt2").encode("The capital of France is Paris, and the capital of Italy is")
    with torch.no_grad():
        expected = AutoModelForCausalLM.from_pretrained("gpt2", attn_implementation="eager")(torch.tensor([ids])).logits
    for target in TARGETS:
        np.testing.assert_allclose(llmc.load(tmp_path / "out", target=target).logits(ids), expected[0], atol=2e-3)


@pytest.mark.parametrize("shapes", ["4t32c", "8t32c", "1t32c"])
def test_a_sliding_window_neither_leaks_nor_caps_the_context(saved, tmp_path, shapes):
    folder = saved("gemma3")
    assert [node.attrs["window"] for node in traced(folder).program.find("attention")] == [WINDOW, 0]
    bundle = export_fp32(folder, output=tmp_path / "out", shapes=shapes, targets=TARGETS)
    for target in TARGETS:
        assert_runs_as_transformers(bundle, folder, target)


@pytest.mark.parametrize(
    ("model_type", "config"),
    [
        ("llama", {"head_dim": 32}),
        ("phi", {"partial_rotary_factor": 0.4}),
        ("gptj", {"rotary_dim": 6}),
    ],
)
def test_a_head_size_of_its_own_and_partial_rotation(tmp_path, model_type, config):
    folder = tiny_model(tmp_path / "model", model_type, hidden_size=80, **config)
    bundle = export_fp32(folder, targets=TARGETS)
    for target in TARGETS:
        assert_runs_as_transformers(bundle, folder, target)


@pytest.mark.parametrize(
    "model_type",
    [
        "gpt_neo",  # its own attention, with a stored local mask
        "xglm",  # heads folded into the batch
        "openai-gpt",  # a mask that multiplies
        "gpt_neox_japanese",  # baddbmm, and a bias expanded over tokens
        "diffllama",  # parameters made off the meta device
        "minicpm3",  # latent attention, written into an empty tensor
        "gemma4",  # remapped ids, an embedding for each layer, shared keys and values
        "gemma3n_text",  # several residual streams, and writes into slices
        "dory",  # layers that run twice, with a value that skips them
        "hrm_text",  # tensors that transformers splits as it loads
        "roformer",  # values computed from a learned position table
        "apertus",  # an activation with a branch
    ],
)
def test_an_unusual_model_matches_and_can_be_cut_at_every_layer(tmp_path, model_type):
    ids, expected = save_tiny_model(model_type, tmp_path)
    program = fused_program(tmp_path, 32)
    np.testing.assert_allclose(run_program(program, ids), expected, atol=2e-4)
    assert len(split_sections(program.graph).layers) == len(program.graph.layers) >= 4


def test_the_text_tower_of_a_model_that_is_no_causal_lm(tmp_path):
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = LlavaConfig(text_config=dict(TINY_CONFIG), vision_config=vision, image_token_index=319)
    model = AutoModelForImageTextToText.from_config(config).eval()
    model.save_pretrained(tmp_path)
    with torch.no_grad():
        expected = model(torch.tensor([IDS])).logits[0]
    np.testing.assert_allclose(run_program(traced(tmp_path).program, IDS), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("model_type", "reason"),
    [
        ("dbrx", "indices of a top-k"),
        ("recurrent_gemma", "mixes tokens"),
        ("roberta", "padding tokens"),
    ],
)
def test_what_llmc_lacks_is_refused_with_the_reason(tmp_path, model_type, reason):
    save_tiny_model(model_type, tmp_path)
    with pytest.raises(UnsupportedError, match=f"this {model_type} model") as caught:
        traced(tmp_path)
    assert reason in reason_of(caught.value)
