"""An oversized prompt is refused after little work, and one that fits never is."""

import io
import itertools
import tracemalloc

import numpy as np
import pytest
import tokenizers
from click.testing import CliRunner
from tokenizers import AddedToken, normalizers

import llmc
from llmc.cli.main import main
from llmc.runtime.chat import Chat
from llmc.runtime.text import Tokenizer

HUGE = "the rain " * 1_100_000


def user(content):
    return {"role": "user", "content": content}


@pytest.fixture(scope="module")
def session(llama):
    return llmc.load(llama.path, threads=1)


@pytest.fixture(autouse=True)
def encoded(monkeypatch):
    """The lengths of the texts that reach the tokenizer, whose time and memory follow them."""
    lengths, encode = [], Tokenizer.encode

    def counting(self, text, special_tokens=True):
        lengths.append(len(text))
        assert len(text) < 10**6
        return encode(self, text, special_tokens)

    monkeypatch.setattr(Tokenizer, "encode", counting)
    return lengths


@pytest.mark.parametrize(
    "make",
    [
        lambda: HUGE,
        lambda: " " * 10**7,
        lambda: [user(HUGE)],
        lambda: [user([{"type": "text", "text": HUGE[:10_000]}] * 1000)],
        lambda: [user("hi"), {"role": "tool", "content": {"rows": [HUGE[:1000]] * 10**6}}],
        lambda: [user("the rain " * 5)] * 200_000,
    ],
    ids=["text", "spaces", "message", "parts", "tool result", "many messages"],
)
def test_text_is_refused_from_its_start(session, encoded, make):
    with pytest.raises(llmc.InputError, match="Shorten it"):
        session.generate(make())
    assert sum(encoded) < 100_000


@pytest.mark.parametrize(
    "make",
    [
        lambda: [1] * 10**6,
        lambda: np.ones(10**6, np.int8),
        lambda: np.ones((1, 10**6), np.int8),
        lambda: range(10**6),
        lambda: itertools.repeat(1, 10**6),
    ],
    ids=["list", "array", "batch", "range", "iterator"],
)
def test_ids_are_refused_without_a_copy(session, make):
    for call in (session.generate, session.logits):
        ids = make()
        tracemalloc.start()
        try:
            with pytest.raises(llmc.InputError, match=r"Shorten it|flat list"):
                call(ids)
            assert tracemalloc.get_traced_memory()[1] < 10**6
        finally:
            tracemalloc.stop()


def test_a_chat_refuses_it_once_and_keeps_its_history(session, encoded):
    chat = Chat(session)
    list(chat.send("hi", 1))
    with pytest.raises(llmc.InputError, match="Shorten it"):
        chat.send(HUGE)
    assert (len(chat.messages), sum(encoded) < 20_000) == (2, True)


@pytest.mark.parametrize(
    "arguments", [["run"], ["run", "--raw"], ["run", "--prompt-file", "long.txt"], ["chat"]], ids=" ".join
)
def test_the_commands_refuse_it(llama, tmp_path, monkeypatch, arguments):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "long.txt").write_text(HUGE)
    result = CliRunner().invoke(main, [arguments[0], str(llama.path), *arguments[1:]], input=HUGE)
    assert (result.exit_code, "cache holds 32" in result.stderr) == (2, True)


@pytest.mark.parametrize("line", [b"z" * 1000, b"z" * 998 + b"\\\n"], ids=["one line", "continued lines"])
def test_chat_stops_reading_a_message_at_the_limit(llama, line):
    class Pipe(io.BytesIO):
        def close(self):
            pass

    pipe = Pipe(line * 24_000)
    result = CliRunner().invoke(main, ["chat", str(llama.path)], input=pipe)
    assert (result.exit_code, "over the limit" in result.stderr, pipe.tell() < 17_000_000) == (2, True, True)


@pytest.mark.parametrize(
    ("change", "text"),
    [
        (lambda backend: backend.add_tokens([AddedToken("<s>", rstrip=True)]), "a<s>" + " " * 100_000 + "b"),
        (lambda backend: backend.add_tokens([AddedToken("<s>", lstrip=True)]), "a" + " " * 100_000 + "<s>b"),
        (lambda backend: setattr(backend, "normalizer", normalizers.Strip()), "a" + "\n" * 100_000),
        (lambda backend: setattr(backend, "normalizer", normalizers.StripAccents()), "a" + "\u0301" * 100_000),
    ],
    ids=["space after a token", "space before a token", "stripped end", "dropped marks"],
)
def test_a_long_text_of_few_tokens_is_taken(llama, tmp_path, change, text):
    copy, backend = llama.copy(tmp_path), tokenizers.Tokenizer.from_file(str(llama.path / "tokenizer.json"))
    change(backend)
    copy.replace_file("tokenizer.json", backend.to_str())
    assert llmc.load(copy.path).generate(text).stats.prompt_tokens == len(backend.encode(text).ids) < 5


def test_text_that_the_template_leaves_out_does_not_count(llama, tmp_path):
    copy = llama.copy(tmp_path)
    copy.replace_file("chat_template.jinja", "{{ messages[-1].content }}")
    assert llmc.load(copy.path).generate([user(HUGE), user("!")]).stats.prompt_tokens == 1


@pytest.mark.parametrize("unit", ["the rain ", "🙂", "<s>", " "])
def test_a_text_never_exceeds_its_own_count(session, unit):
    text = unit * (60_000 // len(unit))
    count = len(session.encode(text))
    assert not session.tokenizer.surely_exceeds(text, count)
    assert session.tokenizer.surely_exceeds(text, count // 16)
