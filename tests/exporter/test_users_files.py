"""llmc deletes and overwrites only what it wrote."""

import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import llmc
from llmc.compiler.work_cache import WorkCache
from llmc.exporter import driver
from llmc.exporter.destination import draft_bundle
from tests.support.models import tiny_model

SMALL = {"shapes": "4t16c", "method": "rtn", "verify": False, "force": True}
UNHASHED = ("manifest.json", "report.json", "report.html")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def bundle(model, tmp_path_factory):
    return llmc.export(model, output=tmp_path_factory.mktemp("bundle") / "out", **SMALL).path


@pytest.fixture
def out(bundle, tmp_path):
    return shutil.copytree(bundle, tmp_path / "out")


@pytest.fixture
def no_work(monkeypatch):
    monkeypatch.setattr(driver, "compile_program", lambda *_: pytest.fail("the export was not refused at the start"))


def write(path, text="mine"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def contents(folder):
    return {
        path.relative_to(folder): path.readlink() if path.is_symlink() else path.is_file() and path.read_bytes()
        for path in folder.rglob("*")
    }


def test_force_replaces_the_bundle_and_keeps_all_else(model, out, tmp_path):
    old = set(contents(out))
    shutil.copytree(model, out / "source")
    recipe = write(out / "recipe.yaml", "model: ./source\nprecision: A8W8\ntargets: [onnx-genai]\n")
    for name in ("README.md", ".git/HEAD", "onnx/notes/todo.txt", "calibration.txt"):
        write(out / name)
    (out / "empty").mkdir()
    (out / "link").symlink_to(write(tmp_path / "elsewhere" / "file").parent)
    (out / "onnx" / "dangling").symlink_to("nowhere")
    mine = {name: content for name, content in contents(out).items() if name not in old}

    new = llmc.export(recipe=recipe, output=out, dump_ir=out / "ir", **SMALL)

    assert mine.items() <= contents(out).items()
    assert (out / "ir" / "00-trace.txt").is_file()
    assert sorted(path.name for path in (out / "onnx").iterdir()) == ["dangling", "notes"]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["elsewhere", "out"]
    assert not list(out.glob(".llmc*"))
    new.check_files()
    assert list(new.manifest.targets) == ["onnx-genai"]
    assert new.size == sum((out / name).stat().st_size for name in (*new.manifest.files, *UNHASHED))


def linked_target_folder(out):
    (out / "onnx").rename(out.parent / "moved")
    (out / "onnx").symlink_to(out.parent / "moved")


def folder_for_a_file(out):
    (out / "tokenizer.json").unlink()
    write(out / "tokenizer.json" / "inner")


@pytest.mark.parametrize(
    ("arrange", "options", "named"),
    [
        (lambda out: write(out / "onnx" / "chunk1.bin"), {"chunks": 2}, "onnx/chunk1.bin"),
        (lambda out: write(out / "onnx-genai"), {"targets": "onnx-genai"}, "onnx-genai"),
        (lambda out: write(out / "onnx-genai" / "genai_config.json"), {"targets": "onnx-genai"}, "onnx-genai"),
        (linked_target_folder, {}, "onnx"),
        (folder_for_a_file, {}, "tokenizer.json"),
    ],
)
def test_a_users_file_in_the_new_bundles_way_is_refused_at_the_start(model, out, no_work, arrange, options, named):
    arrange(out)
    before = contents(out.parent)
    with pytest.raises(llmc.InputError, match=f"place of {out / named},"):
        llmc.export(model, output=out, **SMALL, **options)
    assert contents(out.parent) == before


def test_a_source_model_that_shares_files_with_the_bundle_is_refused(model, out, no_work):
    shutil.copytree(model, out, dirs_exist_ok=True)
    with pytest.raises(llmc.InputError, match="is an input of this export"):
        llmc.export(out, output=out, **SMALL)


@pytest.mark.parametrize("name", ["notes.txt", "onnx/chunk1.bin"])
def test_a_file_that_arrives_during_the_export_is_kept(model, out, monkeypatch, name):
    report = driver.write_report
    monkeypatch.setattr(driver, "write_report", lambda *given: (report(*given), write(out / name)))
    if name == "notes.txt":
        llmc.export(model, output=out, chunks=2, **SMALL)
    else:
        with pytest.raises(llmc.InputError, match=name):
            llmc.export(model, output=out, chunks=2, **SMALL)
    assert (out / name).read_text() == "mine"
    llmc.Bundle.open(out).check_files()


def test_a_new_output_may_hold_the_dump_and_the_cache(model, tmp_path, monkeypatch):
    monkeypatch.setenv("LLMC_CACHE", str(tmp_path / "out" / "cache"))
    for _ in range(2):
        llmc.export(model, output=tmp_path / "out", dump_ir=tmp_path / "out" / "ir", **SMALL).check_files()
    assert (tmp_path / "out" / "ir" / "00-trace.txt").is_file()


def test_an_output_that_is_a_link_stays_one(model, tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "real")
    llmc.export(model, output=tmp_path / "link", **SMALL)
    write(tmp_path / "real" / "README.md")
    llmc.export(model, output=tmp_path / "link", **SMALL).check_files()
    assert (tmp_path / "link").is_symlink()
    assert (tmp_path / "real" / "README.md").exists()
    (tmp_path / "loop").symlink_to(tmp_path / "loop")
    with pytest.raises(llmc.InputError, match="Choose another -o"):
        llmc.export(model, output=tmp_path / "loop", **SMALL)


def test_an_interruption_at_any_move_leaves_the_earlier_bundle(out, monkeypatch):
    write(out / "README.md")
    before, rename, left = contents(out.parent), Path.rename, 0

    def interrupted(path, target):
        nonlocal left
        left -= path.is_file()
        if left == -1:
            left -= 1
            raise KeyboardInterrupt
        return rename(path, target)

    def replace_bundle():
        with draft_bundle(out, force=True) as draft:
            for name in ("manifest.json", "tokenizer.json", "other/file"):
                write(draft / name, "new")

    monkeypatch.setattr(Path, "rename", interrupted)
    for moves in range(len(llmc.Bundle.open(out).manifest.files) + 6):
        left = moves
        with pytest.raises(KeyboardInterrupt):
            replace_bundle()
        assert contents(out.parent) == before
    left = moves + 1
    replace_bundle()
    assert {path.name for path in out.iterdir()} == {"README.md", "manifest.json", "other", "tokenizer.json"}


def test_the_next_export_restores_a_bundle_that_a_killed_one_had_half_replaced(model, out):
    write(out / "README.md")
    before = contents(out.parent)
    script = (
        "import os, pathlib, signal, sys\n"
        "from llmc.exporter.destination import draft_bundle\n"
        "rename = pathlib.Path.rename\n"
        "def killed(path, target):\n"
        "    if path.match('new/manifest.json'): os.kill(os.getpid(), signal.SIGKILL)\n"
        "    return rename(path, target)\n"
        "pathlib.Path.rename = killed\n"
        "with draft_bundle(pathlib.Path(sys.argv[1]), force=True) as folder:\n"
        "    for name in ('manifest.json', 'tokenizer.json'): (folder / name).write_text('new')\n"
    )
    assert subprocess.run([sys.executable, "-c", script, out]).returncode == -signal.SIGKILL
    assert not (out / "manifest.json").exists()
    with pytest.raises(llmc.InputError, match="already holds a bundle"):
        llmc.export(model, output=out, **SMALL | {"force": False})
    assert contents(out.parent) == before


@pytest.mark.parametrize("linked", [False, True])
def test_a_dump_overwrites_only_earlier_dumps(model, tmp_path, no_work, linked):
    mine = write(tmp_path / ("notes.txt" if linked else "ir/01-fuse.txt"))
    if linked:
        (tmp_path / "ir").mkdir()
        (tmp_path / "ir" / "01-fuse.txt").symlink_to(mine)
    with pytest.raises(llmc.InputError, match=r"would overwrite .*01-fuse\.txt"):
        llmc.export(model, output=tmp_path / "out", dump_ir=tmp_path / "ir", **SMALL)
    assert mine.read_text() == "mine"


def test_clearing_the_cache_keeps_other_files_in_its_folder(tmp_path):
    names = [f"users/{'a' * 32}/photo.jpg", "entries/2024/may/record.json", f"digests/{'b' * 64}", "notes.txt"]
    mine = [write(tmp_path / name) for name in names]
    with WorkCache(tmp_path) as cache, cache.put("layer", "a"):
        pass
    assert [entry.key for entry in WorkCache(tmp_path).clear()] == ["a"]
    assert all(path.exists() for path in mine)
