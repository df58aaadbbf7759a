"""Exports onto real mount points and full disks. test_disks.py runs these in a mount namespace of their own."""

import os
import subprocess
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import pytest

import llmc
from llmc.compiler.progress import Progress
from llmc.compiler.work_cache import WorkCache
from llmc.exporter import driver
from llmc.exporter.jobs import run_jobs
from llmc.exporter.jobs.node import NodeJob
from llmc.inputs.options import make_options
from tests.support import job_functions, mock_hub
from tests.support.models import tiny_model

SMALL = {"shapes": "4t16c", "method": "rtn", "verify": False}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("model"))


def mount(*arguments):
    subprocess.run(["mount", *arguments], check=True)


def small_disk(folder):
    folder.mkdir(parents=True)
    mount("-t", "tmpfs", "-o", "size=16m,nr_inodes=300", "tmpfs", folder)
    return folder


def fill(disk, spare=0):
    (disk / "filler").write_bytes(bytes(os.statvfs(disk).f_bavail * os.statvfs(disk).f_frsize - spare))


def use_all_inodes(disk):
    with suppress(OSError):
        for number in range(1000):
            (disk / f"filler{number}").touch()


@dataclass(frozen=True)
class Meanwhile(llmc.Pass):
    action: object

    def run(self, program, context):
        if not context.planning:
            self.action()
        return program


@pytest.mark.parametrize("kind", ["tmpfs", "bind", "read-only parent"])
def test_the_output_is_a_mount_point(model, tmp_path, kind):
    out = tmp_path / "parent" / "out"
    if kind == "bind":
        out.mkdir(parents=True)
        mount("--bind", out, out)
    elif kind == "tmpfs":
        (small_disk(out) / "lost+found").mkdir()
    else:
        small_disk(out.parent)
        small_disk(out)
        mount("-o", "remount,ro,bind", out.parent)
    llmc.export(model, output=out, **SMALL).check_files()
    bundle = llmc.export(model, output=out, precision="A8W8", force=True, **SMALL)
    bundle.check_files()
    assert bundle.manifest.precision == "A8W8"
    assert list(out.parent.iterdir()) == [out]
    assert not list(out.glob(".*"))


def test_a_read_only_output_is_refused_by_name(model, tmp_path):
    mount("-o", "remount,ro,bind", small_disk(tmp_path / "out"))
    with pytest.raises(llmc.InputError, match=f"Cannot write into {tmp_path / 'out'}"):
        llmc.export(model, output=tmp_path / "out", **SMALL)


@pytest.mark.parametrize("exhaust", [fill, partial(fill, spare=8192), use_all_inodes])
@pytest.mark.parametrize("moment", ["start", "calibration", "verify"])
def test_the_caches_disk_is_full(model, tmp_path, monkeypatch, moment, exhaust):
    disk, out = small_disk(tmp_path / "disk"), tmp_path / "out"
    monkeypatch.setenv("LLMC_CACHE", str(disk / "cache"))
    if moment == "verify":
        llmc.export(model, output=out, **SMALL)
        command = partial(llmc.verify, out, windows=4)
    else:
        passes = [Meanwhile(partial(exhaust, disk))] if moment == "calibration" else []
        command = partial(llmc.export, model, output=out, shapes="4t16c", calibration_tokens=64, passes=passes)
    if moment != "calibration":
        exhaust(disk)
    with pytest.raises(llmc.InputError, match=f"writing to {disk / 'cache'}\\. .*LLMC_CACHE|{disk / 'cache'} has "):
        command()


@pytest.mark.parametrize("moment", ["run_jobs", "write_manifest", "write_report"])
def test_the_outputs_disk_is_full(model, tmp_path, monkeypatch, moment):
    disk, step = small_disk(tmp_path / "disk"), getattr(driver, moment)
    first = llmc.export(model, output=disk / "out", **SMALL)
    monkeypatch.setattr(driver, moment, lambda *given: (fill(disk), step(*given))[1])
    with pytest.raises(llmc.InputError, match=f"writing to {disk / 'out'}\\. .* -o"):
        llmc.export(model, output=disk / "out", precision="A8W8", force=True, **SMALL)
    first.check_files()


@pytest.mark.parametrize("name", ["tokenizer.json", "model.safetensors"])
def test_the_disk_fills_up_during_a_download(model, tmp_path, monkeypatch, name):
    disk, send = small_disk(tmp_path / "disk"), mock_hub._Handler._send_file

    def fill_and_send(handler, repo, file, data):
        if file == name and handler.command == "GET" and "Range" not in handler.headers:
            with suppress(OSError), (disk / "filler").open("ab") as filler:
                filler.write(bytes(2**25))
        return send(handler, repo, file, data)

    monkeypatch.setattr(mock_hub._Handler, "_send_file", fill_and_send)
    with mock_hub.serving(monkeypatch, disk) as hub:
        hub.repos["acme/tiny"] = model
        with pytest.raises(llmc.InputError, match=f"writing to {disk}\\. .*HF_HOME"):
            llmc.export("acme/tiny", output=tmp_path / "out", **SMALL)


def test_a_cluster_node_names_its_full_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("LLMC_CACHE", str(small_disk(tmp_path / "disk")))
    with closing(NodeJob()) as job:
        job.open([])
        with pytest.raises(llmc.InputError, match=f"writing to {tmp_path / 'disk'}\\. "):
            job.append("weights/big", bytes(2**25))


@pytest.mark.parametrize("how", ["raise", "crash", "say nothing"])
def test_the_disk_fills_up_in_a_worker(tmp_path, how):
    job = llmc.Job("big", partial(job_functions.overfill, how), ("out",), isolated=True)
    with WorkCache(small_disk(tmp_path / "disk")) as cache:
        with pytest.raises(llmc.InputError, match=f"writing to {tmp_path / 'disk'}\\. "):
            run_jobs("onnx", [job], tmp_path / "out", make_options(model="m"), 1, cache, Progress())
        assert cache.entries() == []


@pytest.mark.parametrize("exhaust", [fill, use_all_inodes])
def test_a_full_cache_can_be_pruned(tmp_path, exhaust):
    disk = small_disk(tmp_path / "disk")
    with WorkCache(disk) as cache, cache.put("layer", "a") as folder:
        Path(folder, "data").write_bytes(bytes(10**6))
    exhaust(disk)
    with WorkCache(disk) as cache:
        assert [entry.key for entry in cache.clear()] == ["a"]
