"""An input that changes during the work is named, and nothing that was read from it reaches the cache."""

import os
import shutil
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import llmc
from llmc.compiler.work_cache import WorkCache
from llmc.exporter import driver
from llmc.exporter.jobs import isolated
from llmc.passes.quantize.gptq import walk
from llmc.verification.reference import Reference
from tests.support.models import tiny_model
from tests.support.programs import bundle_files

CALIBRATED = {"shapes": "8t32c", "calibration_tokens": 128, "verify": False, "force": True}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("original") / "model")


@pytest.fixture
def model(original, tmp_path, monkeypatch):
    monkeypatch.setenv("LLMC_CACHE", str(tmp_path / "cache"))
    return shutil.copytree(original, tmp_path / "model")


@pytest.fixture(scope="module")
def clean(original):
    return bundle_files(llmc.export(original, output=original.parent / "out", **CALIBRATED).path)


def before_first_call(monkeypatch, owner, name, action):
    function, actions = getattr(owner, name), [action]

    def call(*given, **named):
        while actions:
            actions.pop()()
        return function(*given, **named)

    monkeypatch.setattr(owner, name, call)


def replace(path):
    save_file({name: -tensor for name, tensor in load_file(path).items()}, f"{path}.new", {"format": "pt"})
    Path(f"{path}.new").replace(path)


def edit_keeping_size_and_date(path):
    status = path.stat()
    with path.open("r+b") as file:
        file.seek(status.st_size // 2)
        file.write(bytes(status.st_size // 4))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def append(path):
    path.write_bytes(path.read_bytes() + b"\n")


def kinds():
    return {entry.kind for entry in WorkCache().entries()} - {"source"}


@pytest.mark.parametrize(
    "change", [replace, edit_keeping_size_and_date, lambda path: os.truncate(path, 999), os.unlink]
)
def test_weights_that_change_during_calibration_do_not_reach_the_cache(original, model, clean, monkeypatch, change):
    weights, out = model / "model.safetensors", model.parent / "out"
    before_first_call(monkeypatch, walk, "fit_group", lambda: change(weights))
    with pytest.raises(llmc.InputError, match=f"{weights} .* while llmc was using it"):
        llmc.export(model, output=out, **CALIBRATED)
    assert not out.exists()
    assert not kinds()
    if change is replace:
        shutil.copy(original / weights.name, weights)
        assert bundle_files(llmc.export(model, output=out, **CALIBRATED).path) == clean


PASS = """
import dataclasses, pathlib, llmc

@dataclasses.dataclass(frozen=True)
class Add(llmc.Pass):
    notes: pathlib.Path
    changes_model = True

    def run(self, program, context):
        delta = context.open_safetensors(pathlib.Path(__file__).with_name("delta.safetensors"))["delta"]
        add = lambda node: node.with_weights(weight=llmc.MappedWeight(lambda a, b: a + b, node.weight, delta))
        return program.rewrite(lambda node: add(node) if node.matches("linear", "o_proj") else None)
"""


@pytest.mark.parametrize(
    "name",
    [
        *(
            f"model/{name}"
            for name in ("config.json", "generation_config.json", "tokenizer.json", "chat_template.jinja")
        ),
        *("text.txt", "preformatter.json", "add.py", "notes.txt", "delta.safetensors"),
    ],
)
def test_any_input_that_changes_is_named(model, tmp_path, monkeypatch, name):
    files = {"text.txt": "Some text.\n", "preformatter.json": '{"prompt_no_input": "{instruction}"}', "add.py": PASS}
    for file, text in (files | {"notes.txt": ""}).items():
        (tmp_path / file).write_text(text)
    save_file({"delta": torch.ones(64, 64)}, tmp_path / "delta.safetensors")
    before_first_call(monkeypatch, walk, "fit_group", lambda: append(tmp_path / name))
    with pytest.raises(llmc.InputError, match=f"{tmp_path / name} changed"):
        llmc.export(
            model,
            output=tmp_path / "out",
            calibration=tmp_path / "text.txt",
            preformatter=tmp_path / "preformatter.json",
            passes=[{"pass": f"{tmp_path}/add.py:Add", "options": {"notes": tmp_path / "notes.txt"}}],
            **CALIBRATED,
        )
    assert not kinds()


def test_only_the_texts_in_a_calibration_folder_are_inputs(model, tmp_path, monkeypatch):
    folder = tmp_path / "texts"
    for name in ("inner/text.txt", ".git/index.txt"):
        (folder / name).parent.mkdir(parents=True)
        (folder / name).write_text("Some text.\n")
    before_first_call(monkeypatch, driver, "write_report", lambda: append(folder / ".git/index.txt"))
    llmc.export(model, output=tmp_path / "out", calibration=folder, **CALIBRATED)
    before_first_call(monkeypatch, driver, "write_report", lambda: append(folder / "inner/text.txt"))
    with pytest.raises(llmc.InputError, match=r"text\.txt changed"):
        llmc.export(model, output=tmp_path / "out", calibration=folder, **CALIBRATED)


def test_a_change_after_the_last_read_still_stops_the_bundle(model, tmp_path, monkeypatch):
    before_first_call(monkeypatch, driver, "write_report", lambda: append(model / "config.json"))
    with pytest.raises(llmc.InputError, match=r"config\.json changed"):
        llmc.export(model, output=tmp_path / "out", method="rtn", shapes="8t32c", verify=False)
    assert not (tmp_path / "out").exists()


@dataclass(frozen=True)
class Log(llmc.Pass):
    file: Path

    def run(self, program, context):
        append(self.file)
        return program


def test_files_that_are_no_input_may_change(model, tmp_path, monkeypatch):
    for name in ("export.log", "pass.log"):
        (model / name).touch()
    before_first_call(monkeypatch, driver, "write_report", lambda: append(model / "export.log"))
    options = {"method": "rtn", "shapes": "8t32c", "verify": False, "passes": [Log(model / "pass.log")]}
    llmc.export(model, output=tmp_path / "out", **options).check_files()


def test_weights_that_change_on_their_way_to_a_worker_do_not_reach_the_cache(model, tmp_path, monkeypatch):
    pytest.importorskip("executorch")
    before_first_call(monkeypatch, isolated, "link", lambda: replace(model / "model.safetensors"))
    with pytest.raises(llmc.InputError, match=r"model\.safetensors changed"):
        llmc.export(model, output=tmp_path / "out", targets="executorch", precision="FP32", shapes="8t32c", jobs=1)
    assert not kinds()


def test_weights_that_change_during_verify_do_not_become_the_cached_reference(model, tmp_path, monkeypatch):
    llmc.export(model, output=tmp_path / "out", precision="FP32", shapes="8t32c", verify=False)
    before_first_call(monkeypatch, Reference, "run", lambda: replace(model / "model.safetensors"))
    with pytest.raises(llmc.InputError, match=r"model\.safetensors changed"):
        llmc.verify(tmp_path / "out", windows=1)
    assert not kinds()
