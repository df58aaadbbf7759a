import json
from importlib import import_module

import numpy as np
import pytest
from safetensors.torch import load_file, save_file
from tokenizers import normalizers, processors

import llmc
from llmc.compiler.weights.base import StoredWeight
from llmc.runtime.text import Tokenizer
from tests.support import op_suite
from tests.support.families import SHARED_CACHE
from tests.support.models import (
    BOS_ID,
    EOS_ID,
    TOKENIZER_SIZE,
    reference_greedy,
    reference_logits,
    tiny_model,
    tiny_tokenizer,
)
from tests.support.op_suite import op
from tests.support.programs import random_ids
from tests.targets.test_ops import per_token

pytest.importorskip("executorch")
engine = import_module("llmc.runtime.engines.executorch_llm")  # registers the kernels
stock = import_module("executorch.extension.llm.runner")

TARGET = "executorch-llm"
PROMPT = "the rain in the south is not the same"  # several steps of 8 tokens


def export(folder, tmp_path, **options):
    defaults = {"targets": TARGET, "precision": "FP32", "shapes": "8t48c"}
    return llmc.export(folder, output=tmp_path / "out", **defaults | options)


def stock_pieces(bundle, prompt, count=-1):
    folder, pieces = bundle.path / TARGET, []
    runner = stock.TextLLMRunner(str(folder / "model.pte"), str(folder / "tokenizer.json"))
    runner.generate(prompt, stock.GenerationConfig(echo=False, max_new_tokens=count, temperature=0), pieces.append)
    return pieces


def ascii_model(folder, family="llama", **config):
    """The runner's Python callback fails on a part of a character, so the rows of other bytes are zero."""
    folder, tokenizer = tiny_model(folder, family, vocab_size=TOKENIZER_SIZE, **config), tiny_tokenizer()
    weights = load_file(folder / "model.safetensors")
    others = [token for token in range(TOKENIZER_SIZE) if not tokenizer.decode([token]).strip("\0").isascii()]
    for weight in weights.values():
        if len(weight) == TOKENIZER_SIZE:
            weight[others] = 0
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("llama", {}),
        ("mistral", {"sliding_window": 6}),
        pytest.param("gpt2", {}, marks=pytest.mark.full),
        pytest.param("phi", {}, marks=pytest.mark.full),
        pytest.param("qwen3", {}, marks=pytest.mark.full),
        pytest.param("gemma3_text", {"sliding_window": 6}, marks=pytest.mark.full),
    ],
)
def test_the_stock_runner_and_llmc_s_own_match_transformers(tmp_path, caplog, family, config):
    folder = ascii_model(tmp_path / "model", family, **config)
    bundle = export(folder, tmp_path)
    assert bundle.report["verification"]["targets"][TARGET]["ran"]
    assert "LLM runner" not in caplog.text
    session, ids = llmc.load(bundle), random_ids(48, vocabulary=TOKENIZER_SIZE)
    for text in (ids, ids[:11] + ids[30:]):  # the second overwrites a part of the cache
        np.testing.assert_allclose(session.logits(text), reference_logits(folder, text), atol=2e-5)

    tokenizer = Tokenizer(bundle.path)
    expected = reference_greedy(folder, tokenizer.encode(PROMPT), 6, stop_ids=())
    assert stock_pieces(bundle, PROMPT, 6) == [tokenizer.decode([token], True) for token in expected]
    assert [piece.id for piece in session.generate(PROMPT, 6, temperature=0, stop_ids=[])] == expected


def test_every_op_takes_a_dynamic_token_count(tmp_path):
    """Only what feeds an attention is computed for all tokens. With a window of 1, attention gives its values back."""

    def through_attention(x):
        cases = {}
        for name, node in per_token(x).items():
            head = op.reshape(op("to_float", node) if node.dtype == "int" else node, 1, node.size)
            cases[name] = op("attention", head, head, head, scale=1e-6, window=1)
        return cases

    assert op_suite.failures(tmp_path, op_suite.Setup(TARGET, "FP32", 2e-5), through_attention) == {}


@pytest.mark.parametrize(
    ("precision", "width", "options"),
    [
        ("A8W4", 64, {"group_size": 32, "overrides": {"embed_tokens": "int4"}}),
        ("A8W4", 57, {"overrides": {"embed_tokens": "int4"}}),
        ("A8W8", 64, {}),
        pytest.param("FP16", 64, {}, marks=pytest.mark.full),
    ],
)
def test_each_precision_computes_the_quantized_program(tmp_path, precision, width, options):
    sizes = {"hidden_size": width, "head_dim": 16, "intermediate_size": 2 * width + width % 2}
    folder = tiny_model(tmp_path / "model", "qwen2", tie_word_embeddings=True, **sizes)
    bundle = export(folder, tmp_path, precision=precision, calibration="none", **options)
    error = bundle.report["verification"]["targets"][TARGET]["flexible"]["error"]
    assert error < (1e-5 if precision == "FP16" else 0.04)
    assert (b"embedding_4bit" in (bundle.path / TARGET / "model.pte").read_bytes()) == (precision == "A8W4")


@pytest.mark.full
def test_layers_that_share_keys_and_values_share_one_cache(tmp_path):
    folder, ids = tiny_model(tmp_path / "model", **SHARED_CACHE), random_ids(30)
    bundle = export(folder, tmp_path)
    assert len(bundle.manifest.targets[TARGET].interface.states) < 2 * bundle.manifest.model.layers
    np.testing.assert_allclose(llmc.load(bundle).logits(ids), reference_logits(folder, ids), atol=1e-4)


def test_a_tied_table_is_stored_once(tmp_path):
    folder = tiny_model(tmp_path / "model", tie_word_embeddings=True, vocab_size=16384, hidden_size=256)
    options = {"precision": "A8W4", "method": "rtn", "verify": False}
    size = (export(folder, tmp_path, **options).path / TARGET / "model.pte").stat().st_size
    table = 16384 * 256  # in 8 bits
    assert table < size < 1.5 * table


def test_the_runner_stops_at_the_model_s_stop_tokens(tmp_path, caplog):
    folder = ascii_model(tmp_path / "model")
    reply = reference_greedy(folder, tiny_tokenizer().encode(PROMPT), 3, stop_ids=())
    settings = {"bos_token_id": BOS_ID, "eos_token_id": [reply[2]], "repetition_penalty": 1.2}
    (folder / "generation_config.json").write_text(json.dumps(settings))
    bundle = export(folder, tmp_path, verify=False)
    assert "ExecuTorch's LLM runner will not apply repetition_penalty" in caplog.text
    assert len(stock_pieces(bundle, PROMPT, 12)) == 1 + reply.index(reply[2], 1)
    module = engine.bindings._load_for_executorch(str(bundle.path / TARGET / "model.pte"))
    expected = {
        "get_eos_ids": [reply[2], EOS_ID],
        "get_bos_id": [BOS_ID],
        "get_max_seq_len": [8],
        "get_max_context_len": [48],
    }
    assert {name: module.run_method(name, []) for name in expected} == expected


def test_a_reply_cannot_run_past_the_cache(tmp_path):
    folder = ascii_model(tmp_path / "model")
    prompt = len(tiny_tokenizer().encode(PROMPT))
    whole_steps = export(folder, tmp_path / "whole", shapes="32t32c", verify=False)
    assert len(stock_pieces(whole_steps, PROMPT)) == 32 - prompt
    with pytest.raises(RuntimeError):
        stock_pieces(export(folder, tmp_path, shapes="8t32c", verify=False), PROMPT)


@pytest.mark.parametrize(
    ("change", "value", "warning"),
    [
        ("post_processor", processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", BOS_ID)]), None),
        ("normalizer", normalizers.NFKD(), "tokenizer"),
    ],
    ids=["alike", "unlike"],
)
def test_the_export_tries_the_tokenizer_in_the_runner_s_library(tmp_path, caplog, change, value, warning):
    folder, tokenizer = tiny_model(tmp_path / "model"), tiny_tokenizer()
    setattr(tokenizer.backend_tokenizer, change, value)
    tokenizer.save_pretrained(folder)
    export(folder, tmp_path, verify=False)
    warnings = [message for message in caplog.messages if "LLM runner" in message]
    assert [warning and warning in message for message in warnings] == [True] * bool(warning), warnings


@pytest.mark.parametrize(
    ("family", "options", "message"),
    [
        ("gemma2", {}, "cannot soft-cap scores.*layers.0"),
        ("bloom", {}, "does not support ALiBi"),
        ("llama", {"precision": "A16W4"}, "no precision A16W4. Choose from A8W4"),
        ("llama", {"cache_precision": "int8"}, "cannot hold its KV cache in int8"),
    ],
)
def test_what_the_runner_cannot_serve_is_refused_before_a_weight_is_read(
    tmp_path, monkeypatch, family, options, message
):
    folder = tiny_model(tmp_path / "model", family)
    monkeypatch.setattr(StoredWeight, "read_rows", lambda *_: pytest.fail("a weight was read"))
    with pytest.raises(llmc.UnsupportedError, match=message):
        export(folder, tmp_path, **options)


@pytest.mark.full
def test_the_stock_runner_answers_from_a_real_model(tmp_path):
    options = {"precision": "A8W4", "shapes": "256t1024c", "calibration_tokens": 2048}
    bundle = export("HuggingFaceTB/SmolLM2-135M-Instruct", tmp_path, **options)
    prompt = Tokenizer(bundle.path).render_chat([{"role": "user", "content": "What is the capital of France?"}])
    pieces = stock_pieces(bundle, prompt, 500)
    assert "Paris" in "".join(pieces)
    assert pieces.index("<|im_end|>") == len(pieces) - 1
