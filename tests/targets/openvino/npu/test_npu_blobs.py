"""With Intel's real compiler: `make test-npu`."""

import logging
import math
import os
import re
import shlex
import sys

import psutil
import pytest

import llmc
from llmc.runtime.engines.openvino import openvino
from llmc.targets.openvino.npu.chips import CHIPS
from llmc.targets.openvino.npu.compiler import PROPERTIES, VARIABLE, Compiler, Source
from tests.support.half_device import altered, huge_residual, one_huge_token, slow_channel_biases
from tests.support.models import tiny_model

pytestmark = pytest.mark.npu

SMALL = {"targets": ["openvino"], "method": "rtn", "calibration": "none", "shapes": "8t32c,1t32c"}
NF4 = {"method": "nncf", "weight_format": "nf4", "group_size": "channel", "calibration": "general"}
NF4 |= {"calibration_tokens": 128}


def blobs(folder):
    return {file.relative_to(folder).as_posix(): file.read_bytes() for file in folder.rglob("*.blob")}


def test_a_model_compiles_for_every_chip_among_paths_with_spaces(tmp_path, monkeypatch):
    monkeypatch.setenv("LLMC_CACHE", str(tmp_path / "the café's cache"))
    output = tmp_path / "my bundle"
    manifest = llmc.export(tiny_model(tmp_path / "a model"), output=output, socs=CHIPS, jobs=3, **SMALL).manifest
    found, functions = blobs(output), manifest.targets["openvino"].functions.values()
    names = ("layer0_8t32c", "layer0_1t32c", "final0_8t", "final0_1t", "logits0_8t", "logits0_1t")
    assert found.keys() == {f"openvino/{chip}/{name}.blob" for chip in CHIPS for name in names}
    assert found.keys() == {file for item in functions for file in item.compiled.values()} <= manifest.files.keys()
    assert len(set(found.values())) == len(found)
    for name, content in found.items():
        assert content.startswith(b"\x7fELF")
        assert all(port in content for port in [b"weight0", *([b"state_in_2"] if "layer" in name else [])])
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
        ("llama", {}, None, NF4),
    ],
)
def test_other_families_and_rescaled_graphs_compile(tmp_path, family, config, change, options):
    model = altered(tmp_path, change, family, **config) if change else tiny_model(tmp_path / "model", family, **config)
    bundle = llmc.export(model, output=tmp_path / "out", socs=["npu4000"], verify=False, **SMALL | options)
    functions = bundle.manifest.targets["openvino"].functions
    assert [content[:4] for content in blobs(bundle.path).values()] == [b"\x7fELF"] * len(functions)


@pytest.mark.parametrize("cache_precision", ["fp16", "int8"])
def test_the_compiled_step_has_no_task_that_rewrites_the_kv_cache(tmp_path, cache_precision):
    """A blob with profiling lists its tasks, each under the name of the op that it came from."""
    model = tiny_model(tmp_path / "model", hidden_size=256, num_hidden_layers=1, max_position_embeddings=512)
    options = {"shapes": "1t448c", "calibration": "general", "calibration_tokens": 1024, "verify": False}
    bundle = llmc.export(
        model, output=tmp_path / "out", socs=["npu4000"], cache_precision=cache_precision, **SMALL | options
    )
    folder, name = bundle.path / "openvino" / "functions", "layer0_1t448c"
    source = Source(f"{name}.xml", f"{name}.bin", "profiled.blob")
    Compiler.find("npu4000").compile("npu4000", [source], PROPERTIES | {"PERF_COUNT": "YES"}, folder)
    tasks = [task.decode() for task in re.findall(rb"\w+\?t_[\w/]+", (folder / source.blob).read_bytes())]
    ops = openvino.Core().read_model(folder / source.graph).get_ops()
    cache_sized = {op.friendly_name for op in ops if math.prod(op.output(0).shape) == 2 * 448 * 64}
    readers = {op.friendly_name for op in ops if {x.get_node().friendly_name for x in op.input_values()} & cache_sized}
    assert {task.partition("?")[0] for task in tasks} >= readers - cache_sized != set()
    assert [task for task in tasks if task.partition("?")[0] in cache_sized] == []
    assert [task for task in tasks if task.partition("?")[0] in readers and "memperm" in task] == []


def test_the_genai_pipeline_compiles_to_a_blob_without_weights(tmp_path):
    model = tiny_model(tmp_path / "model", hidden_size=512, intermediate_size=4096, num_hidden_layers=12)
    options = SMALL | {"targets": ["openvino-genai"], "socs": ["npu4000"], "shapes": "1t128c", "verify": False}
    plan = llmc.export(model, dry_run=True, **options)
    bundle = llmc.export(model, output=tmp_path / "out", **options)
    [(name, blob)] = blobs(bundle.path).items()
    assert bundle.manifest.targets["openvino-genai"].compiled == {"npu4000": name}
    assert blob.count(b"\x7fELF") >= 3  # prefill, decode and the head
    assert len(blob) < bundle.manifest.files["openvino-genai/openvino_model.bin"].size / 3
    assert bundle.size <= plan.bundle_bytes


@pytest.mark.parametrize(
    ("fault", "ending"),
    [("import os; os.abort()", "could not compile final0_1t"), ("import time; time.sleep(999)", "time limit")],
)
def test_a_crash_or_a_hang_names_the_job_and_keeps_finished_jobs(tmp_path, monkeypatch, caplog, fault, ending):
    """While `broken` exists, the compiler's interpreter runs the fault in place of the second job."""
    broken, pid, launcher = tmp_path / "broken", tmp_path / "pid", tmp_path / "python"
    python, flag, record, code = map(
        shlex.quote, map(str, (os.environ.get(VARIABLE, sys.executable), broken, pid, fault))
    )
    launcher.write_text(
        f'#!/bin/sh\ncase "$4" in */final0*) test -e {flag} && echo $$ > {record} && exec {python} -c {code};; esac\n'
        f'exec {python} "$@"\n'
    )
    launcher.chmod(0o755)
    monkeypatch.setenv(VARIABLE, str(launcher))
    options = SMALL | {"shapes": "1t32c", "socs": ["npu4000"], "chunks": 2, "verify": False}
    model, output = tiny_model(tmp_path / "model"), tmp_path / "out"
    broken.touch()
    seconds = 30 if "sleep" in fault else 600
    with pytest.raises(llmc.Error, match=f"'head for npu4000'.*{ending}"):
        llmc.export(model, output=output, job_timeout=seconds, **options)
    assert not output.exists()
    assert ended(int(pid.read_text()))
    broken.unlink()
    with caplog.at_level(logging.INFO, "llmc"):
        llmc.export(model, output=output, **options)
    assert "1 of 2 compiled openvino jobs came from the cache" in caplog.text


def ended(pid):
    try:
        process = psutil.Process(pid)
        return bool(psutil.wait_procs([process], 5)[0]) or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
