import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

import llmc
from llmc.bundle.selection import select_manifest
from llmc.cli.main import main
from llmc.runtime.engines import qnn, qnn_chip
from tests.support.models import tiny_model

RELEASED = sorted(Path(__file__).parents[1].glob("compatibility/releases/*/*.zip"))
IDS = list(range(10))
OPTIONS = {
    "targets": ["onnx", "qnn"],
    "socs": ["sm8650", "sm8750"],
    "precision": "A16W8",
    "method": "rtn",
    "shapes": "8t32c",
    "calibration_tokens": 1024,
    "share_weights": False,  # or the emulator could not load the binaries
    "verify": False,
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("model"), num_hidden_layers=1)


@pytest.fixture(scope="module")
def bundle(model, tmp_path_factory):
    return llmc.export(model, output=tmp_path_factory.mktemp("packing") / "out", **OPTIONS)


def contents(folder):
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def test_a_chip_gets_its_binaries_and_the_embedding_and_runs_as_before(bundle, tmp_path):
    packed = llmc.pack(bundle, tmp_path / "phone", soc="sm8750")
    names = {name for name in contents(packed) if "/" in name}
    assert {name for name in names if ".sm8750." not in name} == {
        name for name in bundle.manifest.files if name.startswith("qnn/embedding")
    }
    assert names >= {name for name in bundle.manifest.files if ".sm8750." in name}
    assert llmc.verify(packed, files_only=True)["unlisted_files"] == []
    expected = llmc.load(bundle, target="qnn", device="npu").logits(IDS)
    np.testing.assert_allclose(llmc.load(packed).logits(IDS), expected, atol=0.05)
    with pytest.raises(llmc.UnsupportedError, match="no cpu device"):
        llmc.load(packed, device="cpu")
    with pytest.raises(llmc.InputError, match="without its portable graphs"):
        llmc.pack(packed, tmp_path / "again", keep_portable=True)
    assert contents(llmc.pack(packed, tmp_path / "again")) == contents(packed)


@pytest.mark.parametrize(("options", "chips"), [({"soc": "sm8650", "keep_portable": True}, 1), ({"soc": "none"}, 0)])
def test_portable_graphs_can_be_kept(bundle, tmp_path, options, chips):
    packed = llmc.pack(bundle, tmp_path / "phone", target="qnn", **options)
    assert sum(any(chip in name for name in contents(packed)) for chip in OPTIONS["socs"]) == chips
    np.testing.assert_array_equal(llmc.load(packed).logits(IDS), llmc.load(bundle, target="qnn").logits(IDS))


def test_a_folder_named_after_a_chip_belongs_to_it(bundle):
    manifest = llmc.Bundle.open(bundle).manifest
    manifest.files.update(dict.fromkeys(["qnn/sm8650/a.blob", "qnn/sm8750/a.blob"], manifest.files["tokenizer.json"]))
    assert [name for name in select_manifest(manifest, "qnn", "sm8650").files if "blob" in name] == [
        "qnn/sm8650/a.blob"
    ]


@pytest.mark.parametrize("archive", RELEASED, ids=lambda path: path.stem)
def test_a_released_bundle_is_packed_in_the_present_format(archive, tmp_path):
    shutil.unpack_archive(archive, tmp_path / "old")
    before, packed = contents(tmp_path / "old"), llmc.pack(tmp_path / "old", tmp_path / "new")
    assert json.loads((packed.path / "manifest.json").read_bytes())["format_version"] > 1
    assert contents(tmp_path / "old") == before
    np.testing.assert_array_equal(*(llmc.load(path, threads=1).logits(IDS) for path in (packed, tmp_path / "old")))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": "qnn"}, "compiled for sm8650, sm8750. Choose one"),
        ({"target": "qnn", "soc": "sm8550"}, "not compiled for 'sm8550'. Choose from sm8650"),
        ({"target": "onnx", "soc": "sm8650"}, "Leave out --soc"),
        ({"target": "openvino"}, "holds no target"),
    ],
)
def test_what_the_bundle_lacks_is_refused(bundle, tmp_path, options, message):
    with pytest.raises(llmc.InputError, match=message):
        llmc.pack(bundle, tmp_path / "phone", **options)
    assert not list(tmp_path.iterdir())


def test_users_files_are_kept(bundle, tmp_path):
    (notes := tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(llmc.InputError, match="is not a bundle"):
        llmc.pack(bundle, tmp_path, force=True)
    with pytest.raises(llmc.InputError, match="is the bundle to pack"):
        llmc.pack(bundle, bundle, force=True)
    phone = llmc.pack(bundle, tmp_path / "phone", soc="sm8650").path
    notes.rename(phone / "qnn/notes.txt")
    with pytest.raises(llmc.InputError, match="--force"):
        llmc.pack(bundle, phone)
    llmc.pack(bundle, phone, force=True)
    assert [name for name in contents(phone) if name.startswith("qnn")] == ["qnn/notes.txt"]


def test_a_damaged_source_is_named_and_replaces_nothing(bundle, tmp_path):
    copy, phone = shutil.copytree(bundle, tmp_path / "copy"), llmc.pack(bundle, tmp_path / "phone", soc="sm8650")
    before, weights = contents(phone), copy / "onnx/chunk0.bin"
    weights.write_bytes(weights.read_bytes()[::-1])
    with pytest.raises(llmc.InputError, match=r"copy/onnx/chunk0\.bin is damaged"):
        llmc.pack(copy, phone, force=True)
    assert contents(phone) == before and sorted(path.name for path in tmp_path.iterdir()) == ["copy", "phone"]


def test_the_command_needs_no_compiler(bundle, tmp_path):
    blocked = "import sys; sys.modules.update(dict.fromkeys(['torch', 'onnx', 'onnxruntime', 'pydantic', 'psutil']))"
    command = [sys.executable, "-c", f"{blocked}; from llmc.cli.main import main; main()", "pack", bundle, "--json"]
    result = json.loads(subprocess.check_output([*command, "--soc", "SM8650", "-o", tmp_path / "phone"]))
    assert (result["target"], result["soc"]) == ("qnn", "sm8650")
    assert result["size"] == sum(map(len, contents(tmp_path / "phone").values())) < result["source_size"]
    assert "Packed onnx into" in CliRunner().invoke(main, ["pack", str(bundle), "-o", str(tmp_path / "pc")]).stdout


def test_max_size_counts_one_chip(model, bundle, tmp_path):
    limit = sum(entry.size for entry in bundle.files("qnn").values())
    exported = llmc.export(model, output=tmp_path / "out", max_size=limit, **OPTIONS)
    packed = llmc.pack(exported, tmp_path / "phone", soc="sm8650")
    assert packed.size < limit
    with pytest.raises(llmc.InputError, match="--max-size is"):
        llmc.export(model, output=tmp_path / "small", max_size=packed.size - 1, **OPTIONS)


@pytest.fixture
def on_chip(monkeypatch, tmp_path):
    """Takes the emulator for a chip with the given name, and returns the files that are opened on it."""

    def pretend(name):
        (tmp_path / "machine").write_text(f"{name}\n")
        opened, real = [], qnn.open_on_npu
        monkeypatch.setattr(qnn, "is_emulated", lambda: False)
        monkeypatch.setattr(qnn_chip, "_LINUX_NAME_FILE", tmp_path / "machine")
        monkeypatch.setattr(
            qnn, "open_on_npu", lambda path, _, *more: opened.append(path.name) or real(path, "sm8650", *more)
        )
        return opened

    return pretend


@pytest.mark.parametrize(
    ("name", "variable", "binaries"),
    [
        ("SM8750", "", {"sm8750"}),
        ("SM8550", "", set()),
        ("Snapdragon", "", set()),
        ("Snapdragon", "SM8650", {"sm8650"}),
    ],
)
def test_a_chip_gets_no_binary_but_its_own(bundle, on_chip, monkeypatch, name, variable, binaries):
    opened = on_chip(name)
    monkeypatch.setenv("LLMC_QNN_SOC", variable)
    llmc.load(bundle, target="qnn", device="npu").logits(IDS[:2])
    assert opened and {part for file in opened for part in file.split(".")[1:-1]} == binaries


def test_a_bundle_packed_for_another_chip_is_refused(bundle, on_chip, tmp_path):
    opened = on_chip("Snapdragon(R) X Elite - X1E78100 - Qualcomm(R) Oryon(TM) CPU")
    with pytest.raises(llmc.UnsupportedError, match="for sm8650, and this chip is sc8380xp"):
        llmc.load(llmc.pack(bundle, tmp_path / "phone", soc="sm8650")).logits(IDS)
    assert not opened
