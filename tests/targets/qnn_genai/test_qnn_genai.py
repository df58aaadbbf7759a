"""The `qnn-genai` folder in stock onnxruntime-genai, on Qualcomm's emulator and on the CPU."""

import json
import shutil
from dataclasses import replace
from functools import cache
from importlib import import_module

import numpy as np
import pytest

import llmc
from llmc.errors import InputError, UnsupportedError
from llmc.exporter.targets import with_context_shapes
from llmc.inputs.options import ExportOptions
from llmc.targets.qnn_genai.target import QnnGenAiTarget
from tests.support.families import ATTENTION_VARIANTS, SHARED_CACHE
from tests.support.models import EOS_ID, reference_logits, tiny_model
from tests.support.programs import divergence, random_ids

import_module("llmc.runtime.engines.ort_support")  # turns ONNX Runtime's telemetry off first
genai = pytest.importorskip("onnxruntime_genai")

TARGET, STEP, CONTEXT, PAD_ID = "qnn-genai", 8, 48, 320
SETTINGS = {"targets": TARGET, "precision": "A16W8", "shapes": "8t48c,1t48c", "calibration_tokens": 2048}
IDS = [0, EOS_ID, *random_ids(38, vocabulary=298)]  # the first two are usual choices for a pad id


def export(model, folder, **options):
    return llmc.export(model, output=folder / "bundle", **SETTINGS | {"verify": False} | options)


@cache
def register_provider():
    plugin = import_module("onnxruntime_qnn")
    genai.register_execution_provider_library(plugin.get_ep_name(), plugin.get_library_path())


def stock_model(folder, device="npu"):
    register_provider()
    config = genai.Config(str(folder))
    if device == "cpu":
        config.clear_providers()
        config.overlay(
            json.dumps({"model": {"decoder": {"session_options": {"session.disable_cpu_ep_fallback": "0"}}}})
        )
    return genai.Model(config)


def generator(model, **search):
    parameters = genai.GeneratorParams(model)
    parameters.set_search_options(**search)
    return genai.Generator(model, parameters)


def stock_reply(model, prompts, count):
    """Returns the greedy tokens after `prompts`, which are appended in turn, and the logits that chose each."""
    running, tokens, rows = generator(model, do_sample=False, min_length=CONTEXT), [], []
    for prompt in prompts:
        running.append_tokens(prompt)
    while len(tokens) < count:
        rows.append(running.get_logits().reshape(-1)[:PAD_ID].copy())
        running.generate_next_token()
        tokens += running.get_next_tokens().tolist()
    return tokens, np.stack(rows)


def assert_matches_transformers(source, model, prompts, count, limit=0.002):
    """Each token must be transformers' choice, or nearly tie with it."""
    prompt = [token for part in prompts for token in part]
    tokens, logits = stock_reply(model, prompts, count)
    expected = np.asarray(reference_logits(source, prompt + tokens[:-1]))[len(prompt) - 1 :].copy()
    assert divergence(expected, logits) < limit
    expected[:, EOS_ID] = -np.inf
    assert (expected.max(1) - expected[np.arange(count), tokens]).max() < 2 * limit**0.5


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="module")
def compiled(llama, tmp_path_factory):
    """Two chunks and two head slices, in binaries that the emulator can load."""
    own = QnnGenAiTarget.capabilities
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(QnnGenAiTarget, "capabilities", lambda self: replace(own(self), head_slice_elements=192 * 64))
        options = {"socs": "sm8650", "share_weights": False, "htp_performance": "balanced", "chunks": 2}
        return export(llama, tmp_path_factory.mktemp("compiled"), verify=True, **options)


@pytest.fixture(scope="module")
def packed(compiled, tmp_path_factory):
    return llmc.pack(compiled, tmp_path_factory.mktemp("packed") / "bundle")


@pytest.fixture(scope="module")
def stock(packed, tmp_path_factory):
    """The packed folder alone, moved and otherwise unchanged."""
    return stock_model(shutil.copytree(packed.path / TARGET, tmp_path_factory.mktemp("app") / "model"))


@pytest.mark.parametrize("lengths", [[1], [STEP], [19], [3, 1, 14]], ids=str)
def test_the_stock_runtime_gives_transformers_tokens_from_the_binaries(llama, stock, lengths):
    ends = np.cumsum(lengths)
    assert_matches_transformers(
        llama, stock, [IDS[end - size : end] for size, end in zip(lengths, ends, strict=True)], 8
    )


def test_llmc_computes_the_same_logits_up_to_the_last_slot(packed, stock):
    prompt, session = IDS[: CONTEXT - STEP], llmc.load(packed)
    tokens, logits = stock_reply(stock, [prompt], STEP)
    steps = [session.decoder.logits(prompt + tokens[:count], 1) for count in range(STEP)]
    np.testing.assert_array_equal(logits, np.concatenate(steps))


def test_a_second_turn_follows_the_first(llama, stock):
    running = generator(stock, do_sample=False, min_length=CONTEXT)
    running.append_tokens(IDS[:5])
    for _ in range(3):
        running.generate_next_token()
    reply = running.get_sequence(0)[STEP:].tolist()
    running.append_tokens([reply[-1], *IDS[5:16]])  # the runtime has not fed the last token that it sampled
    expected = reference_logits(llama, IDS[:5] + reply + IDS[5:16])[-1:]
    assert divergence(expected, running.get_logits().reshape(1, -1)[:, :PAD_ID]) < 0.002
    with pytest.raises(RuntimeError, match="not supported"):  # the graphs' count of tokens could not follow it
        running.rewind_to(2)


def test_sampling_never_gives_the_pad_id_and_stops_at_the_context(stock):
    search = {"do_sample": True, "temperature": 100.0, "top_k": PAD_ID + 1, "repetition_penalty": 1.5}
    running = generator(stock, min_length=CONTEXT, **search)
    running.append_tokens(IDS[:3])
    assert running.get_logits().reshape(-1)[PAD_ID] < -1e20
    while not running.is_done():
        running.generate_next_token()
    sequence = running.get_sequence(0).tolist()
    assert len(sequence) == CONTEXT and PAD_ID not in sequence[STEP:]


def test_a_packed_folder_has_binaries_and_no_second_copy_of_their_weights(compiled, packed, tmp_path):
    assert "without onnxruntime-genai" in compiled.report["verification"]["targets"][TARGET]["note"]
    assert {path.stem for path in (packed.path / TARGET).glob("*.weights")} == {"embedding", "tables"}
    decoder = json.loads((packed.path / TARGET / "genai_config.json").read_text())["model"]["decoder"]
    assert decoder["session_options"]["provider_options"][0]["QNN"]["htp_performance_mode"] == "balanced"
    on_npu = [step["filename"] for step in decoder["pipeline"][0].values() if "session_options" not in step]
    assert len(on_npu) == 6 and all(name.endswith(".sm8650.onnx") for name in on_npu)
    with pytest.raises(InputError, match="export without --soc"):
        llmc.pack(compiled, tmp_path / "portable", soc="none")


def test_the_self_test_passes_on_the_emulator_and_names_a_corrupted_chunk(packed, tmp_path):
    assert llmc.verify(packed, self_test=True, device="npu")["passed"]
    binary = shutil.copytree(packed.path, tmp_path / "bundle") / TARGET / "chunk1_1t48c.sm8650.bin"
    binary.write_bytes(binary.read_bytes()[::-1])
    with pytest.raises(llmc.QualityError, match=r"failed\.\n  chunk1 \(.*\nDamaged"):
        llmc.verify(tmp_path / "bundle", self_test=True, device="npu")


MODELS = {
    "gemma2": {"model_type": "gemma2", "sliding_window": 6},
    "gpt2": {"model_type": "gpt2"},  # its embedding reads positions
    "bloom": ATTENTION_VARIANTS["bloom"],
    "sinks": ATTENTION_VARIANTS["sinks"],
    "shared": SHARED_CACHE,  # with two head sizes, one of which does not divide the cache
}


@pytest.mark.parametrize(
    "name", [name if name == "gemma2" else pytest.param(name, marks=pytest.mark.full) for name in MODELS]
)
def test_without_a_chip_the_portable_graphs_run_on_the_emulator_and_the_cpu(tmp_path, name):
    source = tiny_model(tmp_path / "model", **MODELS[name])
    bundle = export(source, tmp_path, chunks=2, calibration_window=CONTEXT)
    for device in ("npu", "cpu"):
        assert_matches_transformers(source, stock_model(bundle.path / TARGET, device), [IDS[:5], IDS[5:21]], 12, 0.01)


def test_lengths_that_would_count_the_padding_are_not_applied(tmp_path, caplog):
    source = tiny_model(tmp_path / "model", num_hidden_layers=1)
    settings = {"min_length": 4, "max_length": 30, "pad_token_id": 0, "do_sample": True, "top_k": 7}
    (source / "generation_config.json").write_text(json.dumps(settings))
    config = json.loads((export(source, tmp_path).path / TARGET / "genai_config.json").read_text())
    assert "will not apply max_length, min_length" in caplog.text
    assert (config["search"]["max_length"], config["search"]["top_k"]) == (CONTEXT, 7)
    assert config["model"]["pad_token_id"] == PAD_ID


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shapes": "8t16c,8t48c,1t48c"}, "the same cache size. Use --shapes 8t48c,1t48c"),
        ({"shapes": "1t48c"}, "one shape for the prompt.*Use --shapes 24t48c,1t48c"),
        ({"shapes": "8t44c,1t44c"}, "multiple of the prompt's step.*Use --shapes 8t48c,1t48c"),
        ({"shapes": "48t48c,1t48c"}, "twice as long. Use --shapes 24t48c,1t48c"),
        ({"socs": ["sm8650", "sm8750"]}, "for one chip"),
    ],
)
def test_options_that_the_stock_runtime_cannot_take_are_refused(llama, tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        export(llama, tmp_path, dry_run=True, **options)


def test_a_context_gets_one_cache_size_also_beside_a_target_that_takes_several():
    options = with_context_shapes(ExportOptions(model="any", targets=["qnn", "qnn-genai"], context=4096))
    assert list(map(str, options.shapes)) == ["256t4096c", "1t4096c"]


def test_models_that_the_stock_runtime_cannot_run_are_refused(tmp_path):
    with pytest.raises(UnsupportedError, match="LongRoPE"):
        export(tiny_model(tmp_path / "longrope", **ATTENTION_VARIANTS["longrope"]), tmp_path, dry_run=True)
    sizes = {"qk_nope_head_dim": 16, "qk_rope_head_dim": 8, "head_dim": 8, "v_head_dim": 16, "kv_lora_rank": 16}
    latent = tiny_model(tmp_path / "latent", "deepseek_v3", first_k_dense_replace=2, num_key_value_heads=4, **sizes)
    with pytest.raises(UnsupportedError, match="keys of size 24 and values of size 16"):
        export(latent, tmp_path, dry_run=True)
