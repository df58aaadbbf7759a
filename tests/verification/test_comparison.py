import math
import random

import pytest
import torch
from torch.nn import functional

from llmc.verification.comparison import LogitError, Loss, drift, rms, stage_error, summarize


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def test_blocks_in_any_order_give_the_figures_of_whole_logits():
    ids = torch.randint(50, (2, 6))
    expected = 8 * torch.randn(12, 50) + 100
    actual = expected + 3 * torch.randn(12, 50) - 30
    blocks = [(slice(row, row + 4), column) for row in (0, 4, 8) for column in range(0, 50, 7)]
    random.Random(0).shuffle(blocks)
    loss = Loss(ids)
    for rows, start in blocks:
        loss.add(rows, start, expected[rows, start : start + 7], actual[rows, start : start + 7])

    def perplexity(logits):
        return float(functional.cross_entropy(logits.view(2, 6, 50)[:, :-1].flatten(0, 1), ids[:, 1:].flatten()).exp())

    p, q = expected.log_softmax(1), actual.log_softmax(1)
    whole = {
        "tokens": 12,
        "kl": float((p.exp() * (p - q)).sum(1).mean()),
        "top1": float((p.argmax(1) == q.argmax(1)).float().mean()),
        "perplexity": perplexity(actual),
        "reference_perplexity": perplexity(expected),
    }
    assert 0 < whole["top1"] < 1
    assert summarize([loss]) == pytest.approx(whole, rel=1e-4)


def test_a_shift_counts_only_for_a_slice_of_the_logits():
    logits, error = torch.randn(3, 40), LogitError(3)
    error.add(slice(0, 3), 0, logits, logits + 1)
    assert rms(error.by_token()) < 1e-3
    assert rms(error.by_token(whole_rows=False)) > 0.5


def test_a_huge_first_token_hides_no_error_in_the_others():
    given, update = torch.randn(2, 16, 32)
    given[0] *= 1e5
    assert rms(stage_error(given, given + update, given + 0.5 * update)) > 0.4


def test_a_large_residual_stream_hides_no_dropped_layer():
    given, update = 30 * torch.randn(16, 32), torch.randn(16, 32)
    assert rms(stage_error(given, given + update, given)) > 0.3


def test_values_that_are_not_numbers_pass_no_tolerance():
    expected = torch.randn(4, 8)
    actual = expected.clone()
    actual[2, 3] = math.nan
    assert rms(stage_error(expected, expected, actual)) == drift(expected, actual) == math.inf


def test_drift_allows_for_a_rescaled_stream():
    hidden = torch.randn(64, 256)
    assert drift(hidden, hidden / 64) < 1e-6
    assert drift(hidden, (hidden + 0.1 * torch.randn(64, 256)) / 64) == pytest.approx(0.1, rel=0.1)
