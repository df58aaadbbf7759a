"""Installs llmc as users do, and exports and runs from outside the checkout."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from tests.support.models import tiny_model

ROOT = Path(__file__).parent.parent


def run(*command, cwd):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    result = subprocess.run(list(map(str, command)), cwd=cwd, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


def wheel(tmp_path):
    run(sys.executable, "-m", "build", "--wheel", "--outdir", tmp_path / "dist", ROOT, cwd=tmp_path)
    return next((tmp_path / "dist").glob("*.whl"))


def git_url(tmp_path):
    clone = tmp_path / "repository"
    for name in ("llmc", "recipes", "calibration_data", "native"):
        shutil.copytree(ROOT / name, clone / name, ignore=shutil.ignore_patterns("__pycache__", "libllmc.*"))
    for name in ("pyproject.toml", "README.md", "hatch_build.py"):
        shutil.copy(ROOT / name, clone)
    run("git", "init", "-q", cwd=clone)
    run("git", "add", ".", cwd=clone)
    run("git", "-c", "user.name=test", "-c", "user.email=test@example.com", "commit", "-qm", "Test", cwd=clone)
    return f"git+{clone.as_uri()}"


@pytest.mark.parametrize("source", [wheel, pytest.param(git_url, marks=pytest.mark.full)])
def test_an_installed_copy_exports_a_shipped_recipe_and_runs(tmp_path, source):
    environment = tmp_path / "environment"
    venv.create(environment, with_pip=False)
    python = environment / "bin" / "python"
    run(sys.executable, "-m", "pip", "--python", python, "install", "-q", "--no-deps", source(tmp_path), cwd=tmp_path)
    # The dependencies are borrowed. A plain path entry does not bring this checkout's editable install along.
    (packages,) = environment.glob("lib/python*/site-packages")
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    assert run(python, "-c", "import llmc; print(llmc.__file__)", cwd=tmp_path).startswith(str(environment))

    llmc, model = environment / "bin" / "llmc", tiny_model(tmp_path / "model")
    small = ["--shapes", "8t64c,1t64c", "--chunks", "2", "--calibration-tokens", "1024"]
    run(llmc, "export", model, "-r", "smollm2-135m", "-o", "out", "-t", "native", "-t", "onnx", *small, cwd=tmp_path)
    assert run(llmc, "run", "out", "Hello", "--max-new-tokens", "8", "--temperature", "0", cwd=tmp_path).strip()
