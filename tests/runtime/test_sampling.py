import numpy as np
import pytest
import torch
import transformers

from llmc.errors import InputError
from llmc.runtime.sampling import Sampler, Sampling

LOGITS = np.random.default_rng(0).normal(0, 2.5, 2000).astype(np.float32)


def transformers_probabilities(logits, settings, history):
    steps = [
        transformers.RepetitionPenaltyLogitsProcessor(float(settings.repetition_penalty)),
        transformers.TemperatureLogitsWarper(float(settings.temperature)),
        transformers.TopKLogitsWarper(settings.top_k or len(logits)),
        transformers.TopPLogitsWarper(settings.top_p),
        transformers.MinPLogitsWarper(settings.min_p),
    ]
    if settings.typical_p < 1:
        steps.append(transformers.TypicalLogitsWarper(settings.typical_p))
    if settings.epsilon_cutoff:
        steps.append(transformers.EpsilonLogitsWarper(settings.epsilon_cutoff))
    if settings.eta_cutoff:
        steps.append(transformers.EtaLogitsWarper(settings.eta_cutoff))
    scores = torch.tensor(logits)[None]
    for step in steps:
        scores = step(torch.tensor([history]), scores)
    return scores.softmax(-1)[0].numpy()


@pytest.mark.parametrize("temperature", [0.3, 1.0, 2.0])
@pytest.mark.parametrize(
    "filters",
    [
        {},
        {"top_k": 7},
        {"top_p": 0.9},
        {"top_p": 0.0},
        {"min_p": 0.05},
        {"top_k": 50, "top_p": 0.8, "min_p": 0.1},
        {"typical_p": 0.6},
        {"epsilon_cutoff": 0.01},
        {"epsilon_cutoff": 0.99},
        {"eta_cutoff": 0.01},
        {"top_k": 50, "typical_p": 0.9, "epsilon_cutoff": 0.003, "eta_cutoff": 0.02},
    ],
    ids=str,
)
def test_filters_keep_the_tokens_that_transformers_keeps(temperature, filters):
    settings = Sampling(temperature, **filters)
    tokens, weights = Sampler(settings).candidates(LOGITS)
    probabilities = np.zeros(len(LOGITS))
    probabilities[tokens] = weights / weights.sum()
    np.testing.assert_allclose(probabilities, transformers_probabilities(LOGITS, settings, [0]), rtol=1e-4, atol=1e-12)


def test_draws_follow_the_penalized_distribution():
    logits, history = np.array([2.0, 1.0, -0.5, 0.0, -4.0], np.float32), [0, 2, 2]
    settings = Sampling(0.8, top_k=4, repetition_penalty=1.7)
    sampler = Sampler(settings, seed=1)
    counts = np.bincount([sampler(logits, history) for _ in range(8000)], minlength=5)
    np.testing.assert_allclose(counts / 8000, transformers_probabilities(logits, settings, history), atol=0.015)
    assert counts[4] == 0


def test_a_seed_repeats_its_draws_and_another_does_not():
    def draws(seed):
        sampler = Sampler(Sampling(1.0), seed)
        return [sampler(LOGITS, [0]) for _ in range(20)]

    assert draws(3) == draws(3) != draws(4)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("settings", [Sampling(1e-300), Sampling(5.0, top_k=1), Sampling(1.0, min_p=1.0)], ids=str)
def test_extreme_settings_choose_the_top_token(settings):
    assert Sampler(settings)(LOGITS, [0]) == LOGITS.argmax()


def test_equal_logits_survive_top_p():
    tokens, _ = Sampler(Sampling(1.0, top_p=0.5)).candidates(np.zeros(10, np.float32))
    assert len(tokens) == 5


@pytest.mark.parametrize(
    ("defaults", "chosen", "expected"),
    [
        ({}, {}, Sampling()),
        ({"temperature": 0.6, "repetition_penalty": 1.1}, {}, Sampling(0, repetition_penalty=1.1)),
        ({"do_sample": True, "temperature": 0.6, "top_p": 0.9}, {}, Sampling(0.6, 50, 0.9)),
        ({"do_sample": True, "top_k": 20}, {"temperature": 0, "top_k": None}, Sampling(0, 20)),
        ({}, {"top_p": 0.5}, Sampling(1.0, top_p=0.5)),
        ({}, {"temperature": 0.7}, Sampling(0.7)),
    ],
)
def test_the_users_settings_go_over_the_models(defaults, chosen, expected):
    assert Sampling.resolve(defaults, **chosen) == expected


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("temperature", -1),
        ("temperature", float("nan")),
        ("temperature", "hot"),
        ("top_k", 1.5),
        ("top_k", -1),
        ("top_p", 1.1),
        ("min_p", -0.1),
        ("repetition_penalty", 0),
    ],
)
def test_a_bad_setting_is_refused_by_name(name, value):
    with pytest.raises(InputError, match=name):
        Sampling.resolve({}, **{name: value})
