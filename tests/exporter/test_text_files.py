import io
import json
from pathlib import Path

import pytest
import sentencepiece
from huggingface_hub import snapshot_download
from tokenizers import AddedToken, Regex, pre_tokenizers, processors
from transformers import AutoTokenizer

from llmc.errors import InputError
from llmc.exporter.text_files import write_text_files
from llmc.runtime.text import Tokenizer
from tests.support.models import BOS_ID, EOS_ID, tiny_tokenizer

TEXTS = [
    "the rain hit the sea, so 12345 sails set.",
    "  leading spaces\n\n\tand tabs ",
    "naïve 日本語 🙂 e\u0301",
    "<s>the</s> tail <tool> <tool>x",
]
CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "hi there"}]


@pytest.fixture
def source(tmp_path):
    (tmp_path / "source").mkdir()
    return tmp_path / "source"


@pytest.fixture
def bundle(tmp_path):
    (tmp_path / "bundle").mkdir()
    return tmp_path / "bundle"


def assert_same_as_transformers(source, bundle):
    write_text_files(source, {}, bundle, trust_remote_code=False)
    ours, theirs = Tokenizer(bundle), AutoTokenizer.from_pretrained(source)
    for text in TEXTS:
        for special in (True, False):
            assert ours.encode(text, special) == theirs.encode(text, add_special_tokens=special)
    assert ours.vocab_size == len(theirs)
    assert ours.has_chat_template == bool(theirs.chat_template)
    if ours.has_chat_template:
        assert ours.encode_chat(CHAT) == theirs.apply_chat_template(CHAT, add_generation_prompt=True, return_dict=False)
    return ours


def save_sentencepiece(folder, name, **config):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(TEXTS[:2] * 20),
        model_writer=model,
        model_type="bpe",
        vocab_size=310,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    (folder / name).write_bytes(model.getvalue())
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def test_a_custom_split_and_added_tokens_survive(source, bundle):
    tokenizer = tiny_tokenizer()
    plain = tokenizer.encode(TEXTS[0])
    tokenizer.backend_tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Split(Regex("[aeiou]"), "isolated"), pre_tokenizers.ByteLevel(False, use_regex=False)]
    )
    tokenizer.add_tokens([AddedToken("<tool>", lstrip=True)])
    tokenizer.save_pretrained(source)
    ours = assert_same_as_transformers(source, bundle)
    assert ours.encode(TEXTS[0]) != plain
    assert ours.encode("<tool>") == [300]
    assert b"\n" not in (bundle / "tokenizer.json").read_bytes()


def test_the_pipeline_that_transformers_rebuilds_is_the_one_saved(source, bundle):
    tiny_tokenizer().save_pretrained(source)
    config = json.loads((source / "tokenizer_config.json").read_text())
    (source / "tokenizer_config.json").write_text(json.dumps(config | {"tokenizer_class": "Qwen2Tokenizer"}))
    assert assert_same_as_transformers(source, bundle).encode(TEXTS[2]) != Tokenizer(source).encode(TEXTS[2])


def test_only_a_sentencepiece_model(source, bundle):
    save_sentencepiece(source, "tokenizer.model", tokenizer_class="LlamaTokenizer", add_bos_token=True)
    ours = assert_same_as_transformers(source, bundle)
    assert ours.encode("the")[0] == 1
    assert ours.decode(ours.encode(TEXTS[2])) == TEXTS[2]


def test_only_a_vocabulary_and_merges(source, bundle):
    tiny_tokenizer().backend_tokenizer.model.save(str(source))
    (source / "config.json").write_text('{"model_type": "gpt2"}')
    ours = assert_same_as_transformers(source, bundle)
    assert ours.decode(ours.encode(TEXTS[2])) == TEXTS[2]


@pytest.mark.parametrize("model", ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"])
def test_real_tokenizers(model, bundle):
    patterns = ["config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json"]
    assert_same_as_transformers(Path(snapshot_download(model, allow_patterns=patterns)), bundle)


def test_saved_truncation_never_cuts_a_prompt(source, bundle):
    tokenizer = tiny_tokenizer()
    tokenizer.backend_tokenizer.enable_truncation(4)
    tokenizer.save_pretrained(source)
    assert len(assert_same_as_transformers(source, bundle).encode(TEXTS[0])) > 4


def test_the_start_token_comes_once(source, bundle):
    tokenizer = tiny_tokenizer()
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing("<s> $A", None, [("<s>", BOS_ID)])
    tokenizer.save_pretrained(source)
    ours = assert_same_as_transformers(source, bundle)
    for ids in (ours.encode_chat(CHAT), ours.encode_prompt("hi"), ours.encode_prompt(ours.render_chat(CHAT))):
        assert (ids[0], ids.count(BOS_ID)) == (BOS_ID, 1)


def test_the_default_of_several_templates_is_kept(source, bundle):
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = {"tool_use": "tools", "default": "plain"}
    tokenizer.save_pretrained(source)
    assert assert_same_as_transformers(source, bundle).render_chat(CHAT) == "plain"


@pytest.mark.parametrize("name", ["chat_template.json", "processor_config.json"])
def test_a_template_that_only_the_processor_has_is_kept(source, bundle, name):
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = None
    tokenizer.save_pretrained(source)
    (source / name).write_text(json.dumps({"chat_template": "<{{ messages[-1].content }}>"}))
    write_text_files(source, {}, bundle, False)
    assert Tokenizer(bundle).render_chat(CHAT) == "<hi there>"


@pytest.mark.parametrize("in_files", [True, False])
def test_named_templates_are_kept_and_chosen_as_in_transformers(source, bundle, in_files):
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = {"default": "plain", "tool_use": "{{ tools | tojson }}", "rag": "documents"}
    tokenizer.save_pretrained(source, save_jinja_files=in_files)
    write_text_files(source, {}, bundle, False)
    ours, tools = Tokenizer(bundle), [{"name": "f"}]
    assert AutoTokenizer.from_pretrained(bundle).chat_template == tokenizer.chat_template
    assert ours.render_chat(CHAT, tools=tools) == tokenizer.apply_chat_template(CHAT, tools, tokenize=False)
    assert (ours.render_chat(CHAT), ours.render_chat(CHAT, template="rag")) == ("plain", "documents")
    with pytest.raises(InputError, match="Choose from rag, tool_use, default"):
        ours.render_chat(CHAT, template="other")


def test_a_templates_name_cannot_leave_the_bundle(source, bundle):
    tiny_tokenizer().save_pretrained(source)
    (source / "chat_template.jinja").unlink()
    (source / "chat_template.json").write_text('{"chat_template": [{"name": "../../out", "template": "x"}]}')
    with pytest.raises(InputError, match="plain name"):
        write_text_files(source, {}, bundle, False)


def test_the_tokenizers_end_of_turn_is_a_stop_id(source, bundle):
    tiny_tokenizer().save_pretrained(source)
    write_text_files(source, {"eos_token_id": 5}, bundle, False)
    assert json.loads((bundle / "generation_config.json").read_text()) == {"eos_token_id": [5, EOS_ID]}


def test_stop_ids_come_from_both_configs(source, bundle):
    (source / "generation_config.json").write_text('{"eos_token_id": [7, 0], "do_sample": true, "top_p": 0.9}')
    write_text_files(source, {"eos_token_id": 5}, bundle, False)
    settings = json.loads((bundle / "generation_config.json").read_text())
    assert settings == {"eos_token_id": [7, 0, 5], "do_sample": True, "top_p": 0.9}


def test_no_tokenizer_is_a_warning(source, bundle, caplog):
    write_text_files(source, {"eos_token_id": 5}, bundle, False)
    assert "no tokenizer" in caplog.text
    assert not Tokenizer.exists(bundle)


@pytest.mark.parametrize("name", ["tokenizer.json", "tokenizer_config.json", "generation_config.json"])
def test_a_cut_file_is_named(source, bundle, name):
    tiny_tokenizer().save_pretrained(source)
    (source / name).write_text('{"version": "1.0", "trunc')
    with pytest.raises(InputError, match=name):
        write_text_files(source, {}, bundle, False)


def test_a_tokenizers_own_code_does_not_run_untrusted(source, bundle):
    save_sentencepiece(source, "tokenizer.model", tokenizer_class="Own", auto_map={"AutoTokenizer": ["own.Own", None]})
    (source / "own.py").write_text(f"open({str(bundle / 'ran')!r}, 'w').close()\n")
    with pytest.raises(InputError, match="--trust-remote-code"):
        write_text_files(source, {}, bundle, False)
    assert not (bundle / "ran").exists()


@pytest.mark.parametrize(("rewrite", "kept"), [("text", True), ("text.upper()", False)])
def test_a_python_tokenizer_is_kept_only_if_its_conversion_agrees(source, bundle, caplog, monkeypatch, rewrite, kept):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(bundle.parent / "modules"))
    monkeypatch.syspath_prepend(bundle.parent / "modules")
    name = f"own_{kept}"
    save_sentencepiece(
        source, "tokenizer.model", tokenizer_class="Own", auto_map={"AutoTokenizer": [f"{name}.Own", None]}
    )
    (source / f"{name}.py").write_text(
        "from transformers.tokenization_utils_sentencepiece import SentencePieceBackend\n"
        "class Own(SentencePieceBackend):\n"
        f"    def _tokenize(self, text): return self.sp_model.encode({rewrite}, out_type=str)\n"
    )
    write_text_files(source, {}, bundle, trust_remote_code=True)
    assert Tokenizer.exists(bundle) == kept
    assert ("only as Python code" in caplog.text) != kept
