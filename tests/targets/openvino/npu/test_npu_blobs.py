"""With Intel's real compiler: `make test-npu`."""

import logging
import os
import shlex
import sys

import psutil
import pytest

import llmc
from llmc.targets.openvino.npu import CHIPS
from llmc.targets.openvino.npu.compiler import VARIABLE
from tests.support.half_device import altered, huge_residual, one_huge_token, slow_channel_biases
from tests.support.models import tiny_model

pytestmark = pytest.mark.npu

SMALL = {"targets": ["openvino"], "method": "rtn", "calibration": "none", "shapes": "8t32c,1t32c"}


def blobs(folder):
    return {file.relative_to(folder).as_posix(): file.read_bytes() for file in folder.rglob("*.blob")}


def test_a_model_compiles_for_every_chip_among_paths_with_spaces(tmp_path, monkeypatch):
    monkeypatch.setenv("LLMC_CACHE", str(tmp_path / "the café's cache"))
    output = tmp_path / "my bundle"
    manifest = llmc.export(tiny_model(tmp_path / "a model"), output=output, socs=CHIPS, jobs=3, **SMALL).manifest
    found, graphs = blobs(output), [graph for stage in manifest.targets["openvino"].stages for graph in stage.graphs]
    names = ("chunk0_8t32c", "chunk0_1t32c", "head0_1t")
    assert found.keys() == {f"openvino/{chip}/{name}.blob" for chip in CHIPS for name in names}
    assert found.keys() == {file for graph in graphs for file in graph.compiled.values()} <= manifest.files.keys()
    assert len(set(found.values())) == len(found)
    for name, content in found.items():
        assert content.startswith(b"\x7fELF")
        assert all(port in content for port in ([b"logits"] if "head" in name else [b"past_key_1", b"new_value_0"]))
        assert os.fsencode(tmp_path.name) not in content
    assert "OpenVINO 20" in manifest.versions["intel-npu-compiler"]
    assert "only compiled" in (output / "report.json").read_text()


@pytest.mark.parametrize(
    ("family", "config", "change", "options"),
    [
        ("gemma2", {"sliding_window": 6, "num_hidden_layers": 4}, None, {"group_size": 32}),
        ("gpt2", {}, None, {"precision": "A16W8"}),
        ("qwen3", {"intermediate_size": 172}, huge_residual, {}),
        ("llama", {}, one_huge_token, {"precision": "FP16"}),
        ("qwen2", {"rope_theta": 1e7}, slow_channel_biases, {}),
    ],
)
def test_other_families_and_rescaled_graphs_compile(tmp_path, family, config, change, options):
    model = altered(tmp_path, change, family, **config) if change else tiny_model(tmp_path / "model", family, **config)
    llmc.export(model, output=tmp_path / "out", socs=["npu4000"], verify=False, **SMALL | options)
    assert [content[:4] for content in blobs(tmp_path / "out").values()] == [b"\x7fELF"] * 3


@pytest.mark.parametrize(
    ("fault", "ending"),
    [("import os; os.abort()", "could not compile chunk1_1t32c"), ("import time; time.sleep(999)", "time limit")],
)
def test_a_crash_or_a_hang_names_the_chunk_and_keeps_finished_jobs(tmp_path, monkeypatch, caplog, fault, ending):
    """While `broken` exists, the compiler's interpreter runs the fault in place of the second chunk."""
    broken, pid, launcher = tmp_path / "broken", tmp_path / "pid", tmp_path / "python"
    python, flag, record, code = map(
        shlex.quote, map(str, (os.environ.get(VARIABLE, sys.executable), broken, pid, fault))
    )
    launcher.write_text(
        f'#!/bin/sh\ncase "$4" in chunk1*) test -e {flag} && echo $$ > {record} && exec {python} -c {code};; esac\n'
        f'exec {python} "$@"\n'
    )
    launcher.chmod(0o755)
    monkeypatch.setenv(VARIABLE, str(launcher))
    options = SMALL | {"shapes": "1t32c", "socs": ["npu4000"], "chunks": 2, "verify": False}
    model, output = tiny_model(tmp_path / "model"), tmp_path / "out"
    broken.touch()
    seconds = 45 if "sleep" in fault else 600
    with pytest.raises(llmc.Error, match=f"'chunk1 for npu4000'.*{ending}"):
        llmc.export(model, output=output, job_timeout=seconds, **options)
    assert not output.exists()
    assert ended(int(pid.read_text()))
    broken.unlink()
    with caplog.at_level(logging.INFO, "llmc"):
        llmc.export(model, output=output, **options)
    assert "1 of 3 compiled openvino jobs came from the cache" in caplog.text


def ended(pid):
    try:
        process = psutil.Process(pid)
        return bool(psutil.wait_procs([process], 5)[0]) or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
