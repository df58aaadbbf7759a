import hashlib
import os
import pickle
import subprocess
import sys
import time

import pytest

from llmc.compiler import work_cache
from llmc.compiler.work_cache import WorkCache, default_root, digest
from llmc.errors import InputError


def store(cache, key, content=b"0123456789", age=0):
    with cache.put("layer", key, label=f"label {key}") as folder:
        (folder / "inner").mkdir()
        (folder / "inner" / "w").write_bytes(content)
    os.utime(cache.path("layer", key).parent / "record.json", (time.time() - age,) * 2)


def keys(entries):
    return [entry.key for entry in entries]


def start(root, script):
    prelude = f"from llmc.compiler.work_cache import WorkCache\ncache = WorkCache({str(root)!r})\n"
    return subprocess.Popen([sys.executable, "-c", prelude + script], stdin=-1, stdout=-1, text=True)


def test_digest_depends_on_values_and_their_boundaries_only():
    assert digest({"a": 1, "b": [2]}) == digest({"b": (2,), "a": 1})
    assert len({digest("ab", "c"), digest("a", "bc"), digest(1), digest("1"), digest(True)}) == 5


def test_the_default_folder(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))
    monkeypatch.setenv("LLMC_CACHE", "~/work")
    assert default_root() == tmp_path / "work"
    monkeypatch.delenv("LLMC_CACHE")
    assert default_root() == tmp_path / "xdg" / "llmc"
    monkeypatch.delenv("XDG_CACHE_HOME")
    assert default_root() == tmp_path / ".cache" / "llmc"


def test_a_folder_that_cannot_be_used(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match="LLMC_CACHE"):
        WorkCache(tmp_path / "file")


@pytest.mark.parametrize("key", ["abc", "../Up", "a/b", ""])
def test_an_entry_outlives_its_writer(tmp_path, key):
    with WorkCache(tmp_path) as cache:
        assert cache.get("layer", key) is None
        store(cache, key)
    other = pickle.loads(pickle.dumps(cache))
    assert (other.get("layer", key) / "inner" / "w").read_bytes() == b"0123456789"
    assert [(entry.kind, entry.label, entry.size) for entry in other.entries()] == [("layer", f"label {key}", 10)]
    other.discard("layer", key)
    assert other.get("layer", key) is None


def test_a_failed_write_leaves_nothing(tmp_path):
    cache = WorkCache(tmp_path)
    with pytest.raises(KeyboardInterrupt), cache.put("layer", "a") as folder:
        (folder / "half").touch()
        raise KeyboardInterrupt
    assert cache.get("layer", "a") is None
    assert not list(tmp_path.rglob("half"))


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: (data / "inner" / "w").write_bytes(b"0123456780"),
        lambda data: (data / "inner" / "w").write_bytes(b"01"),
        lambda data: (data / "inner" / "w").unlink(),
        lambda data: (data.parent / "record.json").write_text("{"),
        lambda data: (data.parent / "record.json").unlink(),
    ],
)
def test_a_damaged_entry_is_deleted_and_can_be_redone(tmp_path, damage):
    cache = WorkCache(tmp_path)
    store(cache, "a")
    damage(cache.path("layer", "a"))
    assert cache.get("layer", "a") is None
    assert not cache.path("layer", "a").exists()
    store(cache, "a")
    damage(cache.path("layer", "a"))
    store(cache, "a", b"new")
    assert (cache.get("layer", "a") / "inner" / "w").read_bytes() == b"new"


def test_processes_write_the_same_keys_at_once(tmp_path):
    script = """
import os
print(flush=True), input()
for key in map(str, range(25)):
    with cache.put("layer", key) as folder:
        for name in "ab":
            (folder / name).write_text(str(os.getpid()))
    found = cache.get("layer", key)
    assert (found / "a").read_text() == (found / "b").read_text()
    cache.prune()
"""
    writers = [start(tmp_path, script) for _ in range(3)]
    for writer in writers:
        writer.stdout.readline()
    for writer in writers:
        print(file=writer.stdin, flush=True)
    for writer in writers:
        writer.communicate()
    assert [writer.returncode for writer in writers] == [0, 0, 0]


def test_a_running_process_keeps_its_work_and_a_killed_one_is_swept(tmp_path):
    with WorkCache(tmp_path) as cache:
        store(cache, "used")
        store(cache, "idle")
    script = "cache.get('layer', 'used')\nwith cache.scratch() as folder:\n    print(folder, flush=True), input()"
    with start(tmp_path, script) as process:
        scratch = process.stdout.readline().strip()
        cache = WorkCache(tmp_path)
        assert keys(cache.clear()) == ["idle"]
        cache.discard("layer", "used")
        assert [(entry.key, entry.in_use) for entry in cache.entries()] == [("used", True)]
        assert list(tmp_path.glob("users/*/tmp*")) == [tmp_path / scratch]
        process.kill()
    WorkCache(tmp_path).close()
    assert not list(tmp_path.glob("users/*/tmp*"))
    assert keys(cache.clear()) == ["used"]


def test_pruning_by_age_and_then_by_last_use(tmp_path):
    with WorkCache(tmp_path) as cache:
        for key, age in {"a": 500, "b": 400, "c": 300, "d": 200, "e": 100}.items():
            store(cache, key, age=age)
        cache.get("layer", "b")
    (tmp_path / "entries" / "mine" / "folder").mkdir(parents=True)
    cache = WorkCache(tmp_path)
    assert keys(cache.prune(older_than=350)) == ["a"]
    assert keys(cache.prune(max_size=25)) == ["c", "d"]
    assert keys(cache.clear()) == ["e", "b"]
    assert (tmp_path / "entries" / "mine" / "folder").exists()


def test_file_digests_are_remembered_until_the_file_changes(tmp_path, monkeypatch):
    hashed, sha256 = [], work_cache._sha256
    monkeypatch.setattr(work_cache, "_sha256", lambda path: (hashed.append(path), sha256(path))[1])
    path = tmp_path / "weights"
    (tmp_path / "link").symlink_to(path)
    for content in (b"base", b"tune"):
        (tmp_path / "new").write_bytes(content)
        os.utime(tmp_path / "new", (1000, 1000))
        (tmp_path / "new").replace(path)
        for name in ("weights", "link"):
            assert WorkCache(tmp_path / "cache").file_digest(tmp_path / name) == hashlib.sha256(content).hexdigest()
    assert len(hashed) == 2
