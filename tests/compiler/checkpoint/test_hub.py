import shutil

import pytest
import torch
from huggingface_hub import constants, hf_hub_download

from llmc.compiler.checkpoint import open_checkpoint
from llmc.errors import InputError, UnsupportedError
from tests.support.checkpoint_files import assert_holds, sample_tensors, write_folder
from tests.support.mock_hub import COMMIT, serving

SHARDS = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]
SMALL = ["config.json", "model.safetensors.index.json", "tokenizer.json", "tokenizer_config.json"]


@pytest.fixture
def hub(tmp_path, monkeypatch):
    folder = write_folder(tmp_path / "served", shards=2)
    (folder / "original").mkdir()
    for name in (*SMALL[2:], "pytorch_model.bin", "consolidated.safetensors", "original/tokenizer.model", "net.py"):
        (folder / name).write_text(name)
    with serving(monkeypatch, tmp_path / "hub cache") as hub:
        hub.repos["acme/tiny"] = folder
        yield hub


@pytest.mark.parametrize("ranges", ["served", "ignored", "refused"])
def test_only_needed_files_are_downloaded_and_weights_last(hub, ranges):
    hub.ranges = ranges
    checkpoint = open_checkpoint("acme/tiny")
    assert sorted(hub.downloads) == SMALL
    assert (checkpoint.name, checkpoint.revision) == ("acme/tiny", COMMIT)
    assert checkpoint.download_bytes == sum((hub.repos["acme/tiny"] / name).stat().st_size for name in SHARDS)
    listed = checkpoint.tensors
    checkpoint.fetch_weights()
    assert sorted(hub.downloads) == sorted(SMALL + SHARDS)
    assert listed == ({} if ranges == "refused" else checkpoint.tensors)
    assert checkpoint.download_bytes == 0
    assert_holds(checkpoint.tensors, sample_tensors())


def test_named_chat_templates_are_downloaded(hub):
    (hub.repos["acme/tiny"] / "additional_chat_templates").mkdir()
    (hub.repos["acme/tiny"] / "additional_chat_templates/tool_use.jinja").write_text("tools")
    assert (open_checkpoint("acme/tiny").folder / "additional_chat_templates/tool_use.jinja").read_text() == "tools"


def test_a_long_remote_header(hub, tmp_path):
    tensors = {f"{'long.' * 200}{index}": torch.ones(1) for index in range(200)}
    hub.repos["acme/long"] = write_folder(tmp_path / "long", tensors)
    assert set(open_checkpoint("acme/long").tensors) == set(tensors)


def test_a_repository_with_only_pytorch_files(hub, tmp_path):
    hub.repos["acme/old"] = write_folder(tmp_path / "old", form="bin")
    checkpoint = open_checkpoint("acme/old")
    assert checkpoint.tensors == {} and checkpoint.download_bytes > 0
    checkpoint.fetch_weights()
    assert_holds(checkpoint.tensors, sample_tensors())


def test_code_is_downloaded_only_when_trusted(hub):
    open_checkpoint("acme/tiny").fetch_weights()
    assert "net.py" not in hub.downloads
    assert (open_checkpoint("acme/tiny", trust_remote_code=True).folder / "net.py").exists()


def test_a_cached_model_opens_without_the_network(hub):
    first = open_checkpoint("acme/tiny")
    first.fetch_weights()
    assert first.weight_files[0].is_symlink()
    hub.requests.clear()
    for name in ("acme/tiny", first.folder, first.folder / "config.json", first.folder.parent.parent):
        checkpoint = open_checkpoint(name)
        assert (checkpoint.name, checkpoint.revision, checkpoint.folder) == ("acme/tiny", COMMIT, first.folder)
        assert_holds(checkpoint.tensors, sample_tensors())
    assert open_checkpoint("acme/tiny", COMMIT).tensors
    assert hub.requests == []


def test_a_named_branch_is_looked_up_again_if_the_hub_answers(hub):
    open_checkpoint("acme/tiny").fetch_weights()
    hub.requests.clear()
    assert open_checkpoint("acme/tiny", "main").revision == COMMIT
    assert hub.requests
    hub.hangs_up = True
    assert open_checkpoint("acme/tiny", "main").tensors


def test_a_partly_cached_model_is_completed(hub):
    for name in ("config.json", "model.safetensors.index.json", SHARDS[0]):
        hf_hub_download("acme/tiny", name)
    hub.downloads.clear()
    checkpoint = open_checkpoint("acme/tiny")
    assert checkpoint.download_bytes == (hub.repos["acme/tiny"] / SHARDS[1]).stat().st_size
    checkpoint.fetch_weights()
    assert sorted(hub.downloads) == [SHARDS[1], *SMALL[2:]]


def test_a_model_cached_file_by_file_is_whole_only_with_its_stop_tokens(hub):
    (hub.repos["acme/tiny"] / "generation_config.json").write_text('{"eos_token_id": 2}')
    for name in SMALL + SHARDS:
        hf_hub_download("acme/tiny", name)
    folder = open_checkpoint("acme/tiny").folder
    assert (folder / "generation_config.json").exists()
    shutil.rmtree(folder.parent.parent / "trees")
    hub.requests.clear()
    assert open_checkpoint("acme/tiny").tensors
    assert hub.requests == []


def test_an_unknown_quantization_is_refused_before_the_weights_are_downloaded(hub):
    write_folder(hub.repos["acme/tiny"], shards=2, config={"quantization_config": {"quant_method": "hqq"}})
    with pytest.raises(UnsupportedError, match="quantized with hqq"):
        open_checkpoint("acme/tiny")
    assert not set(SHARDS) & set(hub.downloads)


def test_a_gated_model(hub):
    hub.gated.add("acme/tiny")
    with pytest.raises(InputError, match=r"acme/tiny is gated.*hf auth login"):
        open_checkpoint("acme/tiny")


def test_an_unknown_model_or_revision(hub):
    with pytest.raises(InputError, match=r"acme/tine is not a folder here.*no such model.*spelling"):
        open_checkpoint("acme/tine")
    with pytest.raises(InputError, match="acme/tiny has no revision 'v9'"):
        open_checkpoint("acme/tiny", "v9")


def test_a_mistyped_folder_that_looks_like_a_hub_id(hub, tmp_path, monkeypatch):
    write_folder(tmp_path / "models" / "llama")
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match="Did you mean models/llama"):
        open_checkpoint("models/lama")


def test_offline_mode(hub, monkeypatch):
    pending = open_checkpoint("acme/tiny")
    hub.requests.clear()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    for action in (lambda: open_checkpoint("acme/tiny"), lambda: open_checkpoint("acme/new"), pending.fetch_weights):
        with pytest.raises(InputError, match="HF_HUB_OFFLINE is set"):
            action()
    assert open_checkpoint("acme/tiny", require_weights=False).config == {"model_type": "llama"}
    assert hub.requests == []


def test_a_hub_that_cannot_be_reached(hub):
    hub.hangs_up = True
    with pytest.raises(InputError, match=r"cannot be reached.*Check the network"):
        open_checkpoint("acme/tiny")


def test_too_little_disk_is_refused_before_the_download(hub, monkeypatch):
    checkpoint = open_checkpoint("acme/tiny")
    usage = shutil.disk_usage(checkpoint.folder)._replace(free=10)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    with pytest.raises(InputError, match="Make room"):
        checkpoint.fetch_weights()
    assert sorted(hub.downloads) == SMALL
