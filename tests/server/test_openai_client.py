"""OpenAI's own client against a running server."""

import json
from functools import partial
from typing import Literal

import numpy as np
import openai
import pydantic
import pytest
from scipy.special import log_softmax

import llmc
from tests.support.assistants import CONTEXT, LIMA, OSLO, WEATHER, ask
from tests.support.models import EOS_ID, reference_logits

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client says so of /v1/completions


@pytest.fixture(scope="module")
def session(assistant):
    return llmc.load(assistant.path)


@pytest.fixture
def chat(server):
    return partial(server.client.chat.completions.create, model="tiny")


@pytest.fixture
def complete(server):
    return partial(server.client.completions.create, model="tiny")


def calls_of(message):
    return [{"name": c.function.name, "arguments": json.loads(c.function.arguments)} for c in message.tool_calls or ()]


def test_the_model_is_listed(server):
    [model] = server.client.models.list()
    assert (model.id, model.max_model_len) == ("tiny", CONTEXT)
    assert server.client.models.retrieve("tiny") == model


def test_a_reply_is_that_of_transformers_whole_and_streamed(assistant, session, chat):
    prompt = session.encode(ask("Hello"))
    expected = session.tokenizer.decode(assistant.greedy(prompt, 9))
    whole = chat(messages=ask("Hello"), max_completion_tokens=9)
    assert (whole.choices[0].message.content, whole.choices[0].finish_reason) == (expected, "length")
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (len(prompt), 9)

    *chunks, last = chat(messages=ask("Hello"), max_tokens=9, stream=True, stream_options={"include_usage": True})
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == expected
    assert (chunks[0].choices[0].delta.role, chunks[-1].choices[0].finish_reason) == ("assistant", "length")
    assert (last.choices, last.usage.total_tokens) == ([], len(prompt) + 9)


def test_reasoning_has_its_own_field_and_can_be_turned_off(chat):
    message = chat(messages=ask("Think.")).choices[0].message
    assert (message.reasoning_content, message.content) == ("Two and two.", "Four, née 4.")
    deltas = [chunk.choices[0].delta for chunk in chat(messages=ask("Think."), stream=True)]
    assert "".join(getattr(delta, "reasoning_content", "") for delta in deltas) == "Two and two."
    for off in ({"reasoning_effort": "none"}, {"extra_body": {"chat_template_kwargs": {"enable_thinking": False}}}):
        assert chat(messages=ask("Brief."), **off).choices[0].message.content == "Four!"


def test_a_tool_call_round_trip(chat):
    [choice] = chat(messages=ask("Oslo?"), tools=[WEATHER]).choices
    assert (choice.finish_reason, choice.message.content, calls_of(choice.message)) == ("tool_calls", None, [OSLO])
    result = {"role": "tool", "tool_call_id": choice.message.tool_calls[0].id, "content": "snow"}
    [answer] = chat(messages=[*ask("Oslo?"), choice.message, result], tools=[WEATHER]).choices
    assert (answer.finish_reason, answer.message.content) == ("stop", "It snows.")


@pytest.mark.parametrize(("parallel", "expected"), [(True, [OSLO, LIMA]), (False, [OSLO])])
def test_the_client_assembles_streamed_calls(server, parallel, expected):
    request = {"model": "tiny", "messages": ask("Both?"), "tools": [WEATHER], "parallel_tool_calls": parallel}
    with server.client.chat.completions.stream(**request) as stream:
        [choice] = stream.get_final_completion().choices
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", "Checking.")
    assert calls_of(choice.message) == expected


def test_a_strict_tool_never_gets_arguments_outside_its_schema(chat):
    strict = WEATHER | {"function": WEATHER["function"] | {"strict": True}}
    assert calls_of(chat(messages=ask("Rome?"), tools=[WEATHER]).choices[0].message)
    message = chat(messages=ask("Rome?"), tools=[strict]).choices[0].message
    assert not message.tool_calls and "Rome" in message.content
    [call] = calls_of(chat(messages=ask("Rome?"), tools=[strict], tool_choice="required").choices[0].message)
    assert call["arguments"]["city"] in ("Oslo", "Lima")


def test_the_client_parses_a_reply_into_its_class(server):
    class Trip(pydantic.BaseModel):
        city: Literal["Oslo", "Lima"]
        days: int = pydantic.Field(ge=1, le=9)

    parse = server.client.chat.completions.parse
    choices = parse(model="tiny", messages=ask("Hi"), response_format=Trip, n=4, temperature=1, seed=0).choices
    assert len({(choice.message.parsed.city, choice.message.parsed.days) for choice in choices}) > 1


def test_chat_log_probabilities_spell_the_reply_in_bytes(chat):
    [choice] = chat(messages=ask("Think."), logprobs=True, top_logprobs=2).choices
    tokens = choice.logprobs.content
    assert bytes(byte for token in tokens for byte in token.bytes).decode().endswith("Four, née 4.")
    assert all(len(token.top_logprobs) == 2 and token.logprob <= token.top_logprobs[0].logprob < 0 for token in tokens)


def test_completions_take_a_bias_and_stop_strings(complete):
    assert complete(prompt="a", logit_bias={"0": 100}).choices[0].text == "!" * 16
    chunks = list(complete(prompt="u:Special.</s>a:", stop="wo", echo=True, stream=True))
    assert "".join(chunk.choices[0].text for chunk in chunks) == "u:Special.</s>a:onet"
    assert chunks[-1].choices[0].finish_reason == "stop"


@pytest.mark.parametrize("bias", [{}, {str(EOS_ID): 100}], ids=["goes on", "stops"])
def test_echo_scores_a_batch_of_prompts_as_lm_eval_reads_them(assistant, complete, bias):
    prompts = [[9, 8, 7, 6, 5], [1, 2], [9, 8, 7, 200]]
    response = complete(prompt=prompts, max_tokens=1, logprobs=1, echo=True, temperature=0, logit_bias=bias)
    assert response.usage.prompt_tokens_details.cached_tokens == 2
    for ids, choice in zip(prompts, response.choices, strict=True):
        rows, scores = log_softmax(reference_logits(assistant.source, ids), axis=1)[:-1], choice.logprobs
        assert scores.token_logprobs[0] is None
        np.testing.assert_allclose(scores.token_logprobs[1:-1], rows[range(len(rows)), ids[1:]], atol=3e-4)
        best = [max(top.values()) for top in scores.top_logprobs[1:-1]]
        np.testing.assert_allclose(best, rows[:, :300].max(axis=1), atol=3e-4)


def test_echoed_tokens_stand_at_their_offsets(complete):
    [choice] = complete(prompt="the cat sat", max_tokens=0, logprobs=0, echo=True).choices
    scores = choice.logprobs
    assert choice.text == "".join(scores.tokens) == "the cat sat"
    assert all(map(choice.text.startswith, scores.tokens, scores.text_offset))


@pytest.mark.parametrize(
    ("changes", "error", "code", "cause"),
    [
        ({"model": "other"}, openai.NotFoundError, "model_not_found", "Choose from tiny"),
        ({"extra_headers": {"Authorization": "Bearer no"}}, openai.AuthenticationError, "invalid_api_key", "key"),
        ({"messages": ask("x" * 2000), "stream": True}, openai.BadRequestError, "context_length_exceeded", "1024"),
        ({"messages": []}, openai.BadRequestError, "invalid_value", "messages"),
        ({"messages": [{"role": "boss", "content": "a"}]}, openai.BadRequestError, None, "role must be"),
        ({"messages": ask([{"type": "image_url", "image_url": {}}])}, openai.BadRequestError, None, "text only"),
        ({"temperature": -1}, openai.BadRequestError, None, "temperature must be"),
        ({"top_logprobs": 2}, openai.BadRequestError, None, "needs logprobs"),
        ({"audio": {"voice": "a"}}, openai.BadRequestError, "unsupported_parameter", "audio"),
        ({"reasoning_effort": "high"}, openai.BadRequestError, "unsupported_parameter", "no reasoning effort"),
        ({"tools": [{"type": "function"}]}, openai.BadRequestError, "invalid_value", "tools.0.function"),
        ({"logit_bias": {"999": 1}}, openai.BadRequestError, None, "not a token id"),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": {"type": "strng"}}}},
            openai.BadRequestError,
            None,
            "strng",
        ),
    ],
)
def test_errors_have_openai_s_form(chat, changes, error, code, cause):
    with pytest.raises(error, match=cause) as raised:
        chat(**{"messages": ask("Hi")} | changes)
    assert raised.value.code == code
    assert raised.value.body.keys() == {"message", "type", "param", "code"}
