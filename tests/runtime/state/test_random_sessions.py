"""Seeded random shapes, chunks, prompts, going back and saved state, on the real engines against transformers."""

import numpy as np
import pytest
from hypothesis import Phase, given, settings, strategies as st

import llmc
from tests.support.families import FAMILIES, HYBRIDS, MIXTURES, SHARED_CACHE
from tests.support.models import tiny_model
from tests.support.runtime_bundles import WAYS, export, greedy_ids, random_ids

MODELS = {
    "dense": FAMILIES["llama3"],
    "rings": FAMILIES["gemma3"] | {"layer_types": ["sliding_attention", "full_attention", "sliding_attention"]},
    "only-rings": FAMILIES["mistral"] | {"sliding_window": 3},
    "shared": SHARED_CACHE,
    "experts": MIXTURES["qwen2_moe"],
    "convolutions": HYBRIDS["lfm2"] | {"layer_types": ["conv", "full_attention", "conv"]},
    "delta-net": HYBRIDS["qwen3_5"] | {"layer_types": ["linear_attention", "full_attention", "linear_attention"]},
    "mamba-2": HYBRIDS["granite4"] | {"layer_types": ["mamba", "attention", "mamba"]},
    "only-recurrent": HYBRIDS["mamba"],
}

shapes = st.builds("{}t{}c".format, st.sampled_from([1, 2, 5, 8]), st.sampled_from([8, 13, 24]))
longest = st.builds("{}t48c".format, st.sampled_from([1, 5, 8]))
shape_lists = st.builds(lambda last, rest: [last, *rest], longest, st.lists(shapes, max_size=2, unique=True))
# Each turn drops some of the text so far, adds some tokens, and asks for a reply.
turns = st.tuples(st.sampled_from([0, 0, 1, 4, 9, 20, 48]), st.integers(0, 20), st.integers(1, 9))


@pytest.mark.parametrize("examples", [2, pytest.param(15, marks=pytest.mark.full)])
@pytest.mark.parametrize("model", MODELS)
def test_random_shapes_chunks_and_prompts_match_transformers(tmp_path_factory, model, examples):
    source = tiny_model(tmp_path_factory.mktemp("source"), **{"num_hidden_layers": 3} | MODELS[model])

    @settings(max_examples=examples, phases=[Phase.generate])
    @given(shape_lists, st.integers(1, 3), st.lists(turns, min_size=8, max_size=12))
    def check(shapes, chunks, turns):
        folder = tmp_path_factory.mktemp("random")
        exported = export(source, folder, ",".join(shapes), chunks)
        sessions = {name: llmc.load(exported.path, **way) for name, way in WAYS.items()}
        text = random_ids(30, seed=99)
        for seed, (dropped, added, count) in enumerate(turns):
            prompt = (text[: max(len(text) - dropped, 0)] + random_ids(added, seed))[:48] or [0]
            reply = exported.greedy(prompt, min(count, max(48 - len(prompt), 1)))
            text = prompt + reply
            for name, session in sessions.items():
                assert greedy_ids(session, prompt, count) == reply, name
                if seed % 4 == 1:  # another session goes on from here
                    session.save(folder / "saved")
                    sessions[name] = restored = llmc.load(exported.path, **WAYS[name])
                    restored.restore(folder / "saved")
                    assert restored.decoder.cached_prefix(text) >= len(text) - 1
                    np.testing.assert_allclose(
                        *(item.decoder.logits(text[:48], 1) for item in (session, restored)), atol=2e-4
                    )
                if seed % 4 == 3:
                    exported.assert_logits(session, prompt)

    check()
