"""A token's logits are the same bits across steps, threads, kernel sets, drafting, reuse and restoring."""

import numpy as np
import pytest
from hypothesis import Phase, given, settings, strategies as st

import llmc
from llmc.runtime.engines.native.library import kernel_sets
from tests.support.native_builds import MODELS
from tests.support.runtime_bundles import greedy_ids, random_ids

CONTEXT = 320
# Each turn drops some of the text so far, adds some tokens, and asks for the last few rows.
turns = st.tuples(st.sampled_from([0, 0, 1, 3, 30, 150]), st.sampled_from([1, 1, 2, 7, 41, 130]), st.integers(1, 9))


def fresh_logits(session, ids):
    session.reset()
    return session.logits(ids)


@pytest.mark.parametrize("name", MODELS)
def test_random_sessions_give_a_fresh_sessions_bits(exported, tmp_path, name):
    bundle = exported(name)
    reference = llmc.load(bundle, threads=1)

    @settings(max_examples=5, phases=[Phase.generate])
    @given(st.lists(turns, min_size=8, max_size=12), st.integers(1, 5))
    def check(turns, threads):
        session, text = llmc.load(bundle, threads=threads), random_ids(200, seed=threads)
        for seed, (dropped, added, keep) in enumerate(turns):
            text = (text[: max(len(text) - dropped, 0)] + random_ids(added, seed))[: CONTEXT - 10]
            expected, keep = fresh_logits(reference, text), min(keep, len(text))
            assert session.decoder.logits(text, keep).tobytes() == expected[-keep:].tobytes()
            if seed % 3 == 1:
                session.save(tmp_path / "saved")
                session = llmc.load(bundle, threads=threads % 3 + 1)
                session.restore(tmp_path / "saved")
                assert session.decoder.cached_tokens == len(text)

    check()


@pytest.mark.parametrize("name", MODELS)
def test_drafting_changes_no_token(exported, name):
    session, prompt = llmc.load(exported(name), threads=2), random_ids(12) * 20
    assert greedy_ids(session, prompt, 60, draft=True) == greedy_ids(session, prompt, 60, draft=False)


def test_a_repeatable_reply_reuses_every_shared_token(exported):
    session, prompt = llmc.load(exported("dense")), random_ids(150)
    alone = list(session.generate(prompt, 6, logprobs=2, stop_ids=[], repeatable=True))
    session.reset()
    session.prefill(prompt[:101])
    reply = session.generate(prompt, 6, logprobs=2, stop_ids=[], repeatable=True)
    assert (list(reply), reply.stats.reused_tokens) == (alone, 101)


@pytest.mark.parametrize("name", MODELS)
def test_every_kernel_set_gives_the_portable_ones_bits(exported, monkeypatch, name):
    ids, found = random_ids(270), {}
    for kernels in kernel_sets():
        monkeypatch.setenv("LLMC_NATIVE_KERNELS", kernels)
        session = llmc.load(exported(name), threads=1)
        found[kernels] = np.concatenate([session.logits(ids), session.decoder.logits([*ids, 5], 1)]).tobytes()
    assert {name for name, bits in found.items() if bits != found["portable"]} == set()
