"""Where a reply ends and how it is spelled, with a model that recites a fixed list of tokens."""

import json

import pytest
import tokenizers
import torch
from click.testing import CliRunner
from tokenizers import decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

import llmc
from llmc.cli.main import main
from llmc.runtime.chat import Chat
from tests.support.models import tiny_model
from tests.support.runtime_bundles import edit_weights, export

RECITAL = ["▁one", "▁two", "<|tool|>", "▁three", "<|end|>", "▁four", "</s>"]


@pytest.fixture(scope="module")
def reciter(tmp_path_factory):
    def recite(weights):
        for name, weight in weights.items():
            weight.fill_(name.endswith("norm.weight"))
        weights["model.embed_tokens.weight"] = torch.eye(len(RECITAL), 64)
        weights["lm_head.weight"] = torch.eye(len(RECITAL), 64).roll(1, 0)

    folder = tmp_path_factory.mktemp("reciter")
    source = tiny_model(folder / "source", vocab_size=len(RECITAL), bos_token_id=None, eos_token_id=len(RECITAL) - 1)
    edit_weights(source, recite)
    backend = tokenizers.Tokenizer(models.WordLevel({token: index for index, token in enumerate(RECITAL)}, "▁one"))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    backend.add_special_tokens([token for token in RECITAL if "<" in token])
    templates = {"default": "{{ messages[-1].content }}", "tool_use": "{{ messages[-1].content }} {{ tools[0].name }}"}
    PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|end|>", chat_template=templates).save_pretrained(
        source
    )
    return export(source, folder, targets=["onnx"])


def ending(reply):
    return "".join(piece.text for piece in reply), reply.stop_reason


@pytest.mark.parametrize("as_first_released", [False, True])
def test_the_tokenizers_end_of_turn_ends_the_reply(reciter, tmp_path, as_first_released):
    copy = reciter.copy(tmp_path)
    if as_first_released:
        copy.replace_file("generation_config.json", json.dumps({"eos_token_id": [len(RECITAL) - 1]}))
    reply = llmc.load(copy.path).generate("one")
    assert ([RECITAL[piece.id] for piece in reply], reply.stop_reason) == (RECITAL[1:4], "stop")


@pytest.mark.parametrize(
    ("stop", "text"), [("<|tool|>", "two"), ("o<|tool|> th", "tw"), ("<|to", "two"), ("o th", "tw")]
)
def test_a_stop_string_may_spell_a_special_token_or_pass_over_one(reciter, stop, text):
    reply = llmc.load(reciter.path).generate([{"role": "user", "content": "one"}], 6, stop=stop, stop_ids=[])
    assert ending(reply) == (text, "stop")


def test_a_raw_prompt_and_its_reply_join_and_a_chats_reply_stands_alone(reciter):
    session = llmc.load(reciter.path)
    assert ending(session.generate("one", 1)) == ending(session.generate([0], 1)) == (" two", "length")
    assert ending(session.generate([{"role": "user", "content": "one"}], 1)) == ("two", "length")
    assert ending(Chat(session).send("one", 1)) == ("two", "length")


def test_tools_choose_the_bundles_tool_template(reciter):
    session, chat = llmc.load(reciter.path), [{"role": "user", "content": "one"}]
    assert (session.encode(chat), session.encode(chat, tools=[{"name": "three"}])) == ([0], [0, 3])
    assert ending(session.generate(chat, tools=[{"name": "three"}])) == ("", "stop")
    assert "default, tool_use" in CliRunner().invoke(main, ["inspect", str(reciter.path)]).stdout
    with pytest.raises(llmc.InputError, match="list of messages"):
        session.generate("one", tools=[{"name": "three"}])


def test_run_says_when_the_models_own_limit_ends_the_reply(reciter, tmp_path):
    copy = reciter.copy(tmp_path)
    copy.replace_file("generation_config.json", '{"max_new_tokens": 1}')
    result = CliRunner().invoke(main, ["run", str(copy.path), "one", "--raw"])
    assert (result.stdout, "--max-new-tokens" in result.stderr) == (" two\n", True)
