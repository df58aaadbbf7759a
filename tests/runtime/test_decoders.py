"""Windows, caches and masks on the real engines, against transformers."""

import threading
import time

import numpy as np
import pytest

import llmc
from llmc.runtime.stages import StageRunner
from tests.support.models import reference_logits, tiny_model
from tests.support.runtime_bundles import WAYS, edit_weights, export, export_tiny, greedy_ids, random_ids


def assert_every_length(exported, way):
    session = llmc.load(exported.path, **way)
    assert session.static == way["static"]
    ids = random_ids(session.context)
    expected = reference_logits(exported.source, ids)
    for length in range(1, len(ids) + 1):
        np.testing.assert_allclose(session.logits(ids[:length]), expected[:length], atol=2e-4, err_msg=f"{length=}")
        session.reset()
        assert greedy_ids(session, ids[:length], 1) == [expected[length - 1, :300].argmax()]


def test_llama_matches_at_every_prompt_length(llama, way):
    assert_every_length(llama, way)


@pytest.mark.parametrize(
    ("model_type", "shapes", "config"),
    [
        ("qwen2", "8t32c,1t32c", {}),
        ("llama", "7t30c", {}),
        ("llama", "1t12c", {}),
        ("llama", "8t16c,1t32c", {}),
        ("llama", "8t32c,1t8c,1t20c", {}),
        ("mistral", "4t32c,1t32c", {"sliding_window": 6}),
        ("gemma3_text", "8t32c", {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}),
    ],
    ids=["qwen2", "prefill-only", "decode-only", "small-prefill-cache", "small-decode-caches", "window", "alternating"],
)
def test_any_mix_of_shapes_matches_at_every_length_and_decodes_to_the_end(tmp_path, model_type, shapes, config):
    exported = export_tiny(tmp_path, model_type, shapes, **config)
    prompt = random_ids(3)
    expected = exported.greedy(prompt, llmc.Bundle.open(exported.path).manifest.context - 3)
    for way in WAYS.values():
        assert_every_length(exported, way)
        assert greedy_ids(llmc.load(exported.path, **way), prompt, None) == expected


def test_a_reused_cache_gives_what_a_fresh_one_does(llama, way):
    session = llmc.load(llama.path, **way)
    a, b = random_ids(20, seed=1), random_ids(9, seed=2)
    steps = [(a, 0), (a, 20), (a[:11], 10), (a[:11] + b, 11), (b, 0), (a, 0), (a + b[:6], 20), (a + b[:6] + a[:3], 26)]
    for prompt, reused in steps:
        reply = session.generate(prompt, 3, temperature=0, stop_ids=[])
        assert [piece.id for piece in reply] == llama.greedy(prompt, 3)
        assert reply.stats.reused_tokens == reused


def test_dropped_and_interleaved_streams_do_not_disturb_each_other(llama, way):
    session = llmc.load(llama.path, **way)
    a, b = random_ids(10, seed=1), random_ids(13, seed=2)
    next(session.generate(a + b))
    first, second = (session.generate(prompt, 8, stop_ids=[]) for prompt in (a, b))
    pairs = []
    for one, other in zip(first, second, strict=True):
        pairs.append((one.id, other.id))
        session.logits(b[:5])
    assert pairs == list(zip(llama.greedy(a, 8), llama.greedy(b, 8), strict=True))


def test_two_sessions_share_no_state(llama, way):
    one, other = llmc.load(llama.path, **way), llmc.load(llama.path, **way)
    a, b = random_ids(10, seed=1), random_ids(13, seed=2)
    logits = one.logits(a)
    kept = logits.copy()
    other.logits(b)
    other.close()
    reply = one.generate(a, 6, stop_ids=[])
    assert [piece.id for piece in reply] == llama.greedy(a, 6)
    assert reply.stats.reused_tokens == 9
    np.testing.assert_array_equal(logits, kept)


def test_an_interrupt_between_chunks_leaves_the_cache_true(llama, monkeypatch):
    session = llmc.load(llama.path, static=True)
    ids = random_ids(31)
    session.logits(ids[:27])
    run = StageRunner.run

    def interrupted(runner, x, *rest):
        if runner.stage.layers == [1]:
            raise KeyboardInterrupt
        return run(runner, x + 1 if runner.stage.caches else x, *rest)  # what it half wrote must not count

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(StageRunner, "run", interrupted)
        greedy_ids(session, ids, 1)  # this window moves back over three cached tokens
    logits = session.decoder.logits(ids[:28], 1)
    np.testing.assert_allclose(logits[0], reference_logits(llama.source, ids[:28])[-1], atol=2e-4)


@pytest.mark.parametrize("action", ["close", "reset"])
def test_closing_from_another_thread_never_changes_a_reply(llama, way, action, monkeypatch):
    session, prompt = llmc.load(llama.path, **way), random_ids(5)
    threads, feed = [], type(session.decoder)._feed

    def interrupt():
        threads.append(threading.Thread(target=getattr(session, action)))
        threads[-1].start()
        time.sleep(0.01)  # long enough for it to finish, unless it has to wait for the step

    def feed_and_interrupt(decoder, ids, *rest):
        if len(ids) % 5 == 2:
            interrupt()
        yield from feed(decoder, ids, *rest)

    monkeypatch.setattr(type(session.decoder), "_feed", feed_and_interrupt)
    assert greedy_ids(session, prompt, 12, draft=False) == llama.greedy(prompt, 12)
    assert len(threads) == 2
    for thread in threads:
        thread.join()


def test_logits_that_are_not_finite_are_an_error_and_leave_no_trace(tmp_path):
    source = tiny_model(tmp_path / "source", rms_norm_eps=0.0)  # so a zero embedding normalizes to NaN
    edit_weights(source, lambda weights: weights["model.embed_tokens.weight"][7].zero_())
    exported = export(source, tmp_path)
    for way in WAYS.values():
        session = llmc.load(exported.path, **way)
        with pytest.raises(llmc.Error, match="not finite"):
            list(session.generate([1, 2, 3, 7, *range(10, 30)]))
        exported.assert_logits(session, [1, 2, 3])


def test_a_repeated_prompt_rounds_exactly_as_it_did(llama, way):
    decoder, ids = llmc.load(llama.path, **way).decoder, random_ids(12)
    first = decoder.prefill(ids)[0].copy()
    decoder.logits([*ids, 5], 1)
    np.testing.assert_array_equal(decoder.prefill(ids)[0], first)


def test_many_short_and_long_rewinds_keep_a_sliding_window_true(tmp_path):
    layers = {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
    exported = export_tiny(tmp_path, "gemma3_text", "16t200c,1t200c", **layers)
    texts = [random_ids(190)]
    for seed, kept in enumerate([185, 180, 186, 30, *range(36, 90, 3), 2], start=1):
        texts.append(texts[-1][:kept] + random_ids(10, seed))
    expected = [reference_logits(exported.source, ids)[-3:] for ids in texts]
    for way in WAYS.values():
        decoder = llmc.load(exported.path, **way).decoder
        np.testing.assert_allclose([decoder.logits(ids, 3) for ids in texts], expected, atol=2e-4, err_msg=str(way))
