import json
from importlib import import_module

import numpy as np
import pytest

import llmc
from llmc.runtime.text import Tokenizer
from tests.support.models import EOS_ID, reference_greedy, reference_logits, tiny_model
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


@pytest.mark.parametrize(
    ("family", "config"), [("llama", {}), ("gemma2", {"sliding_window": 6}), ("gpt2", {}), ("phi", {})]
)
def test_the_stock_runtime_and_llmc_s_own_match_transformers(tmp_path, family, config):
    folder = tiny_model(tmp_path / "model", family, **config)
    bundle = llmc.export(folder, output=tmp_path / "out", targets="onnx-genai", precision="FP32", shapes="8t32c")
    assert bundle.report["verification"]["targets"]["onnx-genai"]["ran"]
    ids = random_ids(21)
    np.testing.assert_allclose(llmc.load(bundle).logits(ids), reference_logits(folder, ids), atol=2e-5)

    model = genai.Model(str(bundle.path / "onnx-genai"))
    prompts = [[0, EOS_ID, *ids[:9]], ids[10:]]
    expected = [reference_greedy(folder, prompt, 6, vocab_size=320) for prompt in prompts]
    assert stock_reply(model, prompts[:1], 6) == expected[:1]
    assert stock_reply(model, prompts, 6) == expected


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
