import json

import pytest
import torch
from safetensors.torch import save_file

from llmc.compiler.checkpoint import open_checkpoint
from llmc.errors import InputError, UnsupportedError
from tests.support.checkpoint_files import assert_holds, sample_tensors, write_folder

INDEX = "model.safetensors.index.json"


@pytest.mark.parametrize("name", ["my model", "my model/", "my model/config.json", "./my model/../my model"])
def test_ways_to_name_a_folder(tmp_path, monkeypatch, name):
    folder = write_folder(tmp_path / "my model")
    monkeypatch.chdir(tmp_path)
    checkpoint = open_checkpoint(name)
    assert (checkpoint.name, checkpoint.folder, checkpoint.revision) == ("my model", folder, "")
    assert (checkpoint.config, checkpoint.download_bytes) == ({"model_type": "llama"}, 0)
    monkeypatch.chdir(folder)
    checkpoint.fetch_weights()
    assert_holds(checkpoint.tensors, sample_tensors())
    assert open_checkpoint(".").name == open_checkpoint("config.json").name == "my model"


@pytest.mark.parametrize("shards", [1, 2])
def test_stray_files_are_ignored(tmp_path, shards):
    write_folder(tmp_path, shards=shards)
    for name in ("consolidated.safetensors", "adapter_model.safetensors", "model-00001-of-00009.safetensors"):
        save_file({"embed": torch.zeros(1)}, tmp_path / name)
    for name in ("pytorch_model.bin", "training_args.bin", "._model.safetensors", "model.gguf"):
        (tmp_path / name).write_text("junk")
    assert_holds(open_checkpoint(tmp_path).tensors, sample_tensors())


def test_numbered_shards_need_no_index(tmp_path):
    (write_folder(tmp_path, shards=3) / INDEX).unlink()
    assert_holds(open_checkpoint(tmp_path).tensors, sample_tensors())


def test_the_index_decides_between_two_copies_of_a_tensor(tmp_path):
    write_folder(tmp_path, {"a": torch.ones(2), "b": torch.ones(2)}, shards=2)
    save_file({"a": torch.zeros(2), "b": torch.ones(2)}, tmp_path / "model-00002-of-00002.safetensors")
    assert open_checkpoint(tmp_path).tensors["a"].read().tolist() == [1, 1]
    (tmp_path / INDEX).unlink()
    with pytest.raises(InputError, match="a is in both"):
        open_checkpoint(tmp_path)


@pytest.mark.parametrize("index", [True, False])
def test_a_missing_shard_is_named(tmp_path, index):
    (write_folder(tmp_path, shards=3) / "model-00002-of-00003.safetensors").unlink()
    if not index:
        (tmp_path / INDEX).unlink()
    with pytest.raises(InputError, match="lacks 1 of its 3 shards: model-00002-of-00003"):
        open_checkpoint(tmp_path)


@pytest.mark.parametrize("target", ["../other/model.safetensors", "{other}", "a/../../x", "..\\x", "C:\\x", ""])
def test_an_index_cannot_point_outside_its_folder(tmp_path, target):
    other = write_folder(tmp_path / "other") / "model.safetensors"
    folder = write_folder(tmp_path / "model", shards=2)
    (folder / INDEX).write_text(json.dumps({"weight_map": {"embed": target.format(other=other)}}))
    with pytest.raises(InputError, match="points outside its folder"):
        open_checkpoint(folder)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("config.json", '{\n"a": 1,\n}', r"config.json, line \d: not valid JSON"),
        ("config.json", "[]", "JSON object"),
        ("config.json", "[" * 5000, "nesting"),
        ("config.json", "version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        (INDEX, '{"weight_map": {"a": 1}}', "no weight_map"),
    ],
    ids=["syntax", "list", "deep", "pointer", "index"],
)
def test_bad_json_files(tmp_path, name, content, message):
    (write_folder(tmp_path, shards=2) / name).write_text(content)
    with pytest.raises(InputError, match=message):
        open_checkpoint(tmp_path)


def test_a_config_saved_by_a_windows_editor(tmp_path):
    (write_folder(tmp_path) / "config.json").write_text('{\r\n"a": 1}', encoding="utf-16")
    assert open_checkpoint(tmp_path).config == {"a": 1}


@pytest.mark.parametrize("nested", [False, True])
def test_an_unknown_quantization_is_refused_by_name(tmp_path, nested):
    config = {"quantization_config": {"quant_method": "hqq"}}
    with pytest.raises(UnsupportedError, match="quantized with hqq"):
        open_checkpoint(write_folder(tmp_path, config={"text_config": config} if nested else config))
    assert open_checkpoint(write_folder(tmp_path, config={"quantization_config": None})).tensors


def test_a_config_is_enough_for_a_dry_run(tmp_path):
    (write_folder(tmp_path) / "model.safetensors").unlink()
    assert open_checkpoint(tmp_path, require_weights=False).tensors == {}
    with pytest.raises(InputError, match="has no weights"):
        open_checkpoint(tmp_path)


@pytest.mark.parametrize(
    ("file", "message"),
    [("m.gguf", "GGUF"), ("adapter_config.json", "PEFT adapter"), ("step-9/config.json", "Did you mean .*step-9")],
)
def test_folders_that_are_not_checkpoints(tmp_path, file, message):
    (tmp_path / file).parent.mkdir(exist_ok=True)
    (tmp_path / file).write_text("{}")
    with pytest.raises(InputError, match=message):
        open_checkpoint(tmp_path)


def test_a_mistyped_path_gets_the_nearest_one(tmp_path):
    write_folder(tmp_path / "models" / "llama-3b")
    with pytest.raises(InputError, match=r"does not exist.*Did you mean .*/models/llama-3b/config\.json"):
        open_checkpoint(f"{tmp_path}/model/lama-3b/config.json")
