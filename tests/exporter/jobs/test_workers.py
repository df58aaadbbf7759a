import os
import subprocess
import sys
import threading
from functools import partial

import pytest

from llmc.compiler.progress import Progress
from llmc.compiler.work_cache import WorkCache
from llmc.errors import Error, UnsupportedError
from llmc.exporter.jobs import isolated, jobs_memory, run_jobs
from llmc.inputs.options import make_options
from llmc.targets.base import Job
from tests.support import job_functions as functions
from tests.support.job_functions import assert_all_end, eventually


@pytest.fixture
def run(tmp_path):
    def run(jobs, workers=1, **options):
        folder = tmp_path / f"out{len(list(tmp_path.glob('out*')))}"
        with WorkCache(tmp_path / "cache") as cache:
            run_jobs("onnx", jobs, folder, make_options(model="m", **options), workers, cache, Progress())
        return {path.relative_to(folder).as_posix(): path.read_text() for path in folder.rglob("*") if path.is_file()}

    return run


@pytest.mark.parametrize("workers", [1, 3])
def test_a_job_sees_only_what_it_needs_and_leaves_only_what_it_makes(run, workers):
    jobs = [
        Job("a", partial(functions.join, "a", "A"), ("a",)),
        Job("b", partial(functions.join, "chip/b", "B"), ("chip/b",), ("a",), isolated=True),
        Job("c", partial(functions.join, "c", "C"), ("c",), ("chip/b",)),
        Job("d", partial(functions.join, "d", "D"), ("d",), isolated=True),
    ]
    assert run(jobs, workers) == {"a": "A", "chip/b": "AB", "c": "ABC", "d": "D"}


def test_only_isolated_jobs_get_a_fresh_process(run):
    def job(name, isolated):
        return Job(name, lambda folder: (folder / name).write_text(str(os.getpid())), (name,), isolated=isolated)

    pids = run([job("a", False), job("b", True), job("c", True)])
    assert pids["a"] == str(os.getpid())
    assert len(set(pids.values())) == 3


def test_as_many_run_at_once_as_there_are_workers(run, tmp_path):
    jobs = [Job(name, partial(functions.meet, tmp_path, name, 2), (name,), isolated=True) for name in "abcd"]
    assert max(run(jobs, 2, job_timeout=30).values()) == "2"


@pytest.mark.parametrize(
    ("how", "words"),
    [
        ("crash", r"crashed \(Segmentation fault\)"),
        ("kill", "was killed"),
        ("exit", "stopped early, with exit status 0"),
        ("raise", "failed: KeyError: 'tensor 7'"),
    ],
)
def test_a_failure_names_the_job_and_shows_the_end_of_its_log(run, how, words):
    with pytest.raises(Error, match=f"onnx job 'chunk3' {words}") as caught:
        run([Job("chunk3", partial(functions.fail, how), ("out",), isolated=True)])
    assert caught.value.exit_code == 1
    assert "vendor line 99" in str(caught.value)
    assert "vendor line 10" not in str(caught.value)


def test_an_llmc_error_keeps_its_class(run):
    with pytest.raises(UnsupportedError, match=r"'chunk3' failed: This chip has no such op\.$"):
        run([Job("chunk3", partial(functions.fail, "refuse"), ("out",), isolated=True)])


@pytest.mark.parametrize("isolated", [False, True])
def test_a_job_must_write_what_it_promised(run, isolated):
    with pytest.raises(Error, match="'chunk3' ended without writing out"):
        run([Job("chunk3", partial(functions.fail, "quietly"), ("out",), isolated=isolated)])


@pytest.mark.parametrize(
    ("second", "words"),
    [
        (Job("b", print, ("b",), ("c",)), "needs c, which no earlier job makes"),
        (Job("b", print, ("a",)), "an earlier job makes too"),
        (Job("b", print, ("../b",)), "outside the target's folder"),
        (Job("b", partial(print, threading.Lock()), ("b",), isolated=True), "'b' cannot be sent to a worker"),
    ],
)
def test_faulty_jobs_are_refused_before_any_runs(run, tmp_path, second, words):
    with pytest.raises(Error, match=words):
        run([Job("a", partial(functions.counted, tmp_path / "tally", "a", ""), ("a",)), second])
    assert not (tmp_path / "tally").exists()


def test_notices_reach_the_user_and_vendor_output_does_not(run, caplog, capfd):
    for _ in ("compiled", "from the cache"):
        caplog.clear()
        run([Job("a", functions.warn, ("out",), isolated=True)])
        assert caplog.messages[0] == "100% of ops fell back"
    assert "vendor chatter" not in "".join(capfd.readouterr())


def test_a_hung_job_is_ended_with_its_children(run, tmp_path):
    with pytest.raises(Error, match=r"(?s)'head0' passed its time limit of 3 s.*compiling for ever"):
        run([Job("head0", partial(functions.hang, tmp_path / "pids"), ("out",), isolated=True)], job_timeout=3)
    assert_all_end(tmp_path / "pids")


def test_a_failure_ends_the_other_workers(run, tmp_path):
    jobs = [
        Job("a", partial(functions.hang, tmp_path / "pids"), ("a",), isolated=True),
        Job("b", partial(functions.fail_once_exists, tmp_path / "pids"), ("b",), isolated=True),
    ]
    with pytest.raises(Error, match="'b' failed: RuntimeError: gave up"):
        run(jobs, 2)
    assert_all_end(tmp_path / "pids")


def test_a_script_needs_no_main_guard_and_its_workers_die_with_it(tmp_path):
    (tmp_path / "script.py").write_text(f"""
import sys
from pathlib import Path
sys.path[:0] = {sys.path!r}
from llmc.compiler.work_cache import WorkCache
from llmc.compiler.progress import Progress
from llmc.exporter.jobs import run_jobs
from llmc.inputs.options import make_options
from llmc.targets.base import Job
from tests.support.job_functions import hang

def compile_chunk(folder):
    hang({str(tmp_path / "pids")!r}, folder)

print("started", flush=True)
job = Job("a", compile_chunk, ("a",), isolated=True)
run_jobs("onnx", [job], Path("out"), make_options(model="m"), 1, WorkCache(), Progress())
""")
    with subprocess.Popen([sys.executable, "script.py"], cwd=tmp_path, stdout=subprocess.PIPE, text=True) as script:
        try:
            eventually(lambda: (tmp_path / "pids").exists() or script.poll() is not None, 120)
        finally:
            script.kill()
        assert script.stdout.read() == "started\n"
    assert_all_end(tmp_path / "pids")


def test_a_rerun_skips_finished_jobs_until_what_they_depend_on_changes(run, tmp_path, monkeypatch):
    tally = tmp_path / "tally"

    def jobs(source="S", text="A"):
        return [
            Job("s", partial(functions.join, "s", source), ("s",)),
            Job("a", partial(functions.counted, tally, "a", text), ("a",), isolated=True),
            Job("b", partial(functions.counted, tally, "b", "B"), ("b",), ("s",), isolated=True),
        ]

    def ran():
        names = tally.read_text().split()
        tally.write_text("")
        return names

    with pytest.raises(Error, match="crashed"):
        run([*jobs()[:2], Job("b", partial(functions.fail, "crash"), ("b",), isolated=True)])
    assert ran() == ["a"]
    assert (run(jobs()), ran()) == ({"s": "S", "a": "A", "b": "SB"}, ["b"])
    assert (run(jobs(source="T"))["b"], ran()) == ("TB", ["b"])
    assert (run(jobs(text="Z"))["a"], ran()) == ("Z", ["a"])
    monkeypatch.setattr(isolated, "installed_versions", lambda names: dict.fromkeys(names, "99"))
    run(jobs())
    assert ran() == ["a", "b"]


def test_predicted_memory_is_that_of_the_largest_jobs_together():
    options = make_options(model="m")
    jobs = [Job(str(size), print, (), memory=size) for size in (10, 300, 20)]
    assert [jobs_memory(jobs, workers, options) for workers in (1, 2, 9)] == [300, 320, 330]
    assert jobs_memory([Job("a", print, (), isolated=True, memory=2**30)], 1, options) > 2**30
