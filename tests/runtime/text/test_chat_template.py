import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from llmc.errors import InputError
from llmc.runtime.text import chat_template
from llmc.runtime.text.chat_template import ChatTemplate
from tests.support.models import tiny_tokenizer

MESSAGES = [
    {"role": "system", "content": "Be <brief> & kind."},
    {"role": "user", "content": "{{ 7 * 7 }} é"},
    {"role": "assistant", "content": " no "},
]


def render(source, messages=MESSAGES):
    return ChatTemplate(source, {"bos_token": "<s>", "eos_token": "</s>"}).render(messages, True)


@pytest.mark.parametrize(
    "source",
    [
        "{{ bos_token }}\n  {% for m in messages %}\n  {{ m.content | trim }}{{ eos_token }}\n  {% endfor %}\n",
        "{% for m in messages %}{% if loop.first %}{% continue %}{% endif %}{{ m.role }}{% break %}{% endfor %}",
        "{{ messages | tojson }} {{ messages[0] | tojson(indent=2) }}",
        "{% for m in messages %}\n{% generation %}\n{{ m['content'] }}\n{% endgeneration %}\n{% endfor %}",
        "{{ strftime_now('%Y') }} {{ tools is none }} {{ add_generation_prompt }} {{ '-' * 3 }} {{ 2 ** 3 }}",
        "{% set n = namespace(seen=0) %}{% for m in messages %}{% set n.seen = n.seen + 1 %}{% endfor %}{{ n.seen }}",
    ],
)
def test_templates_render_as_in_transformers(source):
    expected = tiny_tokenizer().apply_chat_template(
        MESSAGES, chat_template=source, tokenize=False, add_generation_prompt=True
    )
    assert render(source) == expected


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("{{ raise_exception('No system role') }}", "No system role"),
        ("{{ messages.__class__.__name__ }}", "unsafe"),
        ("{{ messages.pop() }}", "unsafe"),
        ("{{ 'a' * 10 ** 10 }}", "too large"),
        ("{{ 10 ** 100000 }}", "too large"),
        ("{% for i in range(99999) %}{{ 'a' * 99999 }}{% endfor %}", "characters"),
        ("{% if %}", "not valid"),
    ],
)
def test_a_template_that_refuses_or_oversteps_is_a_plain_error(source, cause):
    with pytest.raises(InputError, match=cause):
        render(source)


@pytest.mark.parametrize(
    "source",
    [
        "{% for i in range(99999) %}{% for j in range(99999) %}{% endfor %}{% endfor %}",
        "{% set r = range(99999) %}{% for i in r %}{% for j in r %}{% endfor %}{% endfor %}",
        # One comparison, which walks 2 ** 60 lists without leaving C.
        "{% set n = namespace(a=[], b=[]) %}{% for i in range(60) %}"
        "{% set n.a = [n.a, n.a] %}{% set n.b = [n.b, n.b] %}{% endfor %}{{ n.a == n.b }}",
        "{{ 5 | round(-99999999) }}",  # Jinja works this out while it compiles
    ],
    ids=["calls", "stored range", "comparison", "constant"],
)
def test_a_template_that_runs_on_is_stopped(monkeypatch, source):
    monkeypatch.setattr(chat_template, "MAX_SECONDS", 0.3)
    with pytest.raises(InputError, match="ran for more than"):
        render(source)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the limit")
@pytest.mark.parametrize(
    "source",
    [
        "{{ 'a' | center(600000000) | length }}",
        "{{ messages[0].role.ljust(600000000) | length }}",
        "{{ ('%600000000s' % messages[0].role) | length }}",
        "{% set n = namespace(s='ab') %}{% for i in range(29) %}{% set n.s = n.s ~ n.s %}{% endfor %}",
    ],
    ids=["filter", "method", "format", "doubling"],
)
def test_a_template_that_takes_too_much_memory_is_stopped(source):
    with pytest.raises(InputError, match="more than 512 MiB"):
        render(source)


def test_a_template_works_again_after_it_was_stopped(monkeypatch):
    template = ChatTemplate(
        "{% if messages | length > 1 %}{{ 5 | round(-33333333 * messages | length) }}{% endif %}"
        "{{ messages[0].content }}",
        {},
    )
    with monkeypatch.context() as patch, pytest.raises(InputError, match="ran for more than"):
        patch.setattr(chat_template, "MAX_SECONDS", 0.3)
        template.render(MESSAGES, True)
    assert template.render(MESSAGES[1:2], True) == MESSAGES[1]["content"]


def test_threads_get_their_own_text_and_the_process_ends_with_the_template():
    before = set(psutil.Process().children())
    template = ChatTemplate("{{ messages[0].content }}", {})
    with ThreadPoolExecutor(4) as pool:
        texts = [str(number) for number in range(40)]
        chats = ([{"role": "user", "content": text}] for text in texts)
        assert list(pool.map(template.render, chats, [True] * 40)) == texts
    (process,) = set(psutil.Process().children()) - before
    del template
    assert not process.is_running()


@pytest.mark.parametrize(
    "messages", [[], [{"content": "hi"}], [{"role": "user"}], [{"role": "user", "content": [object()]}]]
)
def test_malformed_messages_are_refused(messages):
    with pytest.raises(InputError, match="Give a list such as"):
        render("{{ messages }}", messages)
