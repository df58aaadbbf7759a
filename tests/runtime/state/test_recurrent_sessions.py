"""A recurrent state cannot be rewound, so these check how much text a session computes again, and that it is right."""

import pytest

import llmc
from tests.support.families import family_model
from tests.support.runtime_bundles import WAYS, export, greedy_ids, random_ids

# As Qwen3.5's does, it ends a prompt with text that the next turn leaves out.
THINKING = (
    "{% for message in messages %}{{ message.role[0] }}:{{ message.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}a:<think>{% endif %}"
)


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hybrid")
    source = family_model(folder / "source", "qwen3_5")
    (source / "chat_template.jinja").write_text(THINKING)
    return export(source, folder, "8t128c,1t128c")


@pytest.fixture(params=WAYS)
def session(request, exported):
    return llmc.load(exported.path, **WAYS[request.param])


def test_a_chats_next_turn_does_not_start_from_the_first_token(exported, session):
    chat = [{"role": "user", "content": "What is the capital of France?"}]
    first = len(session.encode(chat))
    greedy_ids(session, chat, 4)
    chat += [{"role": "assistant", "content": "Paris."}, {"role": "user", "content": "And of Peru?"}]
    reply = session.generate(chat, 4, temperature=0, stop_ids=[])
    assert [piece.id for piece in reply] == exported.greedy(session.encode(chat), 4)
    assert reply.stats.reused_tokens >= first - len("<think>")


def test_a_rejected_draft_costs_only_its_own_tokens(exported, session, monkeypatch):
    decoder, text, starts = session.decoder, random_ids(40), []
    decoder.prefill(text[:10])
    decoder.logits(text[:30], 1)
    decoder.logits([*text[:32], 1, 2, 3], 5)
    feed = decoder._feed
    monkeypatch.setattr(decoder, "_feed", lambda ids, start, kept: starts.append(start) or feed(ids, start, kept))
    assert decoder.logits(text[:33], 1)[0, :300].argmax() == exported.greedy(text[:33], 1)[0]
    assert starts == [30]


def test_drafts_and_dropped_streams_give_a_fresh_sessions_reply(exported, session, monkeypatch):
    prompt = random_ids(20)
    expected = exported.greedy(prompt, 30)

    def half_right(_drafter, ids, limit):
        return [*expected[len(ids) - len(prompt) :][:2], 1, 2][:limit]

    monkeypatch.setattr("llmc.runtime.drafting.Drafter.propose", half_right)
    dropped = session.generate(prompt, 30, temperature=0, stop_ids=[])
    assert [next(dropped).id for _ in range(5)] == expected[:5]
    reply = session.generate(prompt, 30, temperature=0, stop_ids=[], draft=True)
    assert [piece.id for piece in reply] == expected
    assert 0 < reply.stats.accepted_tokens < reply.stats.drafted_tokens
