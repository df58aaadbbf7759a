"""A tiny bundle that reasons and calls tools. Its generation config makes it say set replies, on the real engine."""

import json

from tests.support.models import EOS_ID, tiny_model, tiny_tokenizer
from tests.support.runtime_bundles import Exported, export

CONTEXT = 1024
TEMPLATE = """\
{{ bos_token }}
{%- for tool in tools or [] %}tool:{{ tool.function | tojson }}{{ eos_token }}{% endfor %}
{%- for document in documents or [] %}document:{{ document.text }}{{ eos_token }}{% endfor %}
{%- for message in messages %}
    {{- message.role[0] }}:
    {%- if message.reasoning_content and loop.last %}<think>{{ message.reasoning_content }}</think>{% endif %}
    {{- message.content }}
    {%- for call in message.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}
    {{- eos_token }}
{%- endfor %}
{%- if add_generation_prompt %}a:
    {%- if enable_thinking is true %}<think>{% elif enable_thinking is false %}<think></think>{% endif %}
{%- endif %}"""

PARAMETERS = {
    "type": "object",
    "properties": {"city": {"enum": ["Oslo", "Lima"]}, "days": {"type": "integer", "minimum": 1, "maximum": 9}},
    "required": ["city", "days"],
    "additionalProperties": False,
}
WEATHER = {"type": "function", "function": {"name": "weather", "description": "Forecast.", "parameters": PARAMETERS}}
OSLO, LIMA = ({"name": "weather", "arguments": {"city": city, "days": 2}} for city in ("Oslo", "Lima"))


def written(call):
    return f"<tool_call>{json.dumps(call)}</tool_call>"


# By how the prompt ends.
REPLIES = {
    "u:Think.</s>a:": "<think>\nTwo and two.\n</think>\n\nFour, née 4.",
    "u:Brief.</s>a:<think>": "Short.\n</think>Four.",
    "u:Brief.</s>a:<think></think>": "Four!",
    "u:Oslo?</s>a:": written(OSLO),
    "u:Both?</s>a:": f"Checking.\n{written(OSLO)}\n{written(LIMA)}",
    "u:Rome?</s>a:": written({"name": "weather", "arguments": {"city": "Rome"}}),
    "t:snow</s>a:": "It snows.",
    "u:Special.</s>a:": "one<s>two",
}


def export_assistant(folder) -> Exported:
    source, tokenizer = tiny_model(folder / "source", max_position_embeddings=CONTEXT), tiny_tokenizer()
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(source)
    biases = []
    for cue, reply in REPLIES.items():
        start, ids = tokenizer.encode(cue), [*tokenizer.encode(reply), EOS_ID]
        biases += [[start + ids[:end], 50.0] for end in range(1, len(ids) + 1)]
    (source / "generation_config.json").write_text(json.dumps({"eos_token_id": EOS_ID, "sequence_bias": biases}))
    return export(source, folder, f"8t{CONTEXT}c,1t{CONTEXT}c", chunks=1, targets=["onnx"])


def ask(text):
    return [{"role": "user", "content": text}]
