import os
import random
import shutil
import socket
import sys
import tempfile
import threading
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest

import llmc
from llmc.compiler.progress import Progress
from llmc.compiler.work_cache import WorkCache
from llmc.exporter.jobs import check_cluster, cluster, run_jobs
from llmc.exporter.jobs.node import PIECE_BYTES, software
from llmc.inputs.options import make_options
from llmc.targets.onnx.target import OnnxTarget
from tests.support import job_functions as functions
from tests.support.job_functions import assert_all_end
from tests.support.models import tiny_model
from tests.support.ray_cluster import ENVIRONMENT, LocalNode


@pytest.fixture(scope="module", autouse=True)
def _quiet_ray():
    with pytest.MonkeyPatch.context() as patch:
        for name, value in {**ENVIRONMENT, "RAY_NUM_REDIS_GET_RETRIES": "1"}.items():
            patch.setenv(name, value)
        constants = pytest.importorskip("ray._private.ray_constants")
        assert not constants.ENABLE_RAY_CLUSTER, "Ray was imported too early, and would look for a public address"
        yield


@pytest.fixture(scope="module")
def nodes():
    started = []
    with tempfile.TemporaryDirectory() as folder:  # pytest's own are too long for the paths of Ray's sockets
        try:
            started.append(LocalNode(folder))
            started.append(LocalNode(folder, started[0].address))
            yield started
        finally:
            for node in reversed(started):
                node.kill()


@pytest.fixture
def run(nodes, tmp_path):
    def run(jobs, **options):
        with WorkCache(tmp_path / "cache") as cache:
            options = make_options(model="m", ray=nodes[0].address, **options)
            run_jobs("onnx", jobs, tmp_path / "out", options, 1, cache, Progress())
        return {path.name: path.read_text() for path in (tmp_path / "out").iterdir()}

    return run


@pytest.fixture
def export(tmp_path, monkeypatch):
    """Each export has an empty cache, so that it runs every job."""
    model = tiny_model(tmp_path / "model")

    def export(name, **options):
        monkeypatch.setenv("LLMC_CACHE", str(tmp_path / f"{name}-cache"))
        output = tmp_path / name
        llmc.export(model, output=output, method="rtn", shapes="8t32c,1t32c", chunks=2, verify=False, **options)
        files = (path for path in output.rglob("*") if path.is_file() and path.stem != "report")
        return {path.relative_to(output): path.read_bytes() for path in files}

    return export


@pytest.mark.parametrize("address", ["local", "host", "http://host:1", "host:port"])
def test_a_malformed_address_is_refused(address):
    with pytest.raises(llmc.InputError, match="Write HOST:PORT"):
        check_cluster(make_options(model="m", ray=address))


def test_an_unreachable_cluster_is_refused_before_the_model_is_opened(tmp_path):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        with pytest.raises(
            llmc.InputError, match=r"Cannot reach a Ray cluster at 127\.0\.0\.1:\d+: Connection refused"
        ):
            llmc.export(tmp_path / "no model", ray=f"127.0.0.1:{deaf.getsockname()[1]}")


def test_a_missing_package_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(llmc.InputError, match=r'pip install "\.\[ray\]"'):
        check_cluster(make_options(model="m", ray="auto"))


def test_jobs_spread_over_the_nodes_and_files_travel_both_ways(nodes, run, tmp_path):
    def meet(name, folder):
        functions.meet(tmp_path, name, 2, folder)
        (folder / name).write_text(str(folder))

    large = random.Random(0).randbytes(PIECE_BYTES + 50).hex()
    made = run(
        [
            llmc.Job("large", partial(functions.join, "large", large), ("large",)),
            llmc.Job("empty", partial(functions.join, "empty", ""), ("empty",)),
            *(llmc.Job(name, partial(meet, name), (name,), isolated=True) for name in "ab"),
            llmc.Job("copy", partial(functions.join, "copy", "!"), ("copy",), ("large", "empty"), isolated=True),
        ],
        job_timeout=60,
    )
    assert made.keys() == {"large", "empty", "a", "b", "copy"}
    assert made["copy"] == f"{large}!"
    assert {Path(made[name]).parents[3] for name in "ab"} == {node.cache for node in nodes}
    assert not any(Path(made[name]).exists() for name in "ab")
    sockets = [item for node in nodes for process in node.family for item in process.net_connections()]
    assert {end.ip.removeprefix("::ffff:") for item in sockets for end in (item.laddr, item.raddr) if end} == {
        "127.0.0.1"
    }


@pytest.fixture
def _isolated_chunks(monkeypatch):
    """Sends the ONNX target's chunks to workers, which then start far sooner than a vendor's compiler does."""
    build = OnnxTarget.build

    def with_isolated_chunks(self, program):
        built = build(self, program)
        return replace(built, jobs=[replace(job, isolated=job.name.startswith("chunk")) for job in built.jobs])

    monkeypatch.setattr(OnnxTarget, "build", with_isolated_chunks)


def test_a_ray_export_equals_the_local_one(nodes, export, monkeypatch, request):
    local = export("local")
    request.getfixturevalue("_isolated_chunks")
    sent, run = [], cluster.Cluster.run
    monkeypatch.setattr(cluster.Cluster, "run", lambda *given: sent.append(given[2].name) or run(*given))
    assert export("ray", ray=nodes[0].address) == local
    assert sorted(sent) == ["chunk0.bin", "chunk1.bin"]


@pytest.mark.full
def test_a_killed_worker_is_tried_again_but_a_refusal_is_not(run, tmp_path, caplog):
    def die_once(folder):
        if not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            functions.fail("kill", folder)
        (folder / "a").write_text("second try")

    assert run([llmc.Job("a", die_once, ("a",), isolated=True)]) == {"a": "second try"}
    with pytest.raises(llmc.UnsupportedError, match="'b' failed: This chip"):
        run([llmc.Job("b", partial(functions.fail, "refuse"), ("b",), isolated=True)])
    assert caplog.text.count("Trying again") == 1
    with pytest.raises(llmc.Error, match="'c' was killed"):
        run([llmc.Job("c", partial(functions.fail, "kill"), ("c",), isolated=True)])
    assert caplog.text.count("Trying again") == 3


@pytest.mark.full
def test_a_failure_ends_the_workers_on_other_nodes(run, tmp_path):
    jobs = [
        llmc.Job("a", partial(functions.hang, tmp_path / "pids"), ("a",), isolated=True),
        llmc.Job("b", partial(functions.fail_once_exists, tmp_path / "pids"), ("b",), isolated=True),
    ]
    with pytest.raises(llmc.Error, match="'b' failed"):
        run(jobs)
    assert_all_end(tmp_path / "pids")


@pytest.mark.full
def test_a_job_that_no_node_can_hold_does_not_wait_for_ever(run):
    with pytest.raises(llmc.Error, match=r"No Ray node has a core and .* for the onnx job 'huge'"):
        run([llmc.Job("huge", print, ("a",), isolated=True, memory=2**40)], job_timeout=1)


def test_a_node_with_other_software_is_refused():
    theirs = software(["onnx", "numpy"]) | {"onnx": None, "numpy": "1.0"}
    with pytest.raises(llmc.InputError, match=r"onnx is missing there and .* here; numpy is 1\.0 there"):
        cluster._compare("Ray node 1", theirs, ["onnx", "numpy"])


@pytest.mark.full
@pytest.mark.parametrize("target", ["onnx", "executorch"])
def test_an_export_that_loses_a_node_half_way_equals_the_local_one(nodes, export, caplog, request, target):
    pytest.importorskip(target)
    options = {"targets": target, "precision": "A8W4"}
    local, done = export("local", **options), threading.Event()
    request.getfixturevalue("_isolated_chunks")
    if nodes[1].process.poll() is not None:
        nodes[1] = LocalNode(nodes[1].cache.parent, nodes[0].address)
    shutil.rmtree(nodes[1].cache, ignore_errors=True)

    def kill_the_node_once_it_is_working():
        while not done.wait(0.05):
            if any("log" in files for _, _, files in os.walk(nodes[1].cache)):
                nodes[1].kill()
                return

    killer = threading.Thread(target=kill_the_node_once_it_is_working)
    killer.start()
    try:
        assert export("ray", ray=nodes[0].address, **options) == local
    finally:
        done.set()
        killer.join()
    assert nodes[1].process.poll() is not None
    assert "lost its worker or its Ray node" in caplog.text
