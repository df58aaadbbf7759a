"""The flags of `run` and `chat` for tools, template variables and constraints."""

import json

import jsonschema
import pytest
from click.testing import CliRunner

from llmc.cli.main import main
from tests.support.assistants import LIMA, OSLO, PARAMETERS, WEATHER, ask


@pytest.fixture
def llmc(assistant, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, data in {"tools": [WEATHER], "schema": PARAMETERS}.items():
        (tmp_path / f"{name}.json").write_text(json.dumps(data), "utf-16")

    def invoke(command, *arguments, stdin=None, status=0):
        result = CliRunner().invoke(main, [command, str(assistant.path), *arguments], input=stdin)
        assert result.exit_code == status, result.stderr
        return result

    return invoke


def test_reasoning_goes_to_standard_error(llmc):
    result = llmc("run", "Think.")
    assert (result.stdout, result.stderr.strip()) == ("Four, née 4.\n", "Two and two.")
    assert llmc("run", "Think.", "--special-tokens").stdout.startswith("<think>\nTwo")


@pytest.mark.parametrize("value", ["false", "False"])
def test_a_template_variable_is_read_as_json(llmc, value):
    assert llmc("run", "Brief.", "--template-arg", f"enable_thinking={value}").stdout == "Four!\n"


@pytest.mark.parametrize(
    "tools",
    [
        "tools.json",
        json.dumps({"tools": [WEATHER["function"]]}),
        json.dumps({"name": "weather", "inputSchema": PARAMETERS}),
    ],
    ids=["file", "request", "mcp"],
)
def test_each_call_is_a_line_of_json(llmc, tools):
    first, *calls = llmc("run", "Both?", "--tools", tools).stdout.splitlines()
    assert (first, list(map(json.loads, calls))) == ("Checking.", [OSLO, LIMA])


def test_a_chat_takes_a_result_for_each_call(llmc):
    result = llmc("chat", "--tools", "tools.json", "--json", stdin="Both?\n/tool sun\n/tool snow\n")
    called, answered = json.loads(result.stdout)["replies"]
    assert (len(called["message"]["tool_calls"]), answered["text"]) == (2, "It snows.")


def test_a_schema_a_grammar_and_scores(llmc, tmp_path):
    jsonschema.validate(json.loads(llmc("run", "Hi", "--json-schema", "schema.json").stdout), PARAMETERS)
    (tmp_path / "marks.gbnf").write_bytes(b'# one mark\r\nroot ::= "!" | "?"\r\n')
    flags = ("--grammar", "marks.gbnf", "--logit-bias", "0=100", "--logprobs", "2", "--json")
    result = json.loads(llmc("run", "Hi", *flags).stdout)
    assert (result["text"], len(result["logprobs"][0]["top_logprobs"])) == ("!", 2)


def test_a_piped_prompt_follows_the_messages(llmc):
    messages = json.dumps([{"role": "system", "content": "Be brief."}])
    piped, given = (llmc("run", *x, "--messages", messages, "--json", stdin="Hi").stdout for x in ((), ("Hi",)))
    assert json.loads(piped)["stats"]["prompt_tokens"] == json.loads(given)["stats"]["prompt_tokens"]


def test_a_reply_of_no_tokens_fills_the_prompt_cache(llmc):
    llmc("run", "Hi", "--prompt-cache", "saved", "--max-new-tokens", "0")
    stats = json.loads(llmc("run", "Hi", "--prompt-cache", "saved", "--json").stdout)["stats"]
    assert stats["reused_tokens"] == stats["prompt_tokens"] - 1


def test_the_last_message_is_continued(llmc):
    messages = json.dumps([*ask("Special."), {"role": "assistant", "content": "one"}])
    assert llmc("run", "--messages", messages, "--continue-final-message").stdout == "two\n"
    refused = llmc("run", "--messages", messages, "--continue-final-message", "--json-schema", "schema.json", status=2)
    assert "covers a whole answer" in refused.stderr


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--tools", "missing.json"], "does not exist"),
        (["--tools", "schema.json"], "tool 1 has no name"),
        (["--json-schema", "tools.json"], "must hold a JSON schema"),
        (["--json-schema", '{"type": "object",}'], "trailing comma"),
        (["--template-arg", "enable_thinking"], "NAME=VALUE"),
        (["--tools", "tools.json", "--raw"], "--tools needs the chat template"),
        (["--logprobs", "1"], "Give --json too"),
        (["--logit-bias", "the=1"], "a token's id"),
        (["--continue-final-message"], "the last of --messages"),
    ],
)
def test_bad_flags_name_their_remedy(llmc, flags, cause):
    assert cause in llmc("run", "Hi", *flags, status=2).stderr
