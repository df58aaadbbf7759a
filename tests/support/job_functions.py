"""What test jobs run, and how a test waits for them. It imports little, so that a worker starts quickly."""

import ctypes
import logging
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil

from llmc.errors import UnsupportedError


def join(output, text, folder):
    """Writes `text` after the contents of every file that it was given."""
    given = "".join(path.read_text() for path in sorted(folder.rglob("*")) if path.is_file())
    (folder / output).write_text(given + text)
    (folder / "litter").write_text("left behind")


def counted(tally, output, text, folder):
    with Path(tally).open("a") as file:
        file.write(f"{output}\n")
    join(output, text, folder)


def meet(place, own, party, folder):
    """Waits until `party` jobs have started, then writes how many are running."""
    (Path(place) / f"{own}.started").touch()
    while len(list(Path(place).glob("*.started"))) < party:
        time.sleep(0.01)
    time.sleep(0.2)
    (folder / own).write_text(str(len(list(Path(place).glob("*.started"))) - len(list(Path(place).glob("*.ended")))))
    (Path(place) / f"{own}.ended").touch()


def fail(how, folder):
    print("\n".join(f"vendor line {number}" for number in range(100)))
    if how == "crash":
        ctypes.string_at(0)
    if how == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    if how == "exit":
        sys.exit(0)
    if how == "refuse":
        raise UnsupportedError("This chip has no such op.")
    if how == "raise":
        raise KeyError("tensor 7")


def hang(pid_file, folder):
    """Starts two children, one in a session of its own, and sleeps while holding the interpreter's lock."""
    children = [subprocess.Popen(["sleep", "60"], start_new_session=own) for own in (False, True)]
    print("compiling for ever")
    draft = Path(f"{pid_file}.part")
    draft.write_text(" ".join(str(pid) for pid in (os.getpid(), *(child.pid for child in children))))
    draft.replace(pid_file)
    ctypes.PyDLL(None).sleep(60)


def fail_once_exists(path, folder):
    while not Path(path).exists():
        time.sleep(0.01)
    raise RuntimeError("gave up")


def warn(folder):
    print("vendor chatter")
    logging.getLogger("llmc").warning("100% of ops fell back")
    (folder / "out").touch()


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def assert_all_end(pid_file):
    def alive(pid):
        try:
            return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    pids = [int(pid) for pid in pid_file.read_text().split()]
    assert len(pids) == 3
    eventually(lambda: not any(map(alive, pids)), 10)


def overfill(how, folder):
    """Writes until a small disk is full, and then ends as vendors' tools do."""
    try:
        (folder / "out").write_bytes(bytes(2**25))
    except OSError:
        if how == "raise":
            raise
        if how == "crash":
            os.abort()
