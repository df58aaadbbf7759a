"""A model's generation config, against transformers' own `generate`."""

import json

import pytest
import torch
from transformers import AutoModelForCausalLM, GenerationConfig

import llmc
from llmc.exporter.text_files import write_text_files
from tests.support.runtime_bundles import export_tiny, random_ids

# With few tokens to choose from, replies repeat themselves, so drafts are made and bans bite.
VOCABULARY = 8
PROMPTS = [[token % 7 for token in random_ids(length, seed)] for seed, length in enumerate([12, 12, 12, 1])]
GREEDY_CASES = [
    {"suppress_tokens": [1, 2, 4000]},
    {"begin_suppress_tokens": [0, 1, 2, 3, 4, 5]},
    {"no_repeat_ngram_size": 4},
    {"encoder_no_repeat_ngram_size": 2},
    {"repetition_penalty": 3.0},
    {"encoder_repetition_penalty": 0.2},
    {"bad_words_ids": [[1], [2, 2], [3, 0], [5, 4, 4], [6]], "eos_token_id": 6},
    {"sequence_bias": [[[1], -2.0], [[2, 3], 9.0], [[0, 5], 1.5]], "repetition_penalty": 2.0},
    {"min_new_tokens": 9, "min_length": 30, "eos_token_id": [1, 2, 3, 4]},
    {"min_length": 18, "eos_token_id": [1, 2, 3, 4]},
    {"max_new_tokens": 5, "max_length": 14},
    {"max_length": 19, "max_new_tokens": None},
    {"forced_bos_token_id": 7, "begin_suppress_tokens": [0, 1, 2, 3, 4]},
    {"forced_eos_token_id": 7, "eos_token_id": 7},
    {"exponential_decay_length_penalty": [3, 1.5], "eos_token_id": 7},
    # These filters leave one token, so the draw is known.
    {"do_sample": True, "typical_p": 1e-6},
    {"do_sample": True, "epsilon_cutoff": 0.99, "suppress_tokens": [1]},
]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    sizes = {"vocab_size": VOCABULARY, "bos_token_id": None, "eos_token_id": None}
    return export_tiny(tmp_path_factory.mktemp("fields"), shapes="8t64c,1t64c", targets=["onnx"], **sizes)


def load_with(model, settings, folder, config=None):
    """Loads the model with the generation config that an export writes for these settings."""
    (folder / "source").mkdir()
    if settings is not None:
        (folder / "source/generation_config.json").write_text(json.dumps(settings))
    write_text_files(folder / "source", config or {}, folder, False)
    model.replace_file("generation_config.json", (folder / "generation_config.json").read_text())
    return llmc.load(model.path, threads=1)


def transformers_reply(network, prompt, settings):
    reply = network.generate(torch.tensor([prompt]), GenerationConfig(**settings))[0, len(prompt) :].tolist()
    stop_ids = torch.tensor(settings.get("eos_token_id", [])).flatten().tolist()
    return reply[:-1] if reply[-1] in stop_ids else reply


def test_every_field_of_transformers_is_on_exactly_one_list():
    from llmc.runtime.generation_fields import HARMLESS, HONOURED, WARNED_OF

    assert sorted([*HONOURED, *HARMLESS, *WARNED_OF]) == sorted(GenerationConfig().to_dict())
    compared_elsewhere = {"temperature", "top_k", "top_p", "min_p", "eta_cutoff", "stop_strings"}
    assert {name for case in GREEDY_CASES for name in case} | compared_elsewhere == HONOURED


@pytest.mark.parametrize("case", GREEDY_CASES, ids=lambda case: "+".join(case))
def test_an_honoured_field_gives_transformers_reply(model, tmp_path, case):
    network, settings = AutoModelForCausalLM.from_pretrained(model.source), {"max_new_tokens": 30} | case
    plain = {"max_new_tokens": 30} | {name: case[name] for name in case.keys() & {"eos_token_id"}}
    expected = [transformers_reply(network, prompt, settings) for prompt in PROMPTS]
    assert expected != [transformers_reply(network, prompt, plain) for prompt in PROMPTS]
    session = load_with(model, settings, tmp_path)
    for draft in (False, True):
        assert [[piece.id for piece in session.generate(prompt, draft=draft)] for prompt in PROMPTS] == expected


def test_a_ban_rejects_drafted_tokens(model, tmp_path):
    settings = {"no_repeat_ngram_size": 6, "max_new_tokens": 48}
    session, network = load_with(model, settings, tmp_path), AutoModelForCausalLM.from_pretrained(model.source)
    replies = [session.generate(prompt, draft=True) for prompt in PROMPTS]
    for prompt, reply in zip(PROMPTS, replies, strict=True):
        assert [piece.id for piece in reply] == transformers_reply(network, prompt, settings)
    assert 0 < sum(reply.stats.accepted_tokens for reply in replies) < sum(r.stats.drafted_tokens for r in replies)


def test_a_field_that_is_not_applied_is_named_at_export_and_at_load(model, tmp_path, caplog):
    load_with(model, {"num_beams": 4, "guidance_scale": 1.5, "use_cache": False, "token_healing": False}, tmp_path)
    assert caplog.text.count("sets guidance_scale, num_beams, which llmc does not apply") == 2


def test_an_older_config_json_counts_but_its_spelled_out_defaults_do_not(model, tmp_path, caplog):
    config = {"text_config": GenerationConfig._get_default_generation_params() | {"suppress_tokens": [0, 1, 2, 3]}}
    reply = [piece.id for piece in load_with(model, None, tmp_path, config).generate(PROMPTS[0])]
    assert (len(reply), min(reply) > 3, "does not apply" in caplog.text) == (64 - 12, True, False)


def test_the_users_length_goes_over_the_models(model, tmp_path, caplog):
    session = load_with(model, {"max_length": 10}, tmp_path)
    assert [len(list(session.generate([1], limit))) for limit in (None, 15)] == [9, 15]
    assert len(list(session.generate(PROMPTS[0]))) == 64 - 12
    assert "max_length of 10" in caplog.text


@pytest.mark.parametrize(
    "settings",
    [{"suppress_tokens": "all"}, {"min_new_tokens": -1}, {"bad_words_ids": [3]}, {"sequence_bias": [[3, 1.0]]}],
    ids=str,
)
def test_a_malformed_field_is_refused_by_name(model, tmp_path, settings):
    with pytest.raises(llmc.InputError, match=f"generation_config.json: {next(iter(settings))} must be"):
        load_with(model, settings, tmp_path)


def test_banning_every_token_is_an_error(model, tmp_path):
    with pytest.raises(llmc.InputError, match="bans every token"):
        list(load_with(model, {"suppress_tokens": list(range(VOCABULARY))}, tmp_path).generate([1]))
