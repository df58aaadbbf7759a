import json

import pytest
from hypothesis import given, strategies as st

from llmc.errors import InputError
from tests.support.calibration import CharTokenizer, chat, json_lines, load

USER, REPLY = {"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}
WORSE = {"role": "assistant", "content": "B"}
EXCHANGE, BOTH = ["^[user]Q[assistant]A"], ["^[user]Q[assistant]A", "^[user]Q[assistant]B"]


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"prompt": [USER], "completion": [REPLY]}, EXCHANGE),
        ({"prompt": [USER], "completion": "A"}, EXCHANGE),
        ({"prompt": "Q", "completion": [REPLY]}, EXCHANGE),
        ({"prompt": "Q", "messages": [USER, REPLY]}, EXCHANGE),
        ({"messages": [USER], "response": "A"}, EXCHANGE),
        ({"conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}]}, EXCHANGE),
        ({"conversation": [{"input": "Q", "output": "A"}]}, EXCHANGE),
        ({"dialog": ["Q", "A"]}, EXCHANGE),
        ({"question": "Q", "answer": "A"}, EXCHANGE),
        ({"Questions": "Q", "Answers": {"text": ["A"], "answer_start": [3]}}, EXCHANGE),
        ({"inputs": "Q", "targets": "A"}, EXCHANGE),
        ({"article": "Q", "target": "A"}, EXCHANGE),
        ([USER, REPLY], EXCHANGE),
        ({"instruction": "Q", "context": "C", "response": "A"}, ["^[user]Q\n\nC[assistant]A"]),
        ({"instruction": "Q", "input": "I", "context": "C"}, ["^[user]Q\n\nI\n\nC[assistant]"]),
        ({"question": "Q", "choices": ["x", "y"], "answer": 1}, ["^[user]Q\n\nx\ny[assistant]1"]),
        ({"problem": "Q", "solution": "S", "answer": "A"}, ["^[user]Q[assistant]S\n\nA"]),
        ({"system_prompt": "S", "question": "Q", "response": "A"}, ["^[system]S[user]Q[assistant]A"]),
        ({"history": [["Q", "A"]], "instruction": "R", "output": "B"}, ["^[user]Q[assistant]A[user]R[assistant]B"]),
        ({"prompt": "Q", "chosen": "A", "rejected": "B"}, BOTH),
        ({"prompt": [USER], "chosen": [REPLY], "rejected": [WORSE]}, BOTH),
        ({"prompt": "Q", "messages": [USER, REPLY], "chosen": [USER, REPLY], "rejected": [USER, WORSE]}, BOTH),
        ({"messages": [USER, REPLY | {"reasoning_content": "R"}]}, ["^[user]Q[assistant]R\n\nA"]),
        ({"messages": [USER, {"role": "assistant", "tool_calls": [{"f": 1}]}]}, ['^[user]Q[assistant][{"f": 1}]']),
        ({"tools": [{"f": 1}], "messages": [USER]}, ['^[system][{"f": 1}][user]Q[assistant]']),
        ({"content": "C"}, ["^C"]),
        ({"title": "T", "text": "C"}, ["^T\n\nC"]),
        ({"prompt": "", "completion": "A"}, ["^A"]),
    ],
)
def test_all_the_text_of_a_common_layout_is_used(write, caplog, record, expected):
    assert load(write("c.jsonl", json_lines([record, record]))) and not caplog.text
    assert load(write("c.json", json.dumps([record], indent=1))) == expected


def test_records_inside_a_wrapper_and_a_file_of_one_chat(write):
    assert load(write("c.json", json.dumps({"data": [{"question": "Q", "answer": "A"}]}))) == EXCHANGE
    assert load(write("c.json", json.dumps([USER, REPLY]))) == EXCHANGE


def test_text_under_other_keys_is_named_in_one_warning(write, caplog):
    records = [{"prompt": "Q", "id": 7, "hint": {"long": "H"}}, {"messages": [USER | {"aside": "X"}], "no": "12"}] * 3
    load(write("c.jsonl", json_lines(records)))
    (warning,) = caplog.messages
    assert "the text under 'aside', 'hint' is left out" in warning


def test_no_text_of_any_record_is_dropped_in_silence(write, caplog):
    keys = ["messages", "history", "system", "prompt", "Prompt", "question", "context", "output", "answer", "chosen"]
    keys += ["rejected", "text", "content", "dialogue", "tools", "other"]
    forms = [
        lambda word: word,
        lambda word: [word, word.upper()],
        lambda word: {"inner": word},
        lambda word: [{"role": "assistant", "content": word}],
        lambda word: [USER, {"from": "gpt", "value": word}],
    ]

    @given(st.dictionaries(st.sampled_from(keys), st.sampled_from(forms), min_size=1, max_size=5))
    def check(fields):
        caplog.clear()
        record = {key: form(f"<word{number}>") for number, (key, form) in enumerate(fields.items())}
        try:
            used = "".join(load(write("c.jsonl", json_lines([record])), window=2000))
        except InputError:
            return
        for number, key in enumerate(record):
            assert f"<word{number}>" in used or f"'{key.lower()}" in caplog.text.lower()

    check()


def test_a_role_that_the_template_passes_over_joins_the_user_turn(write):
    class Forgetful(CharTokenizer):
        def encode_chat(self, messages, generation_prompt=True):
            return super().encode_chat([item for item in messages if item["role"] != "tool"], generation_prompt)

    path = write("c.jsonl", json_lines([chat(("user", "Q"), ("assistant", "A"), ("tool", "T"))]))
    assert load(path, Forgetful()) == ["^[user]Q[assistant]A[user]T[assistant]"]


def test_a_system_prompt_is_kept_with_a_preformatter_and_without_a_template(write):
    path = write("c.jsonl", json_lines([{"system": "S", "prompt": "Q"}]))
    assert load(path, preformatter=write("f.json", '{"prompt_no_input": "<{instruction}>"}')) == ["^<S\n\nQ>"]
    assert load(path, CharTokenizer(template=False)) == ["^S\n\nQ"]
