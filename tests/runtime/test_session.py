import json

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import llmc
from tests.support.models import reference_logits, tiny_model
from tests.support.runtime_bundles import WAYS, edit_weights, export, export_tiny, greedy_ids, random_ids

PROMPT = random_ids(6)


@pytest.fixture(scope="module")
def session(llama):
    return llmc.load(llama.path, threads=1)


def test_a_prompt_over_the_cache_is_refused_at_the_call(session):
    for call in (session.generate, session.logits):
        with pytest.raises(llmc.InputError, match=r"33 tokens.*holds 32.*--shapes 8t64c,1t64c"):
            call(random_ids(33))


@pytest.mark.parametrize(
    ("length", "asked", "given", "reason"),
    [(6, 4, 4, "length"), (6, 0, 0, "length"), (25, 7, 7, "length"), (25, None, 7, "context"), (32, 5, 1, "context")],
)
def test_a_reply_says_why_it_ended(llama, session, length, asked, given, reason):
    reply = session.generate(random_ids(length), asked, stop_ids=[])
    assert reply.stop_reason is None
    assert [piece.id for piece in reply] == llama.greedy(random_ids(length), given)
    assert (list(reply), reply.stop_reason) == ([], reason)


@pytest.mark.parametrize("pad_id", [None, 0, 299])
def test_no_token_is_taken_for_padding(llama, tmp_path, way, pad_id):
    copy = llama.copy(tmp_path)
    copy.replace_file("generation_config.json", json.dumps({"eos_token_id": [299], "pad_token_id": pad_id}))
    session, prompt = llmc.load(copy.path, **way), [0, 0, 5, 299, 0, 299]
    copy.assert_logits(session, prompt)
    assert greedy_ids(session, prompt, 4) == llama.greedy(prompt, 4)


def test_stop_ids_from_both_configs_count(llama, tmp_path):
    prompts = [random_ids(6, seed) for seed in range(2)]
    in_config, in_generation_config = (llama.greedy(prompt, 1)[0] for prompt in prompts)
    assert in_config != in_generation_config
    source = tiny_model(tmp_path / "source", eos_token_id=in_config)
    (source / "generation_config.json").write_text(json.dumps({"eos_token_id": [299, in_generation_config]}))
    session = llmc.load(export(source, tmp_path, targets=["onnx"]).path)
    for prompt in prompts:
        reply = session.generate(prompt)
        assert (list(reply), reply.stop_reason) == ([], "stop")


def test_chat_messages_get_the_generation_prompt(llama, session):
    messages, tokenizer = [{"role": "user", "content": "hi"}], AutoTokenizer.from_pretrained(llama.source)
    ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    assert tokenizer.decode(ids).endswith("a:")
    assert greedy_ids(session, messages, 5) == llama.greedy(ids, 5)


def test_the_stream_joins_to_the_whole_decoding(llama, session):
    tokenizer = AutoTokenizer.from_pretrained(llama.source)
    for seed in range(10):
        reply = session.generate("the 🙂", temperature=2, seed=seed)
        pieces = list(reply)
        whole = tokenizer.decode([piece.id for piece in pieces], skip_special_tokens=True)
        assert "".join(piece.text for piece in pieces) == reply.text == whole


def test_a_stop_string_ends_the_reply_before_it(session):
    pieces = list(session.generate(PROMPT, stop_ids=[]))
    text, edge = "".join(piece.text for piece in pieces), sum(len(piece.text) for piece in pieces[:8])
    stop = text[edge - 1 : edge + 1]
    reply = session.generate(PROMPT, stop=stop, stop_ids=[])
    assert ("".join(piece.text for piece in reply), reply.stop_reason) == (text[: text.index(stop)], "stop")


def test_rows_beyond_the_tokenizer_are_never_chosen(tmp_path):
    def favour_spare_rows(weights):
        head = weights["lm_head.weight"]
        head[310], head[311] = 100 * head[0], -100 * head[0]

    source = tiny_model(tmp_path / "source")
    edit_weights(source, favour_spare_rows)
    exported = export(source, tmp_path, targets=["onnx"])
    session = llmc.load(exported.path)
    assert session.logits(PROMPT)[-1].argmax() in (310, 311)
    assert greedy_ids(session, PROMPT, 10) == exported.greedy(PROMPT, 10)
    assert max(piece.id for piece in session.generate(PROMPT, temperature=1, seed=0, stop_ids=[])) < 300


def test_the_models_own_sampling_settings_apply(llama, tmp_path):
    copy = llama.copy(tmp_path)
    copy.replace_file("generation_config.json", '{"do_sample": true, "temperature": 5.0, "top_k": 3}')
    session = llmc.load(copy.path)
    firsts = {next(session.generate(PROMPT, seed=seed)).id for seed in range(40)}
    assert firsts == set(np.argsort(reference_logits(llama.source, PROMPT)[-1, :300])[-3:])
    assert list(session.generate(PROMPT, seed=1)) == list(session.generate(PROMPT, seed=1))


def test_a_repetition_penalty_gives_transformers_tokens(llama, session):
    prompt = PROMPT + llama.greedy(PROMPT, 8)
    expected = AutoModelForCausalLM.from_pretrained(llama.source).generate(
        torch.tensor([prompt]), max_new_tokens=18, repetition_penalty=3.0, suppress_tokens=list(range(300, 320))
    )[0, len(prompt) :]
    penalized = [piece.id for piece in session.generate(prompt, repetition_penalty=3.0)]
    assert penalized == [token for token in expected.tolist() if token != 299] != llama.greedy(prompt, len(penalized))


def test_drafting_changes_no_token(tmp_path):
    # With few tokens to choose from, the reply repeats itself often, but not always in the same way.
    exported = export_tiny(tmp_path, shapes="8t96c,1t96c", vocab_size=6, bos_token_id=None, eos_token_id=None)
    prompts = [[token % 6 for token in random_ids(40, seed)] for seed in range(2)]
    expected = [exported.greedy(prompt, 56) for prompt in prompts]
    for way in WAYS.values():
        session = llmc.load(exported.path, **way)
        replies = [session.generate(prompt) for prompt in prompts]
        assert [[piece.id for piece in reply] for reply in replies] == expected
        accepted = sum(reply.stats.accepted_tokens for reply in replies)
        assert 0 < accepted < sum(reply.stats.drafted_tokens for reply in replies)
        plain, drafted = (session.generate(prompts[0], temperature=0.3, seed=0, draft=draft) for draft in (None, True))
        assert list(plain) == list(drafted)
        assert plain.stats.drafted_tokens == 0 < drafted.stats.drafted_tokens


def test_a_bundle_without_a_tokenizer_works_on_ids(llama, tmp_path):
    copy = llama.copy(tmp_path)
    copy.replace_file("tokenizer.json", None)
    session = llmc.load(copy.path)
    piece = next(session.generate(np.array(PROMPT)))
    assert (piece.id, piece.text) == (reference_logits(llama.source, PROMPT)[-1].argmax(), "")
    with pytest.raises(llmc.InputError, match="no tokenizer"):
        session.generate("hello")


@pytest.mark.parametrize("prompt", ["", [], [320], [-1], [1.0], [True], [[1, 2]], ["a"], None, b"hi", 5, "\udc80"])
def test_a_bad_prompt_is_refused_at_the_call(session, prompt):
    with pytest.raises(llmc.InputError):
        session.generate(prompt)


@pytest.mark.parametrize(("name", "value"), [("max_new_tokens", -1), ("seed", -1), ("stop", [""]), ("top_p", 2)])
def test_a_bad_setting_is_refused_at_the_call(session, name, value):
    with pytest.raises(llmc.InputError, match=name):
        session.generate(PROMPT, **{name: value})


@pytest.mark.full
def test_a_real_model_recalls_a_fact_from_800_tokens_back(tmp_path):
    model = "HuggingFaceTB/SmolLM2-360M-Instruct"
    filler = "".join(f"On day {day} the weather was mild and the ferry left on time. " for day in range(1, 49))
    question = f"The password for the harbour gate is 'blue walrus'. {filler}\nWhat is the password for the gate?"
    messages = [{"role": "user", "content": question}]
    options = {"precision": "A16W8", "shapes": "256t1024c,1t1024c", "verify": False}
    bundle = llmc.export(model, output=tmp_path / "bundle", **options)
    ids = bundle.load().encode(messages)
    assert len(ids) >= 800
    reference = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    expected = reference.generate(torch.tensor([ids]), max_new_tokens=16, do_sample=False)[0, len(ids) :]
    text = AutoTokenizer.from_pretrained(model).decode(expected, skip_special_tokens=True)
    assert "blue walrus" in text
    for static in (False, True):
        assert "".join(piece.text for piece in bundle.load(static=static).generate(messages, 16)) == text
