"""The parser of replies, whole and a character at a time."""

import pytest
from transformers.cli.serving.utils import _RESPONSE_TEMPLATE_FALLBACKS

from llmc.errors import InputError
from llmc.runtime.text import ChatOptions
from llmc.runtime.text.chat_template import ChatTemplate
from llmc.runtime.text.replies import parser as parser_module
from llmc.runtime.text.replies.calls import typed_calls
from llmc.runtime.text.replies.markers import common_layout
from llmc.runtime.text.replies.parser import ReplyParser
from llmc.runtime.text.replies.response_template import ResponseTemplate
from tests.support.assistants import OSLO, WEATHER, written
from tests.support.models import tiny_tokenizer

ARGUMENTS = '{"city": "Oslo", "days": 2}'
TAGGED = "<function=weather>\n<parameter=city>\nOslo\n</parameter>\n<parameter=days>\n2\n</parameter>\n</function>"
GEMMA = '<|tool_call>call:weather{city:<|"|>Oslo<|"|>,days:2}<tool_call|>'


def parse(layout, text, prefix=""):
    results = []
    for cuts in ([text], list(text)):
        parser = ReplyParser(layout, [WEATHER], prefix)
        parts = [*map(parser.feed, cuts), parser.finish()]
        calls = [call["function"] for part in parts for call in part.tool_calls]
        results.append(("".join(part.reasoning for part in parts), "".join(part.content for part in parts), calls))
    assert results[0] == results[1]
    return results[0]


@pytest.mark.parametrize(
    "text",
    [
        written(OSLO),
        f"<tool_call>\n{TAGGED}\n</tool_call>",
        "<tool_call>weather<arg_key>city</arg_key><arg_value>Oslo</arg_value>"
        "<arg_key>days</arg_key><arg_value>2</arg_value></tool_call>",
        f'{{"name": "weather", "parameters": {ARGUMENTS}}}',
        f"<function=weather>{ARGUMENTS}</function>",
        f"[TOOL_CALLS]weather[ARGS]{ARGUMENTS}",
        "<|tool_call_start|>[weather(city='Oslo', days=2)]<|tool_call_end|>",
        f"<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{ARGUMENTS}<|call|>",
        GEMMA,
    ],
)
def test_the_common_styles_of_call(text):
    assert parse(common_layout(True), text) == ("", "", [OSLO])


@pytest.mark.parametrize(
    "text",
    [
        "Models write <think> and </think>.",
        "  a < b <tool",
        '{"name": "weather"}',
        "<tool_call>weather",
        "<tool_call>weather<arg_key>city</arg_key><arg_value>Oslo</arg_value>",
        f"[TOOL_CALLS]weather[ARGS]{ARGUMENTS}[TOOL_CALLS]weather",
        f"<tool_call>{TAGGED}<function=weather>",
        '<tool_call>{"name": "unknown", "arguments": {}}</tool_call>',
        '<tool_call>{"name": "weather", "arguments": {"days": NaN}}</tool_call>',
        "<|tool_call_start|>[weather(city=open('file'))]<|tool_call_end|>",
    ],
)
def test_what_only_looks_like_markup_stays_in_the_answer(text):
    assert parse(common_layout(True), text) == ("", text, [])


@pytest.mark.parametrize(
    ("model_type", "prompt", "text"),
    [
        ("qwen3", "<|im_start|>assistant\n", f"<think>\nHm.\n</think>\n\nWait.\n{written(OSLO)}<|im_end|>"),
        ("qwen3_5", "<|im_start|>assistant\n<think>\n", f"Hm.\n</think>\n\nWait.<tool_call>\n{TAGGED}\n</tool_call>"),
        ("gemma4", "<|turn>model\n", f"<|channel>thought\nHm.<channel|>Wait.{GEMMA}"),
    ],
)
def test_a_response_template_is_read_as_in_transformers(model_type, prompt, text):
    [spec] = (spec for types, spec in _RESPONSE_TEMPLATE_FALLBACKS.items() if model_type in types)
    expected = tiny_tokenizer().parse_response(text, spec, prefix=prompt, tools=[WEATHER])
    calls = [call["function"] for call in expected["tool_calls"]]
    template = ResponseTemplate(spec)
    parts = parse(template.layout(True), text, template.written(prompt))
    assert parts == (expected["reasoning_content"], expected["content"], calls) == ("Hm.", "Wait.", [OSLO])


@pytest.mark.parametrize(
    "spec", [[], {"fields": {}}, {"start_anchor": "a", "fields": {"content": {"open_pattern": "("}}}, {"version": 2}]
)
def test_a_broken_response_template_is_a_plain_error(spec):
    with pytest.raises(InputError, match="response_template is not valid"):
        ResponseTemplate(spec)


def test_a_pattern_that_runs_on_is_stopped(monkeypatch):
    monkeypatch.setattr(parser_module, "MATCH_SECONDS", 0.05)
    template = ResponseTemplate({"start_anchor": "a", "fields": {"thinking": {"open_pattern": r"(a|aa)+\d\1"}}})
    with pytest.raises(InputError, match="ran for more than"):
        parse(template.layout(False), "a" * 80 + "!1")


def test_text_takes_the_type_of_an_enum_or_a_reference():
    properties = {"a": {"enum": [1, 2]}, "b": {"$ref": "#/$defs/level"}, "c": {"enum": ["1", 2]}}
    tool = {"name": "f", "parameters": {"properties": properties, "$defs": {"level": {"type": "integer"}}}}
    [call] = typed_calls({"name": "f", "arguments": dict.fromkeys("abc", "1")}, [tool])
    assert call["function"]["arguments"] == {"a": 1, "b": 1, "c": "1"}


def test_tools_are_described_if_the_template_reads_them_only_from_a_message():
    template = ChatTemplate("{% for m in messages %}{{ m.content }}{{ m['tools'] }}{% endfor %}", {})
    options = ChatOptions([WEATHER], describe_tools=True)
    assert '"name": "weather"' in template.render([{"role": "user", "content": "Hi"}], True, options)
