"""What is refused, and what is planned, with no compiler."""

import sys

import pytest

import llmc
from llmc.compiler.ir import Node
from llmc.compiler.weights import StoredWeight
from llmc.errors import Error, UnsupportedError
from llmc.inputs.options import ExportOptions
from llmc.passes.quantize.formats import choose_format
from llmc.targets.openvino import TARGET
from llmc.targets.openvino.npu.compiler import VARIABLE, Compiler, Source
from tests.support.models import tiny_model


def program(path, body):
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return str(path)


def export(model, **options):
    return llmc.export(model, **{"targets": ["openvino"], "socs": ["npu4000"], "shapes": "8t32c"} | options)


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (None, "not a program"),
        ("echo No module named openvino; exit 1", "No module named"),
        ("true", "none that works"),
    ],
)
def test_without_a_compiler_the_export_is_refused_before_the_model_is_opened(tmp_path, monkeypatch, body, cause):
    monkeypatch.setenv(VARIABLE, program(tmp_path / "python", body) if body else str(tmp_path / "absent"))
    with pytest.raises(UnsupportedError, match=rf"(?s){cause}.*setup_npu_compiler.*leave out --soc"):
        export(tmp_path / "no model", output=tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_the_current_interpreter_is_asked_when_none_is_named(monkeypatch, tmp_path):
    monkeypatch.delenv(VARIABLE, raising=False)
    monkeypatch.setattr(sys, "executable", program(tmp_path / "python", "echo 'llmc-npu: 1.2'"))
    assert Compiler.find("npu4000") == Compiler(None, "1.2")


def test_a_dry_run_only_warns_and_plans_for_the_blobs(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv(VARIABLE, str(tmp_path / "absent"))
    model = tiny_model(tmp_path / "model")
    with_blobs, without = (export(model, socs=socs, method="rtn", dry_run=True) for socs in (["npu4000"], []))
    assert "would be refused" in caplog.text
    assert with_blobs.bundle_bytes > 2 * without.bundle_bytes


@pytest.mark.parametrize(("precision", "instead"), [("FP32", "FP16"), ("A8W4", "A16W4"), ("A8W8", "A16W8")])
def test_a_precision_that_the_chip_would_change_is_refused(tmp_path, precision, instead):
    with pytest.raises(UnsupportedError, match=f"no precision {precision}. Use -p {instead}"):
        export(tmp_path, precision=precision, output=tmp_path / "out")


@pytest.mark.parametrize(
    ("shape", "group"), [((576, 576), 64), ((2048, 2048), 128), ((14336, 4096), 128), ((64, 172), None)]
)
def test_every_matrix_gets_groups_of_128_if_they_divide_it(monkeypatch, shape, group):
    monkeypatch.setattr(Compiler, "find", lambda chip: Compiler(None, "none"))
    capabilities = TARGET(ExportOptions(model="any", targets=["openvino"], socs=["npu4000"])).capabilities()
    weight = StoredWeight("weight", shape, None, str)
    node = Node("linear", (Node("input", attrs={"shape": shape[1:]}),), weights={"weight": weight})
    assert choose_format(node, 4, None, capabilities).group_size == group


def test_a_relative_interpreter_still_works_from_a_jobs_folder(tmp_path, monkeypatch):
    program(tmp_path / "my python", 'echo \'llmc-npu: 1.2\'; test -z "$6" || touch "$6"')
    (tmp_path / "job").mkdir()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv(VARIABLE, "./my python")
    Compiler.find("npu4000").compile("npu4000", [Source("a.xml", "a.bin", "a b.blob")], {}, tmp_path / "job")
    assert (tmp_path / "job" / "a b.blob").exists()


def test_a_compiler_that_changed_during_the_export_is_an_error(tmp_path, monkeypatch):
    monkeypatch.setenv(VARIABLE, program(tmp_path / "python", "echo 'llmc-npu: 9.0'"))
    with pytest.raises(Error, match=r"compiler 9\.0, and the export began with 8\.4"):
        Compiler(None, "8.4").compile("npu4000", [Source("a.xml", "a.bin", "a.blob")], {}, tmp_path)
