import json
import shutil

import pytest
from click.testing import CliRunner

import llmc
from llmc.cli.main import main
from llmc.compiler.checkpoint import StoredTensor
from llmc.exporter import machine
from llmc.units import GIB, MIB
from tests.support.models import tiny_model
from tools.random_checkpoint import CONFIGS, write_config

SMALL = {"shapes": "8t32c,1t32c", "method": "rtn"}


@pytest.fixture
def model(tmp_path, monkeypatch):
    """A checkpoint whose weights may not be read."""
    folder = tiny_model(tmp_path / "model")
    monkeypatch.setattr(StoredTensor, "read", lambda *_: pytest.fail("a weight was read"))
    monkeypatch.chdir(tmp_path)
    return folder


def test_a_dry_run_prints_chunks_sizes_memory_and_disk(model, tmp_path):
    result = CliRunner().invoke(main, ["export", str(model), "-n", "2", "--shapes", "8t32c", "--dry-run"])
    assert result.exit_code == 0, result.output
    for expected in ("chunk1", "layers 1-1", "kB", "Predicted peak memory", "calibration", "Predicted disk"):
        assert expected in result.stdout
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


def test_a_budget_that_cannot_be_met_is_refused_with_what_is_needed(model):
    with pytest.raises(llmc.InputError, match=r"needs [\d,]+ MiB.*--max-memory is 100 MiB.*Raise it to \d+MiB"):
        llmc.export(model, max_memory="100MiB", **SMALL)


def test_too_little_free_memory_is_refused(model, monkeypatch):
    monkeypatch.setattr(machine, "cgroup_headroom", lambda: [5 * MIB])
    with pytest.raises(llmc.InputError, match=r"needs [\d,]+ MiB.*only [\d,]+ MiB is free"):
        llmc.export(model, **SMALL)


def test_too_little_disk_is_refused(model, monkeypatch):
    usage = shutil.disk_usage(model)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(llmc.InputError, match=r"needs [\d.]+ kB of disk for the bundle.*1\.0 kB free"):
        llmc.export(model, **SMALL)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_size": "20kB"}, "--max-size is 20.0 kB"),
        ({"targets": "onxx"}, "Did you mean onnx"),
        ({"socs": "sm8650"}, "-t qnn"),
        ({"calibration_device": "cuda:63"}, "CUDA devices"),
        ({"calibration": "absent.txt"}, "absent.txt"),
        ({"precision": "FP32", "group_size": 32}, "no groups"),
    ],
)
def test_bad_options_are_refused_before_any_weight_is_read(model, options, message):
    with pytest.raises(llmc.InputError, match=message):
        llmc.export(model, shapes="8t32c", **options)


def test_the_planned_memory_depends_on_neither_depth_nor_cache_size(tmp_path):
    def extra_memory(layers, shapes):
        folder = tmp_path / f"{layers}-{shapes}"
        write_config(folder, CONFIGS["llama-3.2-3b"] | {"num_hidden_layers": layers})
        memory = llmc.export(folder, shapes=shapes, dry_run=True).memory
        return memory.peak - memory.at_start

    shallow = extra_memory(4, "256t1024c,1t1024c")
    assert shallow < 1.5 * GIB
    assert extra_memory(32, "256t1024c,1t1024c") == shallow == extra_memory(4, "256t8192c,1t8192c")


@pytest.mark.parametrize("target", ["onnx", "openvino"])
def test_the_planned_size_is_an_upper_bound_and_close(tmp_path, target):
    model = tiny_model(tmp_path / "model", hidden_size=256, intermediate_size=1024, num_hidden_layers=4)
    options = {"output": tmp_path / "out", "targets": target, **SMALL}
    planned = llmc.export(model, dry_run=True, **options).bundle_bytes
    assert 0.9 * planned < llmc.export(model, **options).size <= planned


@pytest.mark.parametrize(
    ("membership", "group", "files"),
    [
        ("0::/a/b", "a", {"memory.max": "1000", "memory.current": "700", "memory.stat": "anon 500\ninactive_file 200"}),
        (
            "5:cpu:/\n4:memory:/elsewhere",
            "memory",
            {"memory.limit_in_bytes": "1000", "memory.usage_in_bytes": "600", "memory.stat": "total_active_file 100"},
        ),
    ],
)
def test_a_container_s_limit_counts_but_not_its_page_cache(tmp_path, membership, group, files):
    (tmp_path / "cgroup").write_text(membership)
    (tmp_path / group / "b").mkdir(parents=True)
    (tmp_path / group / "b" / "memory.max").write_text("max")
    for name, text in files.items():
        (tmp_path / group / name).write_text(text)
    assert list(machine.cgroup_headroom(tmp_path / "cgroup", tmp_path)) == [500]


def test_the_summary_gives_size_time_memory_and_the_next_command(tmp_path):
    arguments = ["export", str(tiny_model(tmp_path / "model")), "--shapes", "8t32c", "-p", "int8", "-o"]
    result = CliRunner().invoke(main, [*arguments, str(tmp_path / "my [bold] out")])
    assert result.exit_code == 0, result.output
    for expected in ("size", "time", "peak memory", "KL", f"llmc run '{tmp_path}/my [bold] out'"):
        assert expected in result.stdout
    summary = json.loads(CliRunner().invoke(main, [*arguments, str(tmp_path / "json"), "--json"]).stdout)
    assert summary["size"] == llmc.Bundle.open(summary["output"]).size
