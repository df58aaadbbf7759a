"""The `openvino-genai` folder, under the stock `LLMPipeline` and under llmc's runtime."""

import json

import numpy as np
import pytest

import llmc
from llmc.runtime.engines.openvino_import import import_without_telemetry
from tests.support.models import CHAT_TEMPLATE, reference_greedy, reference_logits, tiny_model

openvino, genai = map(import_without_telemetry, ("openvino", "openvino_genai"))

IDS = np.random.default_rng(0).integers(0, 298, 20).tolist()
EXACT = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": 1}
EMULATED_NPU = {"NPUW_DEVICES": "CPU", "MAX_PROMPT_LEN": 64, "MIN_RESPONSE_LEN": 64}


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
def test_a_real_model_answers_on_the_cpu_and_the_emulated_npu(tmp_path):
    bundle = export("HuggingFaceTB/SmolLM2-135M-Instruct", tmp_path / "out", precision="A16W4", shapes="1t1024c")
    for device, properties in (("CPU", {}), ("NPU", EMULATED_NPU)):
        pipe = pipeline(bundle, device, **properties)
        assert "Paris" in str(pipe.generate("What is the capital of France?", max_new_tokens=12))
