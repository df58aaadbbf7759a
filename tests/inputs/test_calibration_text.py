import json
import logging
import re
import tracemalloc
from collections import Counter
from pathlib import Path

import pytest

from llmc.errors import InputError
from llmc.inputs import calibration_files
from llmc.inputs.calibration_text import check_calibration
from tests.support.calibration import CharTokenizer, assert_spread, chat, json_lines, load, numbers


def test_each_line_is_a_prompt_in_the_chat_template(write):
    assert load(write("p.txt", "Why?\nHow?\n")) == ["^[user]Why?[assistant]", "^[user]How?[assistant]"]


def test_without_a_template_prompts_and_chats_are_plain_text(write):
    path = write("p.jsonl", json_lines([{"prompt": "Why?"}, chat(("user", "Hi"), ("assistant", "Yo"))]))
    assert load(path, CharTokenizer(template=False)) == ["^Why?", "^User: Hi\n\nAssistant: Yo"]


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ("Hi", "^[user]Hi[assistant]"),
        ({"Prompt": "Hi", "id": 3}, "^[user]Hi[assistant]"),
        ({"text": "Hi", "prompt": None}, "^Hi"),
        ({"text": "a\u2028b"}, "^a\u2028b"),
        ({"instruction": "Add", "input": "1 2", "output": "3", "text": "x"}, "^[user]Add\n\n1 2[assistant]3"),
        (chat(("system", "S"), ("User", "Hi")), "^[system]S[user]Hi[assistant]"),
        (chat(("user", [{"type": "text", "text": "Hi"}]), ("assistant", "Yo")), "^[user]Hi[assistant]Yo"),
        ({"prompt": [{"role": "user", "content": "Hi"}]}, "^[user]Hi[assistant]"),
    ],
)
@pytest.mark.parametrize("name", ["c.json", "c.jsonl"])
def test_records_are_read_as_a_list_or_as_lines_under_either_suffix(write, name, record, expected):
    assert load(write(name, json.dumps([record], indent=2))) == [expected]
    assert load(write(name, json_lines([record]))) == [expected]


def test_a_template_without_a_system_role_gets_it_in_the_user_turn(write):
    path = write("c.jsonl", json_lines([chat(("system", "S"), ("user", "Hi"))]))
    assert load(path, CharTokenizer(roles=("user", "assistant"))) == ["^[user]S\n\nHi[assistant]"]
    with pytest.raises(InputError, match=r"c\.jsonl, line 1: The template refuses"):
        load(path, CharTokenizer(roles=()))


@pytest.mark.parametrize("template", ["^<{instruction}>{x}", "<{instruction}>{x}"])
def test_a_preformatter_keeps_braces_and_gives_one_start_token(write, template):
    preformatter = write("f.json", json.dumps({"prompt_no_input": template}))
    line = r"{0} {instruction} {a.b} \1"
    assert load(write("p.txt", line), preformatter=preformatter) == [f"^<{line}>{{x}}"]


def test_a_preformatter_fills_in_the_input_once(write):
    preformatter = write("f.json", '{"prompt_no_input": "{instruction}", "prompt_input": "{instruction}|{input}|"}')
    path = write("c.json", '[{"instruction": "{input}", "input": "{instruction}", "output": "ok"}]')
    assert load(path, preformatter=preformatter) == ["^{input}|{instruction}|ok"]


def test_an_input_form_that_would_lose_the_input_is_reported(write, caplog):
    preformatter = write("f.json", '{"prompt_no_input": "<{instruction}>", "prompt_input": "{instruction}|{context}"}')
    assert load(write("c.jsonl", '{"prompt": "a", "input": "b"}'), preformatter=preformatter) == ["^<a\n\nb>"]
    assert '"prompt_input" is not used' in caplog.text


def test_an_unused_preformatter_is_reported(write, caplog):
    with caplog.at_level(logging.WARNING, "llmc"):
        load(write("c.jsonl", '{"text": "Hi"}'), preformatter=write("f.json", '{"prompt_no_input": "{instruction}"}'))
    assert "not used" in caplog.text


@pytest.mark.parametrize(
    ("text", "running"),
    [
        ("Title\n\n" + "A long paragraph. " * 30, True),
        ("the quick brown fox jumps over the lazy dog and then runs on into the\n" * 10, True),
        ("def f(x):\n    return x\n" * 5, True),
        ("what is the capital of peru\n" * 10, False),
        ("    Why is the sky blue?\n" * 10, False),
        ("Explain in as much detail as you possibly can why the sky is blue today\n" * 10, False),
    ],
)
def test_running_text_is_told_from_prompts(write, text, running):
    path = write("t.txt", text)
    assert load(path)[0].startswith("^[user]") != running
    wrapped = load(path, preformatter=write("f.json", '{"prompt_no_input": "<{instruction}>"}'), window=1000)
    assert sorted(wrapped) == sorted(f"^<{line.strip()}>" for line in text.split("\n") if line)


@pytest.mark.parametrize("start", [True, False])
def test_a_short_running_text_is_used_whole(write, start):
    text = "".join(f"#{number} " for number in range(200)).strip()
    sequences = load(write("t.txt", text), CharTokenizer(start=start))
    assert all(sequence.startswith("^") == start for sequence in sequences)
    assert {len(sequence) for sequence in sequences[:-1]} == {100}
    assert "".join(sorted((sequence.lstrip("^") for sequence in sequences), key=text.index)) == text


@pytest.mark.parametrize("words", [2_000, 100_000])
def test_running_text_gives_full_windows_from_the_whole_file(write, words):
    text = "".join(f"#{number} " for number in range(words))
    tokenizer = CharTokenizer()
    sequences = load(write("t.txt", text), tokenizer, tokens=3200)
    assert [len(sequence) for sequence in sequences] == [100] * 32
    assert all(sequence[1:] in text for sequence in sequences)
    assert_spread(numbers(sequences), words, 4)
    assert_spread(numbers(sequences[:8]), words, 3)
    assert tokenizer.chars_seen < 20 * 3200


@pytest.mark.parametrize("word", ["word ", "字"])
def test_a_long_text_is_tokenized_in_parts_with_nothing_lost(write, word):
    text = (word * 300_000)[:299_999]
    tokenizer = CharTokenizer(start=False)
    assert load(write("t.txt", text), tokenizer, tokens=300_000, window=300_000) == [text]
    assert tokenizer.longest_call <= 100_000


def test_short_texts_are_packed_and_long_chats_are_cut(write):
    texts = write("t.jsonl", json_lines({"text": letter * 5} for letter in "abc"))
    assert load(texts, window=11) == ["^aaaaa\n\nbbb", "^bb\n\nccccc"]
    assert load(write("c.jsonl", '{"prompt": "0123456789"}'), window=15) == ["^[user]01234567", "^89[assistant]"]


@pytest.mark.parametrize("tokens", [400, 100_000])
def test_a_rare_kind_of_record_is_represented(write, tokens):
    records = [{"text": "t" * 99}] * 2000 + [{"prompt": "p"}, chat(("user", "c"))]
    sequences = load(write("c.jsonl", json_lines(records)), tokens=tokens)
    assert {"^[user]p[assistant]", "^[user]c[assistant]", "^" + "t" * 99} == set(sequences)


@pytest.mark.parametrize("period", [2, 3, 4])
def test_sampling_does_not_fall_in_step_with_the_file(write, period):
    records = [{"text": str(number % period) * 99} for number in range(480)]
    counts = Counter(load(write("c.jsonl", json_lines(records)), tokens=4000))
    assert len(counts) == period
    assert min(counts.values()) >= 20 / period


FILES = {
    "p.txt": "Où?\n你好 🙂\n",
    "t.txt": "Élan 🙂. " * 50 + "\nEnd\n",
    "c.jsonl": '{"text": "é"}\n{"prompt": "🙂"}\n',
    "c.json": '[\n"é",\n{"text": "🙂"}\n]\n',
}


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be"])
def test_files_as_editors_save_them_give_the_clean_result(write, name, encoding):
    template = '{\n"prompt_no_input": "«{instruction}»"\n}'
    gap = "\r\n" if name == "t.txt" else "\r\n \r\n"
    clean = write(name, FILES[name])
    saved = write("saved " + name.upper(), "\r\n" + FILES[name].replace("\n", gap), encoding)
    assert load(saved) == load(clean)
    saved_template = write("g.json", template.replace("\n", "\r\n"), encoding)
    assert load(saved, preformatter=saved_template) == load(clean, preformatter=write("f.json", template))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("c.txt", " \n\n", "no text"),
        ("c.json", "", "no text"),
        ("c.jsonl", '{"text": ""}', "no text"),
        ("c.pdf", "a", r"\.txt, \.md, \.jsonl"),
        ("c.txt", b"fine\ncaf\0\n", "line 2.*UTF-8"),
        ("c.jsonl", '"a"\n\n{"text": "b', "line 3: not valid JSON"),
        ("c.json", '[\n"a"\n"b"]', "line 3: not valid JSON"),
        ("c.jsonl", '"a"\n{"blurb": "b"}', "line 2: found the keys 'blurb'"),
        ("c.json", '```json\n["a"]\n```', "line 1.*Markdown fence"),
        ("c.json", '["a",\n// note\n"b"]', "line 2.*no comments"),
        ("c.json", '["a",]', "line 1.*trailing comma"),
        ("c.jsonl", '{"text": "a"},\n{"text": "b"}', "line 1.*trailing comma"),
        ("c.jsonl", "{'text': 'a'}", "line 1.*double quotes"),
        ("c.json", '["a", 7]', "record 2: found a number"),
        ("c.jsonl", '{"text": "", "blurb": "b"}', "no text.*under 'blurb'"),
        ("c.jsonl", '{"text": "a", "text": "b"}', "line 1: the key 'text' is repeated"),
        ("c.jsonl", r'{"text": "\ud83d"}', "line 1.*half of a character"),
        ("c.jsonl", '{"messages": "hi"}', "line 1.*list of messages"),
        ("c.jsonl", '{"messages": [{"role": "user"}]}', "line 1: message 1"),
        ("c.jsonl", json.dumps(chat(("user", [{"type": "image"}]))), "line 1.*not text"),
        pytest.param("c.json", "[" * 100_000, "nested too deeply", id="deep"),
    ],
)
def test_bad_files_are_refused_with_place_and_cause(write, name, content, message):
    path = write(name, content)
    for attempt in (lambda: check_calibration(str(path), None), lambda: load(path)):
        with pytest.raises(InputError, match=f"{re.escape(name)}.*{message}"):
            attempt()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "empty"),
        ("[]", "prompt_no_input"),
        ('{"prompt_no_input": "{prompt}"}', "has no {instruction}"),
        ("{\n,", "line 2"),
    ],
)
def test_bad_preformatters_are_refused(write, content, message):
    with pytest.raises(InputError, match=f"f.json.*{message}"):
        check_calibration("general", write("f.json", content))


def test_an_unknown_source_lists_the_shipped_sets():
    with pytest.raises(InputError, match=r"generel: no such calibration file.*\(general\)"):
        check_calibration("generel", None)


def test_json_over_the_limit_is_refused_with_the_remedy(write, monkeypatch):
    monkeypatch.setattr(calibration_files, "MAX_JSON_BYTES", 1000)
    with pytest.raises(InputError, match=r"limit.*\.jsonl"):
        check_calibration(str(write("c.json", json.dumps(["a"] * 1000))), None)


@pytest.fixture
def low_limit(monkeypatch):
    monkeypatch.setattr(calibration_files, "WHOLE_FILE_CHARS", 10_000)
    monkeypatch.setattr(calibration_files, "LONGEST_SAMPLED_LINE", 5_000)


@pytest.mark.parametrize(
    "encoding",
    ["utf-8", "utf-8-sig", *(pytest.param(name, marks=pytest.mark.full) for name in ("utf-16", "utf-16-be", "utf-32"))],
)
@pytest.mark.parametrize(
    ("name", "entry"),
    [("t.txt", "#N é你🙂 "), ("p.txt", "#N é你🙂\r\n"), ("c.jsonl", '{"prompt": "#N é你🙂"}\r\n')],
)
def test_a_huge_file_is_sampled_evenly_in_little_memory(write, low_limit, name, entry, encoding):
    path = write(name, "".join(entry.replace("N", str(number)) for number in range(100_000, 300_000)), encoding)
    first = load(path, tokens=1600)  # so that what it imports is not measured
    tracemalloc.start()
    try:
        sequences = load(path, tokens=1600)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < path.stat().st_size / 2
    assert len(set(sequences)) == len(sequences) >= 16
    assert all(re.search(r"#\d{6} é你🙂", text) and "\r" not in text and "\ufeff" not in text for text in sequences)
    assert_spread([number - 100_000 for number in numbers(sequences)], 200_000, 4)
    assert first == sequences


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("c.jsonl", b'"fine"\n' * 20_000 + b"{broken\n" * 20_000, r"after byte \d+: not valid JSON"),
        ("t.txt", b"fine " * 50_000 + b"\xff" * 100_000, r"after byte \d+: this is not text"),
        ("c.jsonl", b'{"text": "' + b"a" * 100_000 + b'"}', "lines are longer than 5,000"),
    ],
    ids=["json", "bytes", "long line"],
)
def test_faults_in_a_huge_file_are_located(write, low_limit, name, content, message):
    with pytest.raises(InputError, match=message):
        check_calibration(str(write(name, content)), None)


def test_the_example_prompts_are_each_wrapped_for_llama_3():
    examples = Path(__file__).parents[2] / "examples"
    assert all("[user]" in text for text in load(examples / "prompts.txt", window=300))
    sequences = load(examples / "prompts.txt", CharTokenizer(start=False), examples / "llama3.json", window=300)
    assert len(set(sequences)) == 40
    assert all(text.startswith("<|begin_of_text|>") and text.endswith("<|end_header_id|>\n\n") for text in sequences)
