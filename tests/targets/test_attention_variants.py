"""Rings, shared keys and values, sinks, ALiBi and LongRoPE on every target's real engine, against transformers."""

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

import llmc
from tests.support.families import ATTENTION_VARIANTS, LONGROPE_SWITCH, SHARED_CACHE
from tests.support.models import TOKENIZER_SIZE, reference_logits, tiny_model
from tests.support.programs import divergence
from tests.support.runtime_bundles import WAYS, export, greedy_ids, random_ids

MODELS = ATTENTION_VARIANTS | {"shared": SHARED_CACHE}
SHAPES = "8t16c,8t48c,1t48c"
IDS = random_ids(45)


def cases(quick):
    return [name if name in quick else pytest.param(name, marks=pytest.mark.full) for name in MODELS]


def assert_matches(source, session, check):
    """Across a cache size, a ring's end and LongRoPE's switch, by prefill and by decoding."""
    for length in (11, len(IDS)):
        check(reference_logits(source, IDS[:length]), session.logits(IDS[:length]))
    session.decoder.logits(IDS[:37], 1)
    steps = np.concatenate([session.decoder.logits(IDS[:end], 1) for end in range(38, 43)])
    check(reference_logits(source, IDS)[37:42], steps)


def exactly(expected, actual):
    np.testing.assert_allclose(actual, expected, atol=3e-4)


@pytest.mark.parametrize("model", MODELS)
def test_the_cpu_targets_match_and_pass_the_closing_check(tmp_path, model):
    source = tiny_model(tmp_path / "source", **MODELS[model])
    options = {"targets": ["onnx", "openvino", "native"], "precision": "FP32", "shapes": SHAPES, "chunks": 2}
    bundle = llmc.export(source, output=tmp_path / "bundle", **options)
    for way in (*WAYS.values(), {"target": "native"}):
        assert_matches(source, bundle.load(**way), exactly)


@pytest.mark.parametrize("model", cases(quick=["sinks"]))
def test_executorch_matches_in_floats(tmp_path, model):
    source = tiny_model(tmp_path / "source", **MODELS[model])
    bundle = llmc.export(source, output=tmp_path / "bundle", targets="executorch", precision="FP32", shapes=SHAPES)
    assert_matches(source, bundle.load(threads=1), exactly)


@pytest.mark.parametrize("target", ["qnn", pytest.param("executorch", marks=pytest.mark.full)])
@pytest.mark.parametrize("model", cases(quick=["sinks", "bloom"]))
def test_integer_activations_stay_close(tmp_path, model, target):
    """The export's own check runs Qualcomm's graphs on its emulator."""
    source = tiny_model(tmp_path / "source", **MODELS[model])
    options = {"precision": "A16W8", "shapes": SHAPES, "calibration_tokens": 1024, "calibration_window": 48}
    options["chunks"] = 2  # four layers of very sharp attention on 8-bit keys are more than one chunk's tolerance
    bundle = llmc.export(source, output=tmp_path / "bundle", targets=target, **options)

    def closely(expected, actual):
        assert divergence(expected, actual) < 0.01

    assert_matches(source, bundle.load(threads=1), closely)
    if model == "shared":
        assert len(bundle.manifest.targets[target].static_states) == 4


@pytest.mark.parametrize("model", ["sinks", "bloom"])
def test_the_stock_runtimes_give_transformers_tokens(tmp_path, model):
    import onnxruntime_genai
    import openvino
    import openvino_genai

    exported = export(
        tiny_model(tmp_path / "source", **MODELS[model]), tmp_path, SHAPES, targets=["onnx-genai", "openvino-genai"]
    )
    prompt, expected = IDS[:20], []
    while len(expected) < 6:
        expected.append(int(reference_logits(exported.source, prompt + expected)[-1].argmax()))
    loaded = onnxruntime_genai.Model(str(exported.path / "onnx-genai"))
    generator = onnxruntime_genai.Generator(loaded, onnxruntime_genai.GeneratorParams(loaded))
    generator.append_tokens(prompt)
    for _ in expected:
        generator.generate_next_token()
    assert generator.get_sequence(0)[len(prompt) :].tolist() == expected
    pipeline = openvino_genai.LLMPipeline(exported.path / "openvino-genai", "CPU", INFERENCE_PRECISION_HINT="f32")
    result = pipeline.generate(openvino.Tensor(np.array([prompt])), max_new_tokens=6, ignore_eos=True)
    assert result.tokens[0] == expected


def test_layers_that_share_keys_and_values_store_them_once(tmp_path):
    exported = export(tiny_model(tmp_path / "source", **SHARED_CACHE), tmp_path, SHAPES, chunks=4)
    for entry in llmc.Bundle.open(exported.path).manifest.targets.values():
        assert [[slot.index for slot in stage.caches] for stage in entry.stages[1:5]] == [[0], [1], [0], [1]]
        assert [state.kind for state in entry.interface.states] == ["ring", "ring", "append", "append"]
    for way in WAYS.values():
        assert_matches(exported.source, llmc.load(exported.path, **way), exactly)


def test_a_reply_across_longropes_switch_is_what_transformers_generates(tmp_path):
    exported = export(tiny_model(tmp_path / "source", **MODELS["longrope"]), tmp_path, SHAPES)
    model = AutoModelForCausalLM.from_pretrained(exported.source, dtype=torch.float32, attn_implementation="eager")
    prompt = (random_ids(4) * 3)[: LONGROPE_SWITCH - 5]  # repeats, so that drafts are made near the switch
    settings = {"max_new_tokens": 20, "do_sample": False, "eos_token_id": None}
    banned = list(range(TOKENIZER_SIZE, model.config.vocab_size))
    expected = model.generate(torch.tensor([prompt]), suppress_tokens=banned, **settings)[0, len(prompt) :].tolist()
    for way in WAYS.values():
        session = llmc.load(exported.path, **way)
        assert greedy_ids(session, prompt, 20) == expected
        assert greedy_ids(session, prompt, 20, draft=False) == expected  # back below the switch, and across again


@pytest.mark.parametrize("target", ["onnx-genai", "openvino-genai"])
def test_a_stock_runtime_is_refused_a_cache_past_longropes_switch(tmp_path, target):
    source = tiny_model(tmp_path / "source", **MODELS["longrope"])
    with pytest.raises(llmc.UnsupportedError, match=f"(?s){target}.*{LONGROPE_SWITCH}"):
        llmc.export(source, targets=target, precision="FP32", shapes=SHAPES, dry_run=True)
    assert llmc.export(source, targets=target, precision="FP32", context=LONGROPE_SWITCH, dry_run=True).targets
