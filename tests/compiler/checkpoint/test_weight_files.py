import json
import os
import pickle
import zipfile
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given, strategies as st

from llmc.compiler.checkpoint import open_checkpoint, read_safetensors_header, read_torch_header, stored_tensor
from llmc.errors import InputError, UnsupportedError
from tests.support.checkpoint_files import assert_holds, sample_tensors, write_folder

FORMS = ["safetensors", "bin", "legacy"]


def weight_file(folder):
    return next(path for path in folder.iterdir() if path.suffix != ".json")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("shards", [1, 3])
@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_saved_values(tmp_path, form, shards, dtype):
    tensors = sample_tensors(dtype) | {"mask": torch.ones(3, 3, dtype=torch.bool).tril(), "ids": torch.arange(4)}
    checkpoint = open_checkpoint(write_folder(tmp_path, tensors, form=form, shards=shards))
    assert_holds(checkpoint.tensors, tensors)
    assert len(checkpoint.weight_files) == shards


@pytest.mark.parametrize("form", ["bin", "legacy"])
def test_shared_storages_and_strided_views(tmp_path, form, monkeypatch):
    monkeypatch.setattr(stored_tensor, "_STRIDED_READ_BYTES", 64)
    base = torch.randn(12, 10)
    tensors = {
        "embed": base,
        "tied": base,
        "part": base[4:9],
        "transposed": base.T,
        "columns": base[1::2, 3:8],
        "permuted": base.view(4, 3, 10).permute(2, 0, 1),
        "expanded": base[5].expand(4, 10),
        "parameter": torch.nn.Parameter(base[2]),
    }
    assert_holds(open_checkpoint(write_folder(tmp_path, tensors, form=form)).tensors, tensors)


def test_a_transposed_tensor_is_never_read_whole(tmp_path, monkeypatch):
    table = torch.randn(64, 256).T
    stored = open_checkpoint(write_folder(tmp_path, {"table": table}, form="bin")).tensors["table"]
    reads, fill = [], stored_tensor.StoredTensor._fill
    monkeypatch.setattr(stored_tensor, "_STRIDED_READ_BYTES", 4096)
    monkeypatch.setattr(stored_tensor.StoredTensor, "_fill", lambda *a: (reads.append(a[2].nbytes), fill(*a)))
    assert torch.equal(stored.read(10, 14), table[10:14])
    assert max(reads) <= 4096


def test_a_module_state_dict_inside_a_training_checkpoint(tmp_path):
    state = torch.nn.Linear(3, 4).state_dict()
    torch.save({"state_dict": state, "step": 7}, tmp_path / "w.bin")
    assert_holds(read_torch_header(tmp_path / "w.bin"), state)


def test_rows_are_read_from_threads_and_after_pickling(tmp_path):
    table = torch.randn(200, 8)
    stored = open_checkpoint(write_folder(tmp_path, {"table": table})).tensors["table"]
    stored = pickle.loads(pickle.dumps(stored))
    with ThreadPoolExecutor(4) as pool:
        tiles = list(pool.map(lambda start: stored.read(start, start + 7), range(0, 200, 7)))
    assert torch.equal(torch.cat(tiles), table)
    with torch.device("meta"):
        assert stored.read(0, 1).device.type == "cpu"


@pytest.mark.parametrize("form", ["bin", "legacy"])
def test_code_in_a_pickle_is_named_and_never_run(tmp_path, form):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    with pytest.raises(UnsupportedError, match=r"more than plain weights.*mkdir"):
        open_checkpoint(write_folder(tmp_path, {"w": torch.ones(2), "extra": MakesFolder()}, form=form))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("form", FORMS)
def test_a_file_cut_anywhere_is_refused(tmp_path, form):
    path = weight_file(write_folder(tmp_path, form=form))
    whole = path.read_bytes()
    for length in [*range(0, len(whole), 37), len(whole) - 1]:
        path.write_bytes(whole[:length])
        with pytest.raises(InputError, match=f"{path.name}.*again"):
            open_checkpoint(tmp_path)


@pytest.mark.parametrize("form", FORMS)
def test_a_changed_byte_never_gives_an_obscure_error(tmp_path, form):
    path = weight_file(write_folder(tmp_path, form=form))
    whole = path.read_bytes()

    @given(st.integers(0, len(whole) - 1), st.integers(0, 255))
    def check(position, byte):
        path.write_bytes(whole[:position] + bytes([byte]) + whole[position + 1 :])
        try:
            for tensor in open_checkpoint(tmp_path).tensors.values():
                assert tensor.read().shape == tensor.shape
        except InputError as error:
            assert path.name in str(error)

    check()


@pytest.mark.parametrize("form", ["safetensors", "bin"])
@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:ab\nsize 12\n", "git lfs pull"),
        (b"<!DOCTYPE html><html></html>", "web page"),
        (b"", "is empty"),
        (b"Entry not found", "not a"),
    ],
)
def test_stand_ins_for_the_file_are_named(tmp_path, form, content, message):
    weight_file(write_folder(tmp_path, form=form)).write_bytes(content)
    with pytest.raises(InputError, match=message):
        open_checkpoint(tmp_path)


def test_a_header_over_the_limit_is_not_read(tmp_path):
    (tmp_path / "w").write_bytes((2**40).to_bytes(8, "little") + b"{}")
    with pytest.raises(InputError, match=r"over the limit of 32\.0 MB"):
        read_safetensors_header(tmp_path / "w")


@pytest.mark.parametrize(
    ("second", "message"),
    [
        ({"dtype": "F32", "shape": [3], "data_offsets": [8, 16]}, "entry for b"),
        ({"dtype": "F32", "shape": [2], "data_offsets": [-8, 0]}, "entry for b"),
        ({"dtype": "F32", "shape": "2", "data_offsets": [8, 16]}, "entry for b"),
        ({"dtype": "F32", "shape": [2], "data_offsets": [4, 12]}, "b overlaps"),
        ({"dtype": "F4", "shape": [16], "data_offsets": [8, 16]}, "type F4"),
    ],
)
def test_a_header_that_does_not_add_up(tmp_path, second, message):
    header = json.dumps({"a": {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]}, "b": second}).encode()
    (tmp_path / "w").write_bytes(len(header).to_bytes(8, "little") + header + bytes(16))
    with pytest.raises(InputError, match=message):
        read_safetensors_header(tmp_path / "w")


def test_a_recompressed_archive_is_refused(tmp_path):
    torch.save(sample_tensors(), tmp_path / "a.bin")
    with zipfile.ZipFile(tmp_path / "a.bin") as old, zipfile.ZipFile(tmp_path / "b.bin", "w", 8) as new:
        for name in old.namelist():
            new.writestr(name, old.read(name))
    with pytest.raises(UnsupportedError, match="compressed"):
        read_torch_header(tmp_path / "b.bin")


def test_a_file_that_changes_after_opening(tmp_path):
    stored = open_checkpoint(write_folder(tmp_path)).tensors["embed"]
    os.truncate(stored.path, stored.offset + 4)
    with pytest.raises(InputError, match="ends in the middle of embed"):
        stored.read()
    stored.path.unlink()
    with pytest.raises(InputError, match="Cannot read embed"):
        stored.read()
