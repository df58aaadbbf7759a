import json

import pytest
from click.testing import CliRunner

from llmc.cli.main import main
from llmc.compiler.work_cache import WorkCache


@pytest.fixture(autouse=True)
def _filled_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("LLMC_CACHE", str(tmp_path))
    with WorkCache() as cache:
        for key in "abc":
            with cache.put("layer", key, label=f"layer {key}") as folder:
                (folder / "w").write_bytes(bytes(1000))


def llmc(line):
    return CliRunner().invoke(main, line.split())


def test_the_cache_is_shown(tmp_path):
    assert f"{tmp_path}: 3 entries, 3.0 kB" in llmc("cache").stdout
    assert "layer b" in llmc("cache --entries").stdout
    shown = json.loads(llmc("cache --json").stdout)
    assert (shown["size"], {entry["key"] for entry in shown["entries"]}) == (3000, set("abc"))


def test_pruning_spares_a_running_export():
    assert json.loads(llmc("cache --json prune --older-than 1d").stdout)["removed"] == 0
    assert json.loads(llmc("cache prune --max-size 2kB --json").stdout)["freed"] == 1000
    with WorkCache() as running:
        assert running.get("layer", running.entries()[0].key)
        assert "Removed 1 entry (1.0 kB). Left: 1 (1.0 kB), 1 in use" in llmc("cache prune --all").stdout


@pytest.mark.parametrize("flags", ["", "--all --max-size 1GB", "--older-than 30", "--older-than 3x", "--max-size big"])
def test_an_unclear_request_removes_nothing(flags):
    assert llmc(f"cache prune {flags}").exit_code == 2
    assert len(WorkCache().entries()) == 3
