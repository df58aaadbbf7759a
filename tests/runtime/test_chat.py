import pytest

import llmc
from llmc.runtime.chat import Chat
from tests.support.runtime_bundles import greedy_ids


def user(text):
    return {"role": "user", "content": text}


def test_each_turn_reuses_the_cache_and_equals_a_fresh_session(llama, way):
    chat = Chat(llmc.load(llama.path, **way), system="x")
    first = chat.send("hi", 2)
    list(first)
    history = [{"role": "system", "content": "x"}, user("hi"), {"role": "assistant", "content": first.text}]
    assert chat.messages == history
    second = chat.send("so", 2)
    assert [piece.id for piece in second] == greedy_ids(llmc.load(llama.path, **way), [*history, user("so")], 2)
    assert second.stats.reused_tokens >= first.stats.prompt_tokens


def test_old_turns_make_way_and_the_system_prompt_stays(llama, caplog):
    chat = Chat(llmc.load(llama.path), system="x")
    for text in "1234":
        list(chat.send(text, 0))
    assert "Dropped" not in caplog.text
    list(chat.send("5", 0))
    assert "Dropped the oldest turn" in caplog.text
    assert [message["content"] for message in chat.messages if message["role"] != "assistant"] == list("x2345")


def test_a_message_that_can_never_fit_loses_no_history(llama):
    chat = Chat(llmc.load(llama.path))
    list(chat.send("hi", 2))
    before = chat.messages
    with pytest.raises(llmc.InputError, match="cache holds 32"):
        chat.send("z" * 40)
    assert chat.messages == before


def test_a_stopped_reply_counts_as_far_as_it_was_read(llama):
    chat = Chat(llmc.load(llama.path))
    reply = chat.send("hi", stop_ids=[])
    read = "".join(next(reply).text for _ in range(5))
    assert read and chat.messages[-1] == {"role": "assistant", "content": read}


def test_a_model_without_a_template_cannot_chat(llama, tmp_path):
    copy = llama.copy(tmp_path)
    copy.replace_file("chat_template.jinja", None)
    with pytest.raises(llmc.InputError, match="no chat template"):
        Chat(llmc.load(copy.path))
