import os
import platform
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "tools" / "setup_npu_compiler.py"

pytestmark = pytest.mark.skipif((sys.platform, platform.machine()) != ("linux", "x86_64"), reason="for Linux on x86-64")


def set_up(folder, path):
    environment = os.environ | {"PATH": str(path)}
    return subprocess.run([sys.executable, SCRIPT, folder], capture_output=True, text=True, env=environment)


def test_it_lists_everything_that_is_missing_and_writes_nothing(tmp_path):
    done = set_up(tmp_path / "npu", tmp_path)
    assert (done.returncode, done.stdout) == (2, "")
    assert "apt-get install" in done.stderr
    assert "micromamba" in done.stderr
    assert not (tmp_path / "npu").exists()


def test_it_leaves_a_folder_of_other_files_alone(tmp_path):
    for name in ("wine", "micromamba"):
        (tmp_path / name).touch(0o755)
    (tmp_path / "mine" / "python").mkdir(parents=True)
    done = set_up(tmp_path / "mine", tmp_path)
    assert done.returncode == 2
    assert "holds other files" in done.stderr
    assert [item.name for item in (tmp_path / "mine").iterdir()] == ["python"]


@pytest.mark.npu
def test_a_second_run_installs_nothing():
    launcher = Path(os.environ.get("LLMC_NPU_PYTHON", "unset"))
    if launcher.name != "npu-python":
        pytest.skip("the compiler was not set up by this script")
    done = set_up(launcher.parent, os.environ["PATH"])
    assert (done.stdout, done.stderr) == (f"{launcher}\n", "")
