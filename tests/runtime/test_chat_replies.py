"""Template options, and replies that come apart into reasoning, answer and calls."""

import json

import pytest
from transformers import AutoTokenizer

import llmc
from llmc.errors import InputError
from llmc.runtime.chat import Chat
from tests.support.assistants import LIMA, OSLO, REPLIES, WEATHER, ask, written
from tests.support.models import CHAT_TEMPLATE, tiny_model, tiny_tokenizer
from tests.support.runtime_bundles import export

CALLED = [
    *ask("Oslo?"),
    {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": OSLO}]},
    {"role": "tool", "content": "snow"},
]
BEGUN = [*ask("Think."), {"role": "assistant", "reasoning_content": "Sho", "content": "It is "}]


@pytest.fixture(scope="module")
def session(assistant):
    return llmc.load(assistant.path)


def finished(reply):
    list(reply)
    return reply


@pytest.mark.parametrize(
    ("messages", "options"),
    [
        (CALLED, {"tools": [WEATHER]}),
        (ask("{{ 7 * 7 }}"), {"documents": [{"title": "A", "text": "{{ eos_token }}"}]}),
        (ask("Hi"), {"template_args": {"enable_thinking": False}}),
        (BEGUN, {"continue_final_message": True}),
        (BEGUN, {"continue_final_message": "reasoning_content"}),
    ],
)
def test_prompts_are_those_of_transformers(assistant, session, messages, options):
    keywords = dict(options, add_generation_prompt="continue_final_message" not in options, return_dict=False)
    keywords |= keywords.pop("template_args", {})
    expected = AutoTokenizer.from_pretrained(assistant.source).apply_chat_template(messages, **keywords)
    assert session.encode(messages, **options) == expected


@pytest.mark.parametrize(
    ("prompt", "options", "cause"),
    [
        ("text", {"tools": [WEATHER]}, "list of messages"),
        (ask("Hi"), {"tools": WEATHER}, "list of JSON schemas"),
        (ask("Hi"), {"documents": ["text"]}, "list of objects"),
        (ask("Hi"), {"template_args": {"messages": []}}, "sets the template's variable messages"),
        (ask("Hi"), {"continue_final_message": "reasoning_content"}, "no text in"),
        (ask("Hi"), {"tool_choice": "required"}, "there are no tools"),
        (ask("Hi"), {"tools": [WEATHER], "tool_choice": "wether"}, "or a tool: weather"),
    ],
)
def test_bad_options_are_refused_at_the_call(session, prompt, options, cause):
    with pytest.raises(InputError, match=cause):
        session.generate(prompt, **options)


def test_a_variable_that_the_template_does_not_read_is_named(session, caplog):
    session.encode(ask("Hi"), template_args={"enable_thinkng": False})
    assert "does not read 'enable_thinkng'" in caplog.text


@pytest.mark.parametrize(
    ("variables", "parts"),
    [
        ({}, {"reasoning_content": "Two and two.", "content": "Four, née 4."}),
        ({"enable_thinking": True}, {"reasoning_content": "Short.", "content": "Four."}),
        ({"enable_thinking": False}, {"content": "Four!"}),
    ],
)
def test_reasoning_comes_apart_from_the_answer(session, variables, parts):
    reply = finished(session.generate(ask("Brief." if variables else "Think."), template_args=variables))
    assert reply.message == {"role": "assistant", **parts}
    assert reply.text in REPLIES.values()


def test_continued_reasoning_stays_reasoning(session):
    begun = [*ask("Brief."), {"role": "assistant", "reasoning_content": "Sho", "content": ""}]
    reply = finished(session.generate(begun, continue_final_message="reasoning_content"))
    assert reply.message == {"role": "assistant", "reasoning_content": "rt.", "content": "Four."}


def test_calls_are_read_only_when_tools_are_offered(session):
    message = finished(session.generate(ask("Both?"), tools=[WEATHER])).message
    assert (message["content"], [call["function"] for call in message["tool_calls"]]) == ("Checking.", [OSLO, LIMA])
    for options in ({}, {"tools": [WEATHER], "tool_choice": "none"}):
        assert finished(session.generate(ask("Oslo?"), **options)).message["content"] == written(OSLO)


def test_a_call_that_is_cut_short_stays_in_the_answer(session):
    reply = finished(session.generate(ask("Oslo?"), 20, tools=[WEATHER]))
    assert reply.text and reply.message == {"role": "assistant", "content": reply.text}


def test_special_tokens_are_kept_on_request(session):
    assert finished(session.generate(ask("Special."))).text == "onetwo"
    assert finished(session.generate(ask("Special."), special_tokens=True)).text == "one<s>two"


def test_a_chat_does_not_feed_reasoning_back_as_an_answer(session):
    chat = Chat(session)
    finished(chat.send("Think."))
    prompt = session.tokenizer.render_chat([*chat.messages, *ask("More.")])
    assert prompt == "<s>u:Think.</s>a:Four, née 4.</s>u:More.</s>a:"


def test_a_chat_takes_the_results_of_calls(session):
    chat = Chat(session)
    finished(chat.send("Both?", tools=[WEATHER]))
    ids = [call["id"] for call in chat.open_calls]
    with pytest.raises(InputError, match="made 2 tool calls"):
        chat.send_results(["snow"])
    assert finished(chat.send_results([{"sky": "clear"}, "snow"], tools=[WEATHER])).text == "It snows."
    assert [message["tool_call_id"] for message in chat.messages[2:4]] == ids
    assert not chat.open_calls


def test_a_template_without_tools_gets_them_in_the_system_prompt_or_warns(assistant, tmp_path, caplog):
    plain = assistant.copy(tmp_path)
    plain.replace_file("chat_template.jinja", CHAT_TEMPLATE)
    tokenizer = llmc.load(plain.path).tokenizer
    assert "Forecast" not in tokenizer.render_chat(ask("Hi"), tools=[WEATHER])
    assert "the model does not see them" in caplog.text
    prompt = tokenizer.render_chat(CALLED, tools=[WEATHER], describe_tools=True)
    assert prompt.startswith("<s>s:") and json.dumps(WEATHER["function"]) in prompt
    assert prompt.endswith(f"a:{written(OSLO)}</s>u:<tool_response>snow</tool_response></s>a:")

    refusal = "{% if messages[0].role == 'system' %}{{ raise_exception('No system role') }}{% endif %}"
    plain.replace_file("chat_template.jinja", refusal + CHAT_TEMPLATE)
    prompt = llmc.load(plain.path).tokenizer.render_chat(ask("Hi"), tools=[WEATHER], describe_tools=True)
    assert prompt.startswith("<s>u:These functions") and prompt.endswith("\n\nHi</s>a:")


def test_the_model_s_own_response_template_reaches_the_bundle(tmp_path):
    source, tokenizer = tiny_model(tmp_path / "source"), tiny_tokenizer()
    fields = {"thinking": {"open": "((", "close": "))"}, "content": {"close": "</s>"}}
    tokenizer.response_template = {"start_anchor": "</s>a:", "fields": fields}
    tokenizer.save_pretrained(source)
    session = llmc.load(export(source, tmp_path, chunks=1, targets=["onnx"]).path)
    begun = [*ask("Hi"), {"role": "assistant", "content": "((so"}]
    message = finished(session.generate(begun, 4, continue_final_message=True, logit_bias={0: 100})).message
    assert message == {"role": "assistant", "content": "", "reasoning_content": "!!!!"}
