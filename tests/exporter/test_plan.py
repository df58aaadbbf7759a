import json
import shutil

import pytest
from click.testing import CliRunner

import llmc
from llmc.cli.main import main
from llmc.compiler.checkpoint import StoredTensor
from llmc.exporter.planning import machine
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
    for expected in (
        "chunk1",
        "layers 1-1",
        "kB",
        "Predicted peak memory",
        "calibration",
        "Predicted disk",
        "Estimated time",
    ):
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


def test_the_time_estimate_follows_the_work_and_the_machine(tmp_path, monkeypatch):
    write_config(tmp_path, CONFIGS["llama-3.2-1b"] | {"num_hidden_layers": 2})

    def seconds(cores=1, slowness=1, **options):
        monkeypatch.setattr(machine, "torch_cores", lambda: cores)
        monkeypatch.setattr(machine, "slowness", lambda: slowness)
        monkeypatch.setattr(machine, "product_slowness", lambda: slowness)
        plan = llmc.export(tmp_path, dry_run=True, **options)
        return plan.to_json()["seconds"] - plan.phase_seconds["tracing"]

    usual = seconds()
    assert 0 < seconds(method="rtn") < seconds(calibration_tokens=4096) < usual
    assert seconds(cores=8) < usual / 2
    assert seconds(slowness=2) == pytest.approx(2 * usual, rel=0.01)


def test_a_container_s_cpu_quota_counts(tmp_path):
    (tmp_path / "cpu.max").write_text("50000 100000")
    assert machine.usable_cores(tmp_path / "cpu.max") == 1
    (tmp_path / "cpu.max").write_text("max 100000")
    assert machine.usable_cores(tmp_path / "cpu.max") == machine.usable_cores(tmp_path / "absent")


def test_the_plan_warns_of_portable_kernels_and_names_the_fast_choice(model, caplog):
    pytest.importorskip("executorch")
    assert not llmc.export(model, targets="executorch", precision="A8W4", dry_run=True, **SMALL).targets[0].warnings
    assert "too slow" not in caplog.text
    plan = llmc.export(model, targets="executorch", dry_run=True, **SMALL).targets[0]
    assert "too slow to use" in caplog.text and "-p A8W4" in plan.warnings[0] and "-p A8W4" in plan.computes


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
    for expected in (
        "size",
        "time",
        "peak memory",
        "KL",
        "excellent",
        "capital of France",
        f"llmc run '{tmp_path}/my [bold] out'",
    ):
        assert expected in result.stdout
    summary = json.loads(CliRunner().invoke(main, [*arguments, str(tmp_path / "json"), "--json"]).stdout)
    assert summary["size"] == llmc.Bundle.open(summary["output"]).size
