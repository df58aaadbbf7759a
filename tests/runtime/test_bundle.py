import dataclasses
import re
import shutil
from pathlib import Path

import pytest

import llmc
from llmc.bundle.folder import is_bundle, write_manifest
from llmc.runtime.bundle import Bundle


@pytest.fixture
def copy(llama, tmp_path):
    return llama.copy(tmp_path)


def largest_file(folder):
    return max((file for file in folder.rglob("*") if file.is_file()), key=lambda file: file.stat().st_size)


def flip_a_byte(file):
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 1
    file.write_bytes(data)


def first_graph(manifest):
    return manifest["targets"]["onnx"]["stages"][0]["graphs"][0]


@pytest.mark.parametrize("target", ["onnx", "openvino"])
@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (Path.unlink, "missing"),
        (lambda file: file.write_bytes(b"cut"), "damaged.*3 bytes"),
        (flip_a_byte, "damaged.*SHA"),
    ],
)
def test_a_missing_or_damaged_file_is_named(copy, target, damage, cause):
    file = largest_file(copy.path / target)
    damage(file)
    with pytest.raises(llmc.InputError, match=f"{re.escape(file.name)} is {cause}"):
        llmc.load(copy.path, target=target)


def test_the_tokenizer_is_checked_too(copy):
    flip_a_byte(copy.path / "tokenizer.json")
    with pytest.raises(llmc.InputError, match=r"tokenizer\.json is damaged"):
        llmc.load(copy.path)


def test_hashing_can_be_turned_off(copy):
    flip_a_byte(largest_file(copy.path / "onnx"))
    assert llmc.load(copy.path, check_files=False).logits([1]).shape == (1, 320)


def test_a_moved_copy_of_one_target_runs(copy):
    shutil.rmtree(copy.path / "onnx")
    moved = copy.path.rename(copy.path.with_name("with spaces é"))
    copy.assert_logits(llmc.load(moved, target="openvino"), [1, 2, 3])


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda manifest: manifest.update(format_version=99), "format version 99"),
        (lambda manifest: manifest.pop("format_version"), "no format_version"),
        (lambda manifest: manifest.pop("model"), "model is missing"),
        (lambda manifest: manifest.update(targets={}), "no target"),
        (lambda manifest: manifest.update(shapes=["wide"]), "shapes"),
        (lambda manifest: manifest.update(shapes=["8t64c"]), "lacks a graph"),
        (lambda manifest: manifest["targets"]["onnx"]["stages"].pop(), "lacks its embedding or its head"),
        (lambda manifest: manifest["targets"]["onnx"].update(cache_form="other"), "cache_form"),
        (lambda manifest: manifest["targets"]["onnx"].update(engine="os.path"), "not installed"),
        (lambda manifest: first_graph(manifest).update(tokens="8"), r"graphs\[0\].tokens must be of type int"),
        (lambda manifest: first_graph(manifest).update(file="onnx/other.onnx"), "no hash for"),
        (lambda manifest: first_graph(manifest).update(file="onnx/../../x"), "outside"),
        (lambda manifest: first_graph(manifest).update(compiled={"chip": "C:x"}), "outside"),
        (lambda manifest: manifest["files"].update({"/x": {"size": 1, "sha256": ""}}), "outside"),
    ],
)
def test_a_wrong_manifest_is_refused_with_its_fault(copy, edit, cause):
    copy.edit_manifest(edit)
    with pytest.raises(llmc.InputError, match=cause):
        llmc.load(copy.path)


@pytest.mark.parametrize("text", ["", "{", "[]", "[" * 100_000, '{"name": "a web app"}'], ids=lambda text: text[:9])
def test_any_other_manifest_is_not_a_bundle(tmp_path, text):
    (tmp_path / "manifest.json").write_text(text)
    assert not is_bundle(tmp_path)
    with pytest.raises(llmc.InputError, match=r"manifest\.json is damaged"):
        Bundle.open(tmp_path)


def test_a_wrong_path_or_target_is_refused(llama, tmp_path):
    with pytest.raises(llmc.InputError, match="does not exist"):
        llmc.load(tmp_path / "absent")
    with pytest.raises(llmc.InputError, match="not a bundle"):
        llmc.load(llama.source)
    with pytest.raises(llmc.InputError, match="Choose from onnx, openvino"):
        llmc.load(llama.path, target="qnn")


def test_the_manifests_bytes_depend_only_on_its_content_and_target_order(llama, tmp_path):
    manifest = Bundle.open(llama.path).manifest
    write_manifest(tmp_path, dataclasses.replace(manifest, files=dict(reversed(manifest.files.items()))))
    assert (tmp_path / "manifest.json").read_bytes() == (llama.path / "manifest.json").read_bytes()
    write_manifest(tmp_path, dataclasses.replace(manifest, targets=dict(reversed(manifest.targets.items()))))
    assert is_bundle(tmp_path)
    assert Bundle.open(tmp_path).target_name() == "openvino"
