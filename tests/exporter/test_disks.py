"""Mount points and full disks."""

import errno
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import llmc
from llmc.exporter import driver
from llmc.exporter.planning import preparation
from tests.support.models import tiny_model

NAMESPACE = ["unshare", "--user", "--map-root-user", "--mount"]
FULL = os.strerror(errno.ENOSPC)


def test_on_real_mount_points_and_full_disks(tmp_path):
    trial = [*NAMESPACE, "mount", "-t", "tmpfs", "tmpfs", tmp_path]
    if not shutil.which("unshare") or subprocess.run(trial, capture_output=True).returncode:
        pytest.skip("this system gives no private mount namespace")
    cases = Path(__file__).with_name("small_disks.py")
    command = [*NAMESPACE, sys.executable, "-m", "pytest", "-q", "--tb=short", f"--basetemp={tmp_path}/inner", cases]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.parametrize(
    "error", [OSError(errno.EDQUOT, os.strerror(errno.EDQUOT)), Exception(f"{FULL} (os error 28)")]
)
@pytest.mark.parametrize(("module", "step"), [(preparation, "write_text_files"), (driver, "write_report")])
def test_a_full_disk_is_named_when_it_has_room_again(tmp_path, monkeypatch, module, step, error):
    def fail(*_):
        raise error

    monkeypatch.setattr(module, step, fail)
    folder = os.environ["LLMC_CACHE"] if module is preparation else tmp_path / "out"
    with pytest.raises(llmc.InputError, match=f"disk filled up while writing to {folder}"):
        llmc.export(tiny_model(tmp_path / "model"), output=tmp_path / "out", shapes="4t16c", method="rtn", verify=False)
