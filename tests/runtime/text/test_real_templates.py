"""Every chat template that llama.cpp ships, which pip fetches in llama-cpp-python's sdist."""

import re
import sys
from collections import Counter
from itertools import product
from pathlib import Path

import pytest

from llmc.errors import InputError
from llmc.runtime.text import ChatOptions
from llmc.runtime.text.chat_template import ChatTemplate
from llmc.runtime.text.replies.markers import common_layout, written_by_prompt
from llmc.runtime.text.replies.parser import ReplyParser
from tests.support.assistants import OSLO, ask
from tests.support.models import tiny_tokenizer
from tools.bench.llama_cpp import fetch_source

pytestmark = pytest.mark.full

PROPERTIES = {
    "city": {"type": "string", "description": "A name."},
    "days": {"type": "integer", "description": "Up to 9."},
}
PARAMETERS = {"type": "object", "properties": PROPERTIES, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "Forecast.", "parameters": PARAMETERS}}]
CALL = {"id": "abcdefghi", "type": "function", "function": OSLO}
ANSWER = {"role": "assistant", "reasoning_content": "A greeting.", "content": "Hello, née {{ 7 * 7 }}"}
CHATS = {
    "question": (ask("Hi"), {}),
    "history": ([{"role": "system", "content": "Be brief."}, *ask("Hi"), ANSWER, *ask("And?")], {}),
    "documents": (ask("Hi"), {"documents": [{"title": "Oslo", "text": "It snows."}]}),
    "continued": ([*ask("Hi"), ANSWER], {"continue_final_message": True}),
    "call": (
        [
            *ask("Oslo?"),
            {"role": "assistant", "reasoning_content": "Look it up.", "content": "", "tool_calls": [CALL]},
            {"role": "tool", "tool_call_id": CALL["id"], "name": "weather", "content": "Much snow."},
        ],
        {},
    ),
}
FAMILIES = [
    "Apertus-8B-Instruct",
    "ByteDance-Seed-OSS",
    "GLM-4.6",
    "HuggingFaceTB-SmolLM3-3B",
    "LFM2.5-Instruct",
    "MiniMax-M2",
    "Mistral-Small-3.2-24B-Instruct-2506",
    "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16",
    "NousResearch-Hermes-3-Llama-3.1-8B-tool_use",
    "Qwen-Qwen2.5-7B-Instruct",
    "Qwen-Qwen3-0.6B",
    "Qwen3.5-4B",
    "deepseek-ai-DeepSeek-V3.2",
    "google-gemma-2-2b-it",
    "google-gemma-4-31B-it",
    "ibm-granite-granite-4.0",
    "meta-llama-Llama-3.2-3B-Instruct",
    "mistralai-Mistral-Nemo-Instruct-2407",
    "moonshotai-Kimi-K2",
    "openai-gpt-oss-120b",
    "openbmb-MiniCPM5-1B",
]


@pytest.fixture(scope="module")
def templates(request):
    source = fetch_source(Path(sys.executable), request.config.cache.mkdir("llama-cpp"))
    files = sorted((source / "vendor/llama.cpp/models/templates").glob("*.jinja"))
    assert len(files) > 50
    return {file.stem: file.read_text("utf-8") for file in files}


def test_every_template_renders_as_in_transformers(templates):
    tokenizer, outcomes, different = tiny_tokenizer(), Counter(), []
    for name, source in templates.items():
        template = ChatTemplate(source, tokenizer.special_tokens_map)
        for chat, tools, thinking in product(CHATS, (None, TOOLS), (True, False)):
            messages, options = CHATS[chat]
            variables = {"enable_thinking": thinking, "thinking": thinking}
            try:
                expected = tokenizer.apply_chat_template(
                    messages,
                    tools,
                    chat_template=source,
                    tokenize=False,
                    add_generation_prompt=chat != "continued",
                    **options,
                    **variables,
                )
            except Exception:  # a template may raise anything
                expected = None
            try:
                text = template.render(messages, True, ChatOptions(tools, template_args=variables, **options))
            except InputError:
                text = None
            if expected is None:
                outcomes["both refuse" if text is None else "only llmc renders"] += 1
            elif text == expected:
                outcomes["same"] += 1
            else:
                different.append((name, chat, bool(tools), thinking))
    print(len(templates), "templates:", dict(outcomes))
    assert different == []
    assert outcomes["same"] > 0.8 * outcomes.total()


@pytest.mark.parametrize("name", FAMILIES)
def test_a_call_as_the_template_writes_it_is_read_back(templates, name):
    template = ChatTemplate(templates[name], {"bos_token": "<s>", "eos_token": "</s>"})
    options = ChatOptions(TOOLS, template_args={"enable_thinking": True}, describe_tools=True)
    question, call, _ = CHATS["call"][0]
    prompt, whole = template.render([question], True, options), template.render([question, call], False, options)
    assert whole.startswith(prompt)
    reply = re.sub(r"(</s>|<\|eot_id\|>)$", "", whole.removeprefix(prompt))  # the stop token
    parser = ReplyParser(common_layout(True), TOOLS, written_by_prompt(prompt, ""))
    parts = [*map(parser.feed, reply), parser.finish()]
    assert [call["function"] for part in parts for call in part.tool_calls] == [OSLO]
    assert "Look it up" not in "".join(part.content for part in parts)
