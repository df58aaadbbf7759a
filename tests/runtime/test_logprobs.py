"""Log-probabilities, the caller's biases, and replies that do not depend on the KV cache."""

import numpy as np
import pytest
from scipy.special import log_softmax

import llmc
from llmc.errors import InputError
from tests.support.families import family_model
from tests.support.models import TOKENIZER_SIZE, reference_logits
from tests.support.runtime_bundles import export, greedy_ids, random_ids


def assert_scores(exported, ids, pieces):
    """`pieces` are those of the last tokens of `ids`."""
    rows = log_softmax(reference_logits(exported.source, ids[:-1]), axis=1)[-len(pieces) :]
    for piece, row in zip(pieces, rows, strict=True):
        best = np.argsort(-row[:TOKENIZER_SIZE])[:3]
        assert list(piece.top_logprobs) == best.tolist()
        np.testing.assert_allclose([piece.logprob, *piece.top_logprobs.values()], row[[piece.id, *best]], atol=3e-4)


def test_log_probabilities_are_the_model_s_own_under_a_bias_and_drafts(llama, way):
    prompt = [7] * 8
    reply = llmc.load(llama.path, **way).generate(prompt, 12, logprobs=3, logit_bias={7: 100}, temperature=0)
    pieces = list(reply)
    assert [piece.id for piece in pieces] == [7] * 12
    assert reply.stats.accepted_tokens
    assert_scores(llama, [7] * 20, pieces)


def test_a_prompt_s_tokens_are_scored_and_a_shared_start_only_once(llama, way):
    session, first = llmc.load(llama.path, **way), random_ids(20)
    second = [*first[:17], *random_ids(3, seed=1)]
    for ids, most_fed in ((first, 20), (second, 4), (first[:9], 1)):
        before = session.decoder.fed_tokens
        pieces = session.score(ids, 3)
        assert session.decoder.fed_tokens - before <= most_fed
        assert [piece.id for piece in pieces] == ids and pieces[0].logprob is None
        assert_scores(llama, ids, pieces[1:])
    assert greedy_ids(session, first[:9], 4) == llama.greedy(first[:9], 4)


def test_a_bias_bans_a_token_and_penalties_count_only_the_reply(llama):
    session, prompt = llmc.load(llama.path), [7, 7, 7]
    [likeliest] = llama.greedy(prompt, 1)
    assert greedy_ids(session, prompt, 1, logit_bias={likeliest: -np.inf}) != [likeliest]
    expected = []
    for _ in range(12):
        row = reference_logits(llama.source, prompt + expected)[-1, :TOKENIZER_SIZE]
        row[7] += 6
        counts = np.bincount(expected, minlength=TOKENIZER_SIZE)
        expected.append(int((row - 0.5 * (counts > 0) - 1.5 * counts).argmax()))
    assert 0 < expected.count(7) < 12
    assert greedy_ids(session, prompt, 12, logit_bias={7: 6}, presence_penalty=0.5, frequency_penalty=1.5) == expected


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"logprobs": -1}, "0 or more"),
        ({"logit_bias": {999: 1}}, "not a token id"),
        ({"logit_bias": {310: 1}}, "not in the tokenizer"),
        ({"logit_bias": {1: float("nan")}}, "ids to numbers"),
        ({"presence_penalty": 3}, "between -2 and 2"),
    ],
)
def test_bad_settings_are_refused_at_the_call(llama, options, cause):
    with pytest.raises(InputError, match=cause):
        llmc.load(llama.path).generate([1], **options)


@pytest.fixture(
    scope="module", params=["llama3", *(pytest.param(name, marks=pytest.mark.full) for name in ("lfm2", "gemma2"))]
)
def roomy(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("roomy")
    return export(family_model(folder / "source", request.param), folder, "16t64c,1t64c,16t256c,1t256c", chunks=1)


def test_a_repeatable_reply_has_the_same_bits_whatever_the_cache_held(roomy, way):
    session, prompt = llmc.load(roomy.path, **way), random_ids(150)

    def answer(ids):
        reply = session.generate(ids, 6, logprobs=2, stop_ids=[], repeatable=True)
        return list(reply), reply.stats.reused_tokens

    alone, _ = answer(prompt)
    session.reset()
    greedy_ids(session, prompt[:101], 3)
    assert answer(prompt) == (alone, 0)
    answer([*prompt[:140], 1, 2, 3])
    again, reused = answer(prompt)
    assert again == alone
    assert reused == 128 or not session.decoder.engine.target.settings.get("pageable", True)
