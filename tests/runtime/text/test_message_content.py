"""Content in each form, with templates that fail on it in each of the ways that real ones do."""

import json
import os
from http import HTTPMethod, HTTPStatus
from pathlib import Path

import pytest

from llmc.errors import InputError
from llmc.runtime.text import Tokenizer
from tests.support.models import tiny_tokenizer

WANT_STRINGS = {
    "raises": "{{ '' + m.content }}",
    "prints anything": "{{ m.content }}",
    "drops": "{% if m.content is string %}{{ m.content }}{% endif %}",
    "dumps": "{{ m.content if m.content is string else m.content | tojson }}",
    "takes the first part": "{{ m.content if m.content is string else m.content[0].text }}",
}
WANTS_PARTS = "{% for part in m.content %}{{ part.text }}{% endfor %}"
CALL = {"id": "call00001", "type": "function", "function": {"name": "weather", "arguments": {"city": "Oslo"}}}
RESULT = {"sky": "grå", "degrees": 21.5}


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


def with_result(result, said=""):
    return [
        {"role": "user", "content": "Ask"},
        {"role": "assistant", "content": said, "tool_calls": [CALL]},
        {"role": "tool", "name": "weather", "tool_call_id": CALL["id"], "content": result},
    ]


@pytest.fixture
def tokenizer_with(tmp_path):
    def make(turn, whole=False):
        tokenizer = tiny_tokenizer()
        tokenizer.chat_template = turn if whole else "{% for m in messages %}[" + turn + "]{% endfor %}"
        tokenizer.save_pretrained(tmp_path)
        return Tokenizer(tmp_path)

    return make


@pytest.mark.parametrize("turn", [*WANT_STRINGS.values(), WANTS_PARTS], ids=[*WANT_STRINGS, "wants parts"])
def test_text_comes_through_in_any_form(tokenizer_with, turn):
    chat = [
        {"role": "system", "content": parts("Be ", "brief")},
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "content": None, "tool_calls": [CALL]},
        {"role": "tool", "content": parts("so", "so")},
        {"role": "user", "content": ("a", {"type": "input_text", "text": "b"})},
    ]
    assert tokenizer_with(turn).render_chat(chat) == "[Be brief][Hi][][soso][ab]"


def test_each_role_gets_the_form_that_the_template_reads(tokenizer_with):
    turn = "{{ '' + m.content if m.role == 'system' else m.content | map(attribute='text') | join('|') }}"
    chat = [{"role": role, "content": parts("a", "b")} for role in ("system", "user")]
    assert tokenizer_with(turn).render_chat(chat) == "[ab][a|b]"


@pytest.mark.parametrize("name", ["raises", "drops", "dumps"])
def test_a_tools_result_may_be_any_json(tokenizer_with, name):
    tokenizer = tokenizer_with(WANT_STRINGS[name])
    for result in (RESULT, [RESULT], [{"type": "file", "path": "a.png"}], 21.5, False, {}, []):
        assert tokenizer.render_chat(with_result(result)) == f"[Ask][][{json.dumps(result, ensure_ascii=False)}]"


def test_a_template_that_reads_an_object_gets_it_as_in_transformers(tokenizer_with):
    turn = "{% if m.content is mapping %}{% for k, v in m.content.items() %}{{ k }}={{ v }};{% endfor %}{% endif %}"
    assert tokenizer_with(turn).render_chat(with_result(RESULT)) == "[][][sky=grå;degrees=21.5;]"


def test_deep_nesting_is_refused_and_an_enumeration_is_its_value(tokenizer_with):
    tokenizer, nested = tokenizer_with(WANT_STRINGS["dumps"]), []
    nested.append(nested)
    with pytest.raises(InputError, match="nested"):
        tokenizer.render_chat(with_result(nested))
    assert tokenizer.render_chat(with_result([HTTPStatus.OK, HTTPMethod.GET])) == '[Ask][][[200, "GET"]]'


def test_a_role_that_the_template_leaves_out_is_reported_once(tokenizer_with, caplog):
    tokenizer = tokenizer_with("{% if m.role != 'tool' %}{{ m.content }}{% endif %}")
    assert [tokenizer.render_chat(with_result("lost")) for _ in range(2)] == ["[Ask][][]"] * 2
    assert [message.split()[-1] for message in caplog.messages] == ["'tool'."]


@pytest.mark.parametrize(
    "fields",
    [
        {"content": [{"type": "image"}, *parts("What is this?")]},
        {"content": [{"type": "image", "image": object()}]},
        {"content": [{"type": "image_url", "image_url": {"url": "cat.png"}}]},
        {"content": [{"type": "input_audio", "input_audio": {"data": "AAAA"}}]},
        {"content": [{"type": "file", "file": {"file_id": "1"}}]},
        {"content": [{"video": "cat.mp4"}]},
        {"content": {"type": "image", "url": "cat.png"}},
        {"content": "What is this?", "images": ["AAAA"]},
        {"role": "tool", "content": [{"type": "image", "data": "AAAA", "mimeType": "image/png"}]},
        {"role": "tool", "content": [*parts("A screenshot:"), {"type": "image"}]},
    ],
    ids=lambda fields: str(fields)[:50].partition(" at ")[0],
)
def test_a_part_that_is_not_text_is_refused(tokenizer_with, fields):
    with pytest.raises(InputError, match=r"message 2 .* takes text only"):
        tokenizer_with(WANTS_PARTS).render_chat([{"role": "system", "content": "x"}, {"role": "user"} | fields])


REAL_TEMPLATES = sorted(Path(os.environ.get("LLMC_TEST_TEMPLATES", os.devnull)).glob("*.jinja"))


@pytest.mark.full
@pytest.mark.parametrize("path", REAL_TEMPLATES, ids=lambda path: path.stem)
def test_real_templates(tokenizer_with, path):
    """Set LLMC_TEST_TEMPLATES to a folder of them, such as llama.cpp's models/templates."""
    source, reference = path.read_text(), tiny_tokenizer()
    tokenizer = tokenizer_with(source, whole=True)
    schema = {"type": "object", "properties": {"city": {"type": "string", "description": "Its name"}}}
    weather = {"type": "function", "function": {"name": "weather", "description": "Now", "parameters": schema}}
    turns = [
        {"role": role, "content": f"{role}{n}.end"} for n, role in enumerate(["system", "user", "assistant", "user"])
    ]
    split = [turn | {"content": parts(turn["content"][:-3], "end")} for turn in turns]
    cases = [
        (turns, split, [turn["content"][:-3] for turn in turns]),
        (turns[1:], split[1:], [turn["content"][:-3] for turn in turns[1:]]),
        (with_result("fine"), with_result(RESULT, said=None), ["sky", "grå", "21.5"]),
    ]
    for tools in (None, [weather]):
        for plain, other, words in cases:
            try:
                expected = reference.apply_chat_template(
                    plain, tools, chat_template=source, tokenize=False, add_generation_prompt=True
                )
            except Exception:  # the template refuses this kind of chat
                continue
            assert tokenizer.render_chat(plain, tools=tools) == expected
            if all(message["content"] in expected for message in plain):
                text = tokenizer.render_chat(other, tools=tools)
                assert all(word in text for word in words) and "'text'" not in text
