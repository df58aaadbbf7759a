import json
from importlib import import_module

import numpy as np
import pytest
from tokenizers import normalizers

import llmc
from llmc.runtime.text import Tokenizer
from tests.support.families import family_model
from tests.support.models import EOS_ID, reference_greedy, reference_logits, tiny_model, tiny_tokenizer
from tests.support.programs import random_ids

import_module("llmc.runtime.engines.ort_support")  # turns ONNX Runtime's telemetry off first
genai = pytest.importorskip("onnxruntime_genai")


def stock_reply(model, prompts, count):
    parameters = genai.GeneratorParams(model)
    parameters.set_search_options(max_length=len(prompts[0]) + count, do_sample=False, batch_size=len(prompts))
    generator = genai.Generator(model, parameters)
    generator.append_tokens(np.array(prompts, np.int32))
    while not generator.is_done():
        generator.generate_next_token()
    return [generator.get_sequence(row)[len(prompts[0]) :].tolist() for row in range(len(prompts))]


@pytest.mark.parametrize("family", ["llama3", "gemma2", "gpt2", "phi", "lfm2", "qwen3_5", "granite4"])
def test_the_stock_runtime_and_llmc_s_own_match_transformers(tmp_path, family):
    folder = family_model(tmp_path / "model", family)
    bundle = llmc.export(folder, output=tmp_path / "out", targets="onnx-genai", precision="FP32", shapes="8t32c")
    assert bundle.report["verification"]["targets"]["onnx-genai"]["ran"]
    ids = random_ids(21)
    np.testing.assert_allclose(llmc.load(bundle).logits(ids), reference_logits(folder, ids), atol=2e-5)

    model = genai.Model(str(bundle.path / "onnx-genai"))
    prompts = [[0, EOS_ID, *ids[:9]], ids[10:]]
    expected = [reference_greedy(folder, prompt, 6, vocab_size=320) for prompt in prompts]
    assert stock_reply(model, prompts[:1], 6) == expected[:1]
    assert stock_reply(model, prompts, 6) == expected


def test_the_stock_runtime_gives_every_token_s_logits_on_request(tmp_path):
    folder, ids = tiny_model(tmp_path / "model"), random_ids(21)
    options = {"targets": "onnx-genai", "precision": "FP32", "shapes": "8t32c", "all_logits": True}
    bundle = llmc.export(folder, output=tmp_path / "out", **options)
    model = genai.Model(str(bundle.path / "onnx-genai"))
    generator = genai.Generator(model, genai.GeneratorParams(model))
    generator.append_tokens(np.array(ids, np.int32))
    np.testing.assert_allclose(generator.get_output("logits")[0], reference_logits(folder, ids), atol=2e-5)
    assert stock_reply(model, [ids], 6) == [reference_greedy(folder, ids, 6, vocab_size=320)]
    assert [piece.id for piece in llmc.load(bundle).generate(ids, 6)] == reference_greedy(folder, ids, 6)


PLAIN_TEMPLATE = "{% for m in messages %}{{ m.role }}:{{ m.content }}{{ eos_token }}{% endfor %}"


@pytest.mark.parametrize(
    ("template", "normalizer", "warning"),
    [
        (PLAIN_TEMPLATE, None, None),
        (PLAIN_TEMPLATE.replace("m.content", "m.content | wordwrap(5)"), None, "does not render"),
        (PLAIN_TEMPLATE, normalizers.Prepend("_"), "into other tokens"),
    ],
    ids=["alike", "template", "tokenizer"],
)
def test_the_export_tries_the_text_files_in_the_stock_runtime(tmp_path, caplog, template, normalizer, warning):
    folder, tokenizer = tiny_model(tmp_path / "model"), tiny_tokenizer()
    tokenizer.backend_tokenizer.normalizer = normalizer
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    llmc.export(folder, output=tmp_path / "out", targets="onnx-genai", precision="FP32", shapes="8t32c", verify=False)
    warnings = [message for message in caplog.messages if "onnxruntime-genai" in message]
    assert [warning in message for message in warnings] == [True] * bool(warning)


def test_each_generation_setting_reaches_the_stock_runtime_or_a_warning(tmp_path, caplog):
    folder, prompt = tiny_model(tmp_path / "model"), random_ids(5)
    (first,) = reference_greedy(folder, prompt, 1, stop_ids=(), vocab_size=320)
    settings = {"eos_token_id": first, "min_length": 8, "suppress_tokens": [3]}
    (folder / "generation_config.json").write_text(json.dumps(settings))
    options = {"targets": "onnx-genai", "precision": "FP32", "shapes": "8t32c", "verify": False}
    bundle = llmc.export(folder, output=tmp_path / "out", **options)
    assert "onnxruntime-genai will not apply suppress_tokens from" in caplog.text
    (reply,) = stock_reply(genai.Model(str(bundle.path / "onnx-genai")), [prompt], 3)
    assert len(reply) == 3 and first not in reply


def test_the_stock_runtime_answers_from_a_real_model(tmp_path):
    options = {"targets": "onnx-genai", "precision": "A8W4", "method": "rtn", "verify": False}
    bundle = llmc.export("HuggingFaceTB/SmolLM2-135M-Instruct", output=tmp_path / "out", **options)
    model = genai.Model(str(bundle.path / "onnx-genai"))
    tokenizer = genai.Tokenizer(model)
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    ids = tokenizer.encode(tokenizer.apply_chat_template(json.dumps(messages), add_generation_prompt=True)).tolist()
    assert ids == Tokenizer(bundle.path).encode_chat(messages)
    (reply,) = stock_reply(model, [ids], 40)
    assert "Paris" in tokenizer.decode(reply)
    assert len(reply) < 40
    text = "It's 12345.\n\n  def f(x):\tnaïve 日本語 🙂"
    assert tokenizer.encode(text).tolist() == Tokenizer(bundle.path).encode(text, True)
