"""The `mediatek` folder, driven by a model of MediaTek's runner and by llmc's own session."""

import json
import shutil
import subprocess
import time
from dataclasses import replace

import numpy as np
import pytest
from tokenizers import Tokenizer as Backend
from tokenizers.normalizers import NFKD
from tokenizers.processors import TemplateProcessing

import llmc
from llmc.compiler.checkpoint import open_checkpoint
from llmc.compiler.weights import StoredWeight
from llmc.runtime.text import Tokenizer
from llmc.targets.mediatek import TARGET, method
from llmc.verification.probe import SAMPLE
from tests.support.executorch_files import calls, methods
from tests.support.mediatek_exports import export
from tests.support.mediatek_runner import FLAGS, Runner, launch, mean_kl
from tests.support.models import BOS_ID, EOS_ID, reference_greedy, reference_logits, tiny_model, tiny_tokenizer
from tests.support.programs import random_ids

IDS = random_ids(64, vocabulary=290)
LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 32.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
full = pytest.mark.full


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("model"), rope_parameters=LLAMA3)


@pytest.fixture(scope="module")
def bundle(model, tmp_path_factory):
    return export(model, tmp_path_factory.mktemp("bundle") / "out")


def on_the_runner(bundle, prompt_tokens):
    runner = Runner(bundle.path / "mediatek")
    return np.vstack([runner.prefill(IDS[:prompt_tokens]), *map(runner.decode, IDS[prompt_tokens:])])


@pytest.mark.parametrize("prompt_tokens", [1, 8, 43, 64])
def test_scaled_rope_is_right_up_to_the_last_position(model, bundle, prompt_tokens):
    np.testing.assert_allclose(on_the_runner(bundle, prompt_tokens), reference_logits(model, IDS), atol=2e-4)


def test_integer_files_match_where_the_runners_own_rope_would_not(model, tmp_path):
    bundle = export(model, tmp_path / "out", precision="A16W8")
    unscaled = tiny_model(tmp_path / "unscaled", rope_parameters={"rope_type": "default", "rope_theta": 500.0})
    expected = reference_logits(model, IDS)
    assert (
        mean_kl(expected, on_the_runner(bundle, 43)) < 0.002 < 0.02 < mean_kl(expected, reference_logits(unscaled, IDS))
    )


@pytest.mark.parametrize(
    ("family", "config", "options"),
    [
        ("gemma3_text", {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}, {}),
        ("gpt2", {}, {"shapes": "1t64c"}),
        pytest.param("qwen3", {}, {"shapes": "64t64c,1t64c", "chunks": 1}, marks=full),
        pytest.param("bloom", {}, {}, marks=full),
        pytest.param("phi", {}, {}, marks=full),
        pytest.param("mistral", {"sliding_window": 11}, {}, marks=full),
    ],
)
def test_other_kinds_of_positions_and_windows(family, config, options, tmp_path):
    model = tiny_model(tmp_path / "model", family, **config)
    bundle, expected = export(model, tmp_path / "out", **options), reference_logits(model, IDS)
    np.testing.assert_allclose(on_the_runner(bundle, 43), expected, atol=3e-4)
    np.testing.assert_allclose(llmc.load(bundle).logits(IDS), expected, atol=3e-4)


@pytest.mark.parametrize("layers", [1, pytest.param(11, marks=full)])
def test_a_head_in_slices_is_joined_and_chunks_sort_in_running_order(layers, tmp_path, monkeypatch):
    own = TARGET.capabilities
    monkeypatch.setattr(TARGET, "capabilities", lambda self: replace(own(self), head_slice_elements=64 * 128))
    model = tiny_model(tmp_path / "model", num_hidden_layers=layers)
    bundle = export(model, tmp_path / "out", chunks=layers, shapes="1t64c", verify=False)
    runner = Runner(bundle.path / "mediatek")
    assert runner.flags["model_package_paths"].split(",") == sorted(file.name for file in runner.folder.glob("*.pte"))
    np.testing.assert_allclose(runner.prefill(IDS[:4]), reference_logits(model, IDS[:4]), atol=2e-4)


def test_the_runner_can_bind_its_own_buffers_with_each_cache_in_place(bundle):
    for file in (bundle.path / "mediatek").glob("*.pte"):
        for plan in methods(file).values():
            assert all(plan.values[index].val.allocation_info is None for index in (*plan.inputs, *plan.outputs))
            steps = [item.instr_args.args for item in plan.chains[0].instructions]
            assert all(any(index in args for args in steps) for index in plan.outputs)
            for cache, shifted in zip(plan.inputs[3:], plan.outputs[1:], strict=True):
                reads, writes = ([n for n, args in enumerate(steps) if index in args] for index in (cache, shifted))
                assert max(reads) < min(writes)
                assert set(calls(plan)[min(writes) :]) <= {"aten::cat", "aten::slice_copy", "aten::view_copy"}


def test_a_session_gives_the_models_logits_and_can_go_back(model, bundle):
    with llmc.load(bundle) as session:
        for ids in (IDS[:3], IDS[:21], IDS, [*IDS[:13], *IDS[:9]]):
            np.testing.assert_allclose(session.logits(ids), reference_logits(model, ids), atol=2e-4)
        for prompt in (IDS[:21], [*IDS[:13], 7, 8]):
            reply = [piece.id for piece in session.generate(prompt, 6, temperature=0)]
            assert reply == reference_greedy(model, prompt, 6)


def test_verify_scores_the_files_and_the_export_checks_the_last_position(model, bundle):
    result = llmc.verify(bundle, model, windows=1, window=29)
    assert result["kl"] < 1e-6 and [chunk["name"] for chunk in result["chunks"]] == ["chunk0"]
    checked = json.loads((bundle.path / "report.json").read_text())["verification"]["targets"]["mediatek"]
    assert checked["last_position"] == 63 and checked["kl"] < 1e-6


def test_the_export_names_a_last_chunk_whose_head_is_wrong(model, tmp_path, monkeypatch):
    right = method._logits
    monkeypatch.setattr(method, "_logits", lambda *args: method.unary("tanh", right(*args)))
    with pytest.raises(llmc.QualityError, match=r"chunk1 \(layer 1\) with the head"):
        export(model, tmp_path / "out")


def test_the_script_takes_a_message_to_the_models_reply(model, bundle):
    message = 'it\'s $(touch x) `a` "b" %s \\n\n'
    flags, prompt = launch(bundle.path / "mediatek", message, "--max_response=5")
    assert flags.keys() == FLAGS - {"prompt_model_paths", "gen_model_paths"}
    assert (flags["max_response"], flags["rot_emb_base"], flags["max_token_length"]) == ("5", "500", "64")
    runner, chat = Runner(bundle.path / "mediatek"), [{"role": "user", "content": message}]
    ids = runner.tokenizer().encode(prompt, 1, 0)
    assert ids == Tokenizer(bundle.path).encode_chat(chat)
    assert runner.tokenizer().eos_tok() == EOS_ID
    assert runner.reply(runner.prefill(ids)[-1], 5) == reference_greedy(model, ids, 5)
    assert launch(runner.folder, "--prompt_file=mine.txt")[0]["prompt_file"] == "mine.txt"
    with pytest.raises(subprocess.CalledProcessError):  # the runner would answer the last message again
        launch(runner.folder, "--max_response=5", message)


def test_the_script_tells_the_model_the_device_s_date(model, tmp_path):
    source = shutil.copytree(model, tmp_path / "model")
    template = source / "chat_template.jinja"
    template.write_text("It's {{ strftime_now('%d %b %Y') }}.\n" + template.read_text())
    folder = export(source, tmp_path / "out", shapes="1t64c", verify=False).path / "mediatek"
    assert time.strftime("%d %b %Y") not in (folder / "run.sh").read_text()
    assert launch(folder, "Hi")[1].startswith(time.strftime("It's %d %b %Y.\n"))


def test_the_start_token_comes_once_and_the_stop_token_is_the_one_that_ends_a_turn(model, tmp_path):
    source = shutil.copytree(model, tmp_path / "model")
    backend = Backend.from_file(str(source / "tokenizer.json"))
    backend.add_special_tokens(["<turn>", *(f"<extra{number}>" for number in range(25))])
    backend.post_processor = TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS_ID)])
    backend.save(str(source / "tokenizer.json"))
    template = source / "chat_template.jinja"
    template.write_text(template.read_text().replace("{{ eos_token }}", "<turn>'"))
    (source / "generation_config.json").write_text(json.dumps({"eos_token_id": [EOS_ID, 300]}))
    bundle = export(source, tmp_path / "out", shapes="1t64c", verify=False)
    tokenizer, (_, prompt) = Runner(bundle.path / "mediatek").tokenizer(), launch(bundle.path / "mediatek", "Hi")
    assert tokenizer.encode(prompt, 1, 0) == Tokenizer(bundle.path).encode_chat([{"role": "user", "content": "Hi"}])
    assert (tokenizer.eos_tok(), tokenizer.vocab_size()) == (300, 320)


def test_the_export_warns_of_a_tokenizer_that_the_runner_cannot_follow(tmp_path, caplog):
    source, tokenizer = tiny_model(tmp_path / "model", num_hidden_layers=1), tiny_tokenizer()
    tokenizer.backend_tokenizer.normalizer = NFKD()
    tokenizer.save_pretrained(source)
    export(source, tmp_path / "out", shapes="1t64c", chunks=1, verify=False)
    assert "It takes only text" in caplog.text


LONG_ROPE = {
    "rope_parameters": {
        "rope_type": "longrope",
        "rope_theta": 1e4,
        "short_factor": [1.0] * 8,
        "long_factor": [2.0] * 8,
    },
    "original_max_position_embeddings": 32,
}
LATENT = {"kv_lora_rank": 16, "q_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 8}


@pytest.mark.parametrize(
    ("family", "config", "options", "message"),
    [
        ("llama", {"num_hidden_layers": 4}, {"chunks": 3}, "4 layers do not divide into 3. Set --chunks to 1, 2, 4"),
        ("llama", {}, {"shapes": "8t64c"}, "Use --shapes 8t64c,1t64c"),
        ("llama", {}, {"shapes": "8t32c,1t32c,8t64c,1t64c"}, "with the same cache size"),
        ("llama", {}, {"precision": "A8W4"}, "no precision A8W4"),
        ("llama", {}, {"socs": "mt6991"}, "Use -p A16W4 or A16W8"),
        ("llama", {}, {"socs": "mt6991,mt6989", "precision": "A16W4"}, "for one chip"),
        (
            "llama",
            {},
            {"socs": "mt6991", "precision": "A16W4", "overrides": {"*.down_proj": "fp16"}, "dry_run": True},
            "16-bit floats",
        ),
        ("phi3", LONG_ROPE, {}, "LongRoPE.*at most 32c"),
        (
            "deepseek_v3",
            LATENT | {"head_dim": 8, "num_key_value_heads": 4},
            {},
            "one shape for all keys and values.*self_attn",
        ),
    ],
)
def test_what_the_runner_cannot_serve_is_refused_before_any_weight_is_read(
    family, config, options, message, tmp_path, monkeypatch
):
    model, read = tiny_model(tmp_path / "model", family, **config), StoredWeight.read_rows
    matrices = []
    monkeypatch.setattr(StoredWeight, "read_rows", lambda self, *rows: matrices.append(self.name) or read(self, *rows))
    with pytest.raises(llmc.Error, match=message):
        export(model, tmp_path / "out", **options)
    assert matrices == []


def test_auto_chunks_divide_the_layers_and_a_context_gives_one_cache_size(tmp_path, monkeypatch):
    model = tiny_model(tmp_path / "model", num_hidden_layers=9, max_position_embeddings=4096)
    monkeypatch.setattr("llmc.passes.staging._AUTO_CHUNK_BYTES", 1_200_000)  # two chunks would do
    plan = llmc.export(model, targets="mediatek", precision="FP32", context=4096, dry_run=True)
    assert [len(stage.layers) for stage in plan.targets[0].stages if stage.layers] == [3, 3, 3]
    assert plan.shapes == ["256t4096c", "1t4096c"]


@full
def test_smollm2_answers_an_800_token_prompt(tmp_path):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    options = {"precision": "A16W4", "shapes": "256t1024c,1t1024c", "calibration_tokens": 8192}
    bundle = llmc.export(name, output=tmp_path / "out", targets="mediatek", **options)
    runner, tokenizer = Runner(bundle.path / "mediatek"), Tokenizer(bundle.path)
    text = tokenizer.decode(tokenizer.encode(SAMPLE.read_text("utf-8"))[:760])
    _, prompt = launch(runner.folder, f"{text}\n\nNow another matter. What is the capital of France?")
    ids = runner.tokenizer().encode(prompt, 1, 0)
    assert len(ids) >= 800 and ids == tokenizer.encode(prompt)
    logits = runner.prefill(ids)
    kl, reply = mean_kl(reference_logits(open_checkpoint(name).folder, ids), logits), runner.reply(logits[-1], 24)
    print(f"{len(ids)} tokens, KL {kl:.3f}: {tokenizer.decode(reply)!r}")
    assert kl <= 0.2 and "Paris" in tokenizer.decode(reply)
