"""The `openvino-genai` folder, under the stock `LLMPipeline` and under llmc's runtime."""

import io
import json

import numpy as np
import pytest

import llmc
from llmc.runtime.engines.openvino_import import import_without_telemetry
from llmc.targets.openvino_genai.npu_blob import pipeline_properties
from tests.support.families import family_model
from tests.support.half_device import (
    HUGE_TOKEN,
    altered,
    half_pipeline_logits,
    huge_residual,
    one_huge_token,
    skip_the_compiler,
    slow_channel_biases,
)
from tests.support.models import CHAT_TEMPLATE, EOS_ID, reference_greedy, reference_logits, tiny_model

openvino, genai = map(import_without_telemetry, ("openvino", "openvino_genai"))

IDS = np.random.default_rng(0).integers(0, 298, 20).tolist()
LONG = np.random.default_rng(1).integers(0, 298, 44).tolist()
MEASURED = {"calibration_tokens": 1100, "calibration_window": 32}
FLOAT32 = {"INFERENCE_PRECISION_HINT": "f32"}  # a CPU that has bfloat16 would use it
EXACT = FLOAT32 | {"INFERENCE_NUM_THREADS": 1}
EMULATED_NPU = FLOAT32 | {"NPUW_DEVICES": "CPU", "MAX_PROMPT_LEN": 64, "MIN_RESPONSE_LEN": 64}


def export(source, output, **options):
    settings = {"precision": "FP32", "shapes": "1t48c", "method": "rtn", "verify": False}
    return llmc.export(source, output=output, targets=["openvino-genai"], **settings | options)


def pipeline(bundle, device="CPU", **properties):
    return genai.LLMPipeline(bundle.path / "openvino-genai", device, **properties)


def continuation(pipe, ids, count):
    return pipe.generate(openvino.Tensor(np.array([ids])), max_new_tokens=count, ignore_eos=True).tokens[0]


def expected(source, ids, count):
    return reference_greedy(source, ids, count, stop_ids=(), vocab_size=None)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tiny_model(tmp_path_factory.mktemp("llama"), vocab_size=300)
    (folder / "chat_template.jinja").write_text(CHAT_TEMPLATE.replace("role[0]", "role"))
    return folder


@pytest.fixture(scope="module")
def bundle(source, tmp_path_factory):
    return export(source, tmp_path_factory.mktemp("bundle") / "out")


@pytest.mark.parametrize("backend", ["PA", "SDPA"])
def test_the_pipeline_continues_as_transformers_does_and_stops_at_the_context(source, bundle, backend):
    pipe = pipeline(bundle, ATTENTION_BACKEND=backend, **EXACT)
    assert continuation(pipe, IDS, 8) == expected(source, IDS, 8)
    assert len(pipe.generate(openvino.Tensor(np.array([IDS])), ignore_eos=True).tokens[0]) == 48 - len(IDS)


def assert_stops_at_the_context(pipe, source, **sampling):
    """The last position, 47, still predicts a token. The stop token follows it."""
    reply = pipe.generate(openvino.Tensor(np.array([LONG])), max_new_tokens=30, **sampling).tokens[0]
    assert len(reply) == 6 and reply[-1] == EOS_ID
    assert sampling or reply[:-1] == expected(source, LONG, 5)


@pytest.mark.parametrize("backend", ["PA", "SDPA", "NPU"])
def test_max_new_tokens_cannot_take_the_pipeline_past_the_context(source, bundle, backend):
    on_npu = backend == "NPU"
    pipe = pipeline(bundle, "NPU", **EMULATED_NPU) if on_npu else pipeline(bundle, ATTENTION_BACKEND=backend, **EXACT)
    assert_stops_at_the_context(pipe, source)
    assert_stops_at_the_context(pipe, source, do_sample=True, temperature=5.0, rng_seed=1)


def test_each_sequence_of_a_batch_stops_by_itself(source, bundle):
    ids, mask = np.array([LONG, [0] * 24 + IDS]), np.array([[1] * 44, [0] * 24 + [1] * 20])
    inputs = genai.TokenizedInputs(openvino.Tensor(ids), openvino.Tensor(mask))
    for backend in ("PA", "SDPA"):
        long, short = pipeline(bundle, ATTENTION_BACKEND=backend, **EXACT).generate(inputs, max_new_tokens=9).tokens
        assert (long, short) == ([*expected(source, LONG, 5), EOS_ID], expected(source, IDS, 9))


@pytest.mark.parametrize(
    ("family", "precision"),
    [("llama", "A8W4"), *(pytest.param(name, "FP32", marks=pytest.mark.full) for name in ("gemma2", "phi", "cohere"))],
)
def test_the_stop_survives_int8_activations_and_a_capped_biased_or_scaled_head(tmp_path, family, precision):
    source = tiny_model(tmp_path / "model", family, vocab_size=300, eos_token_id=EOS_ID)
    pipe = pipeline(export(source, tmp_path / "out", precision=precision, calibration="none"), **EXACT)
    assert_stops_at_the_context(pipe, source, **({} if precision == "FP32" else {"do_sample": False}))


def test_a_model_without_a_tokenizer_or_a_stop_token_exports_with_a_warning(tmp_path, caplog):
    source = tiny_model(tmp_path / "model", eos_token_id=None)
    for file in source.glob("tokenizer*"):
        file.unlink()
    bundle = export(source, tmp_path / "out", precision="FP16")
    assert "no stop token" in caplog.text
    assert bundle.report["findings"]["float16"]["measured_on"] == "random tokens"


@pytest.mark.parametrize(
    ("change", "family", "config"),
    [
        (huge_residual, "llama", {}),
        pytest.param(one_huge_token, "llama", {}, marks=pytest.mark.full),
        pytest.param(slow_channel_biases, "qwen2", {"rope_theta": 1e7}, marks=pytest.mark.full),
    ],
)
def test_a_model_that_breaks_in_float16_is_rescaled(tmp_path, change, family, config):
    source, ids = altered(tmp_path, change, family, **config), [HUGE_TOKEN, *IDS]
    plain, safe = (export(source, tmp_path / name, precision=name, **MEASURED) for name in ("FP32", "FP16"))
    logits = reference_logits(source, ids)
    errors = [np.linalg.norm(half_pipeline_logits(item.path, ids) - logits) for item in (plain, safe)]
    assert not errors[0] < 0.1 * np.linalg.norm(logits)  # it may be NaN
    assert errors[1] < 0.01 * np.linalg.norm(logits)
    assert continuation(pipeline(safe, **EXACT), ids, 3) == expected(source, ids, 3)


def test_a_model_beyond_rescaling_is_refused_for_a_chip_and_otherwise_left_to_the_cpu(tmp_path, monkeypatch, caplog):
    def huge_scores(weights):
        for name in ("q_proj", "k_proj"):
            weights[f"model.layers.1.self_attn.{name}.bias"] += 300

    source = altered(tmp_path, huge_scores, "qwen2")
    export(source, tmp_path / "out", precision="FP16", **MEASURED)
    assert "layers.1.self_attn" in caplog.text and "on a CPU only" in caplog.text
    skip_the_compiler(monkeypatch)
    with pytest.raises(llmc.InputError, match="cannot be computed in float16"):
        export(source, tmp_path / "chip", precision="FP16", socs=["npu4000"], **MEASURED)


@pytest.mark.parametrize(("context", "prompt"), [(48, 44), pytest.param(1500, 1496, marks=pytest.mark.full)])
def test_the_pipeline_imports_a_blob_that_was_compiled_with_llmcs_properties(tmp_path, context, prompt):
    """The plugin's CPU mode compiles and imports it, because only a chip can import a chip's blob."""
    source = tiny_model(tmp_path / "model", vocab_size=300, max_position_embeddings=2048)
    folder = export(source, tmp_path / "out", shapes=f"1t{context}c").path / "openvino-genai"
    core, on_cpu = openvino.Core(), {"NPUW_DEVICES": "CPU"}
    compiled = core.compile_model(folder / "openvino_model.xml", "NPU", pipeline_properties(context) | on_cpu)
    compiled.export_model(blob := io.BytesIO())
    (tmp_path / "model.blob").write_bytes(blob.getvalue())
    files = {"BLOB_PATH": str(tmp_path / "model.blob"), "WEIGHTS_PATH": str(folder / "openvino_model.bin")}
    ids = np.resize(LONG, prompt).tolist()
    reply = genai.LLMPipeline(folder, "NPU", **files, **on_cpu).generate(
        openvino.Tensor(np.array([ids])), max_new_tokens=30
    )
    *tokens, last = reply.tokens[0]
    assert (len(tokens), last) == (5, EOS_ID)
    # An imported blob ignores the precision hint, so on a CPU with bfloat16 a near-tie may go either way.
    logits = reference_logits(source, [*ids, *tokens])[prompt - 1 : -1]
    slack = 0.05 if "BF16" in core.get_property("CPU", "OPTIMIZATION_CAPABILITIES") else 0
    assert (logits.max(-1) - logits[range(5), tokens]).max() <= slack


def test_packing_keeps_one_chips_blob(source, tmp_path, monkeypatch):
    skip_the_compiler(monkeypatch)
    bundle = export(source, tmp_path / "out", precision="A16W4", socs=["npu3720", "npu4000"], **MEASURED)
    for soc, kept in (("npu4000", ["npu4000"]), ("none", [])):
        packed = llmc.pack(bundle, tmp_path / soc, soc=soc)
        assert [file.parent.name for file in packed.path.rglob("*.blob")] == kept
        assert packed.manifest.targets["openvino-genai"].compiled_for == kept
    with pytest.raises(llmc.InputError, match="KV cache in float16 on an NPU"):
        export(source, tmp_path / "int8", precision="A16W4", socs=["npu4000"], cache_precision="int8")


def test_the_pipeline_chats_as_llmc_does(bundle):
    question = "the café 🙂"
    reply = llmc.load(bundle, threads=1).generate([{"role": "user", "content": question}], 6, temperature=0)
    text = "".join(piece.text for piece in reply)
    assert text
    assert str(pipeline(bundle, **EXACT).generate(question, max_new_tokens=6)) == text


def test_the_pipeline_runs_with_its_default_settings(source, bundle):
    assert continuation(pipeline(bundle), IDS, 1) == expected(source, IDS, 1)


def test_padded_batches(source, bundle):
    ids, mask = np.array([IDS[:9], [0] * 4 + IDS[10:15]]), np.array([[1] * 9, [0] * 4 + [1] * 5])
    inputs = genai.TokenizedInputs(openvino.Tensor(ids), openvino.Tensor(mask))
    result = pipeline(bundle, ATTENTION_BACKEND="SDPA", **EXACT).generate(inputs, max_new_tokens=4, ignore_eos=True)
    assert result.tokens == [expected(source, IDS[:9], 4), expected(source, IDS[10:15], 4)]


def test_the_npu_pipeline_on_the_cpu(source, bundle):
    assert continuation(pipeline(bundle, "NPU", **EMULATED_NPU), IDS, 3) == expected(source, IDS, 3)


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("mistral", {"sliding_window": 6}),
        pytest.param("gemma2", {"sliding_window": 6}, marks=pytest.mark.full),
        pytest.param("llama", {"hidden_size": 80}, marks=pytest.mark.full),
        pytest.param("gpt2", {}, marks=pytest.mark.full),
    ],
)
def test_other_attention_survives_the_pipelines_rewrites(tmp_path, family, config):
    source = tiny_model(tmp_path / "model", family, **config)
    bundle = export(source, tmp_path / "out")
    assert continuation(pipeline(bundle, **EXACT), IDS, 8) == expected(source, IDS, 8)
    np.testing.assert_allclose(llmc.load(bundle, threads=1).logits(IDS), reference_logits(source, IDS), atol=1e-4)


@pytest.mark.parametrize(
    "family",
    ["granite4", *(pytest.param(name, marks=pytest.mark.full) for name in ("lfm2", "qwen3_5", "mamba", "qwen2_moe"))],
)
def test_mixtures_and_hybrids_in_the_pipeline(tmp_path, family):
    source = family_model(tmp_path / "model", family)
    pipe = pipeline(export(source, tmp_path / "out"), **EXACT)
    for prompt in (IDS[:12], IDS, IDS[:7]):
        assert continuation(pipe, prompt, 6) == expected(source, prompt, 6)
    ids, mask = np.array([IDS[:9], [0] * 4 + IDS[10:15]]), np.array([[1] * 9, [0] * 4 + [1] * 5])
    inputs = genai.TokenizedInputs(openvino.Tensor(ids), openvino.Tensor(mask))
    replies = pipe.generate(inputs, max_new_tokens=4, ignore_eos=True).tokens
    assert replies == [expected(source, IDS[:9], 4), expected(source, IDS[10:15], 4)]


def test_llmc_runs_the_folder(source, bundle):
    np.testing.assert_allclose(llmc.load(bundle, threads=1).logits(IDS), reference_logits(source, IDS), atol=1e-4)


def test_equal_exports_have_equal_bytes(source, bundle, tmp_path, caplog):
    assert export(source, tmp_path / "again").manifest.files == bundle.manifest.files
    assert "LLMPipeline splits" not in caplog.text and "does not render" not in caplog.text


def test_each_generation_setting_reaches_the_pipeline_or_a_warning(tmp_path, caplog):
    source = tiny_model(tmp_path / "model", vocab_size=300)
    (first,) = expected(source, IDS, 1)
    settings = {"eos_token_id": first, "min_new_tokens": 3, "max_new_tokens": 999, "suppress_tokens": [3]}
    (source / "generation_config.json").write_text(json.dumps(settings))
    pipe = pipeline(export(source, tmp_path / "out"), **EXACT)
    assert "LLMPipeline will not apply max_new_tokens, suppress_tokens from" in caplog.text
    reply = pipe.generate(openvino.Tensor(np.array([IDS])), max_new_tokens=3).tokens[0]
    assert len(reply) == 3 and first not in reply


def test_a_template_that_the_pipeline_renders_otherwise_is_reported(tmp_path, caplog):
    source = tiny_model(tmp_path / "model")  # its template indexes a string
    bundle, chat = export(source, tmp_path / "out"), [{"role": "user", "content": "hi"}]
    rendered = genai.Tokenizer(bundle.path / "openvino-genai").apply_chat_template(chat, True)
    assert ("does not render" in caplog.text) == (rendered != "<s>u:hi</s>a:")


@pytest.mark.full
@pytest.mark.parametrize("rotate", [False, True])
def test_a_real_model_answers_on_the_cpu_and_the_emulated_npu(tmp_path, rotate):
    options = {"precision": "A16W4", "shapes": "1t1024c", "rotate": rotate, "calibration_tokens": 256}
    bundle = export("HuggingFaceTB/SmolLM2-135M-Instruct", tmp_path / "out", **options)
    on_cpu, on_npu = (
        str(pipeline(bundle, device, **properties).generate("What is the capital of France?", max_new_tokens=12))
        for device, properties in (("CPU", FLOAT32), ("NPU", EMULATED_NPU))
    )
    assert on_cpu == on_npu
    assert rotate or "Paris" in on_cpu  # rotated without calibration, this small model starts with small talk
