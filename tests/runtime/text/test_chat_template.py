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


def test_a_template_that_runs_on_is_stopped(monkeypatch):
    monkeypatch.setattr(chat_template, "MAX_SECONDS", 0.05)
    with pytest.raises(InputError, match="ran for more than"):
        render("{% for i in range(99999) %}{% for j in range(99999) %}{% endfor %}{% endfor %}")


@pytest.mark.parametrize(
    "messages", [[], [{"content": "hi"}], [{"role": "user"}], [{"role": "user", "content": [object()]}]]
)
def test_malformed_messages_are_refused(messages):
    with pytest.raises(InputError, match="Give a list such as"):
        render("{{ messages }}", messages)
