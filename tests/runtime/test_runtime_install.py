"""The runtime where the compiler's dependencies are absent."""

import json
import subprocess
import sys
import venv
from pathlib import Path

import pytest
from packaging.requirements import Requirement

import llmc
from tests.support.runtime_bundles import TARGETS

ROOT = Path(__file__).parents[2]
COMPILER_ONLY = [
    "torch",
    "transformers",
    "safetensors",
    "onnx",
    "onnx_ir",
    "pydantic",
    "rich",
    "psutil",
    "yaml",
    "nncf",
]
WITHOUT_COMPILER = f"""
import sys
sys.modules.update(dict.fromkeys({COMPILER_ONLY}))
from llmc.cli.main import main
main()
"""


def check_commands(command, exported, folder):
    def run(*arguments, status=0):
        done = subprocess.run(
            [*command, *arguments, "--json"], input="hi\n", capture_output=True, text=True, cwd=folder
        )
        assert done.returncode == status, done.stderr
        return json.loads(done.stdout)

    expected = exported.greedy(llmc.load(exported.path).encode([{"role": "user", "content": "hi"}]), 4)
    for target in TARGETS:
        assert run("run", exported.path, "hi", "-t", target, "--max-new-tokens", "4")["ids"] == expected
    assert run("chat", exported.path, "--static", "--max-new-tokens", "4")["replies"][0]["ids"] == expected
    assert run("inspect", exported.path)["precision"] == "FP32"
    assert run("bench", exported.path, "--runs", "1")["peak_memory_bytes"] > 0
    assert "has no self-test" in run("verify", exported.path, "--self-test", status=2)["error"]
    assert "pip install ." in run("export", exported.source, status=2)["error"]


def test_the_commands_work_with_the_compilers_imports_blocked(llama, tmp_path):
    check_commands([sys.executable, "-c", WITHOUT_COMPILER], llama, tmp_path)


@pytest.mark.full
def test_the_documented_runtime_install(llama, tmp_path):
    venv.create(tmp_path / "venv", with_pip=True)
    python = tmp_path / "venv/bin/python"
    subprocess.run(
        [python, "-m", "pip", "install", "-q", "--no-compile", "-r", "requirements-runtime.txt"], cwd=ROOT, check=True
    )
    subprocess.run([python, "-m", "pip", "install", "-q", "--no-deps", "."], cwd=ROOT, check=True)
    for package in ("torch", "transformers"):
        assert subprocess.run([python, "-c", f"import {package}"], capture_output=True).returncode == 1
    check_commands([tmp_path / "venv/bin/llmc"], llama, tmp_path)


def requirements_on(**platform):
    lines = (line.partition("#")[0].strip() for line in (ROOT / "requirements-runtime.txt").read_text().splitlines())
    listed = map(Requirement, filter(None, lines))
    return {item.name: str(item.specifier) for item in listed if not item.marker or item.marker.evaluate(platform)}


def test_only_windows_on_arm_goes_without_openvino():
    assert "openvino" not in requirements_on(sys_platform="win32", platform_machine="ARM64")
    for system, machine in [("win32", "AMD64"), ("darwin", "arm64"), ("linux", "aarch64"), ("linux", "x86_64")]:
        assert "openvino" in requirements_on(sys_platform=system, platform_machine=machine)


@pytest.mark.full
@pytest.mark.parametrize("python", ["3.12", "3.13"])
def test_the_runtime_has_wheels_for_windows_on_arm(python, tmp_path):
    """pip evaluates markers for this machine, whatever `--platform` says, so the file's are applied first."""
    wanted = map("".join, requirements_on(sys_platform="win32", platform_machine="ARM64").items())
    platform = ["--platform", "win_arm64", "--python-version", python, "--only-binary", ":all:"]
    command = [sys.executable, "-m", "pip", "download", "-q", "-d", tmp_path, *platform]
    subprocess.run([*command, *wanted, "onnxruntime-qnn>=2.7", "colorama", "hatchling"], check=True)
