"""A random model writes noise, so a reply that fits is the constraint's work."""

import json
import re

import jsonschema
import pytest
from tokenizers import Tokenizer, decoders, models, normalizers

import llmc
from llmc.errors import InputError
from tests.support.assistants import PARAMETERS, WEATHER, ask
from tests.support.models import EOS_ID

SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 5},
        "trips": {"type": "array", "items": {"$ref": "#/$defs/trip"}, "minItems": 1, "maxItems": 2},
    },
    "required": ["name", "trips"],
    "additionalProperties": False,
    "$defs": {"trip": PARAMETERS},
}


@pytest.fixture(scope="module", params=[False, True], ids=["flexible", "static"])
def session(assistant, request):
    return llmc.load(assistant.path, static=request.param)


def text_of(reply):
    text = "".join(piece.text for piece in reply)
    assert reply.stop_reason == "stop"
    return text


@pytest.mark.parametrize("prompt", ["Data:", ask("Data?")], ids=["raw", "chat"])
def test_sampled_replies_fit_the_schema(session, prompt):
    texts = {text_of(session.generate(prompt, json_schema=SCHEMA, temperature=1, seed=seed)) for seed in range(3)}
    assert len(texts) == 3
    for text in texts:
        jsonschema.validate(json.loads(text), SCHEMA)


@pytest.mark.parametrize("grammar", ['start: "no " /[0-9]{3}/ "é"', 'root ::= "no " [0-9]{3} "é"'])
def test_grammars_in_lark_and_gbnf(session, grammar):
    assert re.fullmatch(r"no \d{3}é", text_of(session.generate("?", grammar=grammar)))


def test_drafts_change_nothing_even_where_the_grammar_forbids_them(session):
    prompt, grammar = "1234567890 1234567890 ", 'start: "123456" /[A-Z]{4}/ "1234567890"'
    plain, drafted = (session.generate(prompt, grammar=grammar, draft=draft) for draft in (False, True))
    assert text_of(plain) == text_of(drafted)
    assert 0 < drafted.stats.accepted_tokens < drafted.stats.drafted_tokens


def test_the_model_may_stop_only_where_the_grammar_may_end(session):
    eager = {"grammar": "start: /[0-9]{3,}/", "logit_bias": {EOS_ID: 100}}
    assert re.fullmatch(r"\d{3}", text_of(session.generate("?", **eager)))
    endless = session.generate("?", 9, stop_ids=[], **eager)
    assert (len(list(endless)), endless.stop_reason) == (9, "length")


def test_reasoning_that_the_prompt_opened_is_free(session):
    reply = session.generate(ask("Brief."), template_args={"enable_thinking": True}, json_schema=PARAMETERS)
    text_of(reply)
    assert reply.message["reasoning_content"] == "Short."
    jsonschema.validate(json.loads(reply.message["content"]), PARAMETERS)


@pytest.mark.parametrize("choice", ["required", "weather", {"type": "function", "function": {"name": "weather"}}])
def test_a_call_can_be_required(session, choice):
    others = [] if choice == "required" else [{"type": "function", "function": {"name": "clock"}}]
    reply = session.generate(ask("Hi"), tools=[*others, WEATHER], tool_choice=choice)
    text_of(reply)
    [call] = reply.message["tool_calls"]
    assert (reply.message["content"], call["function"]["name"]) == ("", "weather")
    jsonschema.validate(call["function"]["arguments"], PARAMETERS)


def test_a_misspelled_keyword_is_named(session, caplog):
    session.generate("?", json_schema=SCHEMA)
    assert not caplog.text
    session.generate("?", json_schema={"properties": {"name": {"title": "Name", "anyOf": [{"maxlength": 5}]}}})
    assert "no effect: 'maxlength'." in caplog.text


def test_a_sentencepiece_vocabulary_with_special_markers(assistant, tmp_path):
    tokens = ["<unk>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "▁{", "{", *"abcdefghijklmnopqrstuvwxyz"]
    tokens += [f"pad{number}" for number in range(294 - len(tokens))]
    backend = Tokenizer(models.BPE({token: n for n, token in enumerate(tokens)}, [], byte_fallback=True))
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    backend.decoder = decoders.Sequence(steps)
    backend.add_special_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>", "<s>", "</s>"])
    other = assistant.copy(tmp_path)
    other.replace_file("tokenizer.json", backend.to_str())
    session = llmc.load(other.path)
    jsonschema.validate(json.loads(text_of(session.generate(ask("Hi"), json_schema=SCHEMA))), SCHEMA)

    options = {"template_args": {"enable_thinking": True}, "logit_bias": {backend.token_to_id("</think>"): 100}}
    reply = session.generate(ask("Hi"), tools=[WEATHER], tool_choice="required", **options)
    assert [piece.id for piece in reply][-1] == backend.token_to_id("</tool_call>")
    jsonschema.validate(reply.message["tool_calls"][0]["function"]["arguments"], PARAMETERS)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"json_schema": {"name": "Ann"}}, "not a JSON schema"),
        ({"json_schema": {"type": "strng"}}, "strng"),
        ({"json_schema": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json_schema": {"$ref": "#/missing"}}, "missing"),
        ({"grammar": "start: other"}, "other"),
        ({"json_schema": {"oneOf": [{"type": "integer"}, {"type": "number"}]}}, "only anyOf"),
        ({"json_schema": {"const": "a" * 2**18}}, "^The schema or grammar is over the limit"),
        ({"grammar": "a" * 2**19}, "over the limit"),
        ({"grammar": ""}, "grammar"),
        ({"grammar": 'start: "a"', "json_schema": SCHEMA}, "not both"),
    ],
)
def test_what_cannot_be_enforced_is_refused_at_the_call(assistant, options, cause):
    with pytest.raises(InputError, match=cause):
        llmc.load(assistant.path).generate("?", **options)
