"""Builds of the C runtime other than the installed one, and tiny models for them."""

import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

import llmc
from tests.support.families import FAMILIES, HYBRIDS, MIXTURES, SHARED_CACHE
from tests.support.models import tiny_model

NATIVE = Path(__file__).parents[2] / "native"

_SANITIZED = "-DCMAKE_BUILD_TYPE=Debug", "-DCMAKE_C_COMPILER=clang", "-DLLMC_COMPACT=ON"
_ADDRESSES = "-DCMAKE_C_FLAGS=-fsanitize=address,undefined -fno-sanitize-recover=all -DLLMC_ADDRESS_SANITIZER"
_ARM = "-DCMAKE_SYSTEM_NAME=Linux", "-DCMAKE_SYSTEM_PROCESSOR=aarch64", "-DCMAKE_C_COMPILER=aarch64-linux-gnu-gcc"
_WINDOWS = "-DCMAKE_SYSTEM_NAME=Windows", "-DCMAKE_SYSTEM_PROCESSOR=AMD64", "-DCMAKE_C_COMPILER=x86_64-w64-mingw32-gcc"
_STATIC = "-DCMAKE_EXE_LINKER_FLAGS=-static"

# name -> (the programs and files that it needs, CMake's flags, what runs its programs)
BUILDS = {
    "plain": (["cc"], [], []),
    "address": (["clang"], [*_SANITIZED, _ADDRESSES, "-DLLMC_FUZZER=ON"], []),
    "thread": (["clang"], [*_SANITIZED, "-DCMAKE_C_FLAGS=-fsanitize=thread"], ["setarch", "-R"]),
    "emulated-avx512": (["/usr/include/simde"], ["-DLLMC_EMULATE_AVX512=ON", "-DBUILD_SHARED_LIBS=ON"], []),
    "arm": (["aarch64-linux-gnu-gcc", "qemu-aarch64"], [*_ARM, _STATIC], ["qemu-aarch64", "-cpu", "cortex-a76"]),
    "windows": (["x86_64-w64-mingw32-gcc", "wine"], [*_WINDOWS, _STATIC], ["wine"]),
}

_WIDE = {"hidden_size": 96, "intermediate_size": 200}  # so that groups and panels end short
MODELS = {
    "dense": (FAMILIES["llama3"] | _WIDE, {"precision": "A8W4"}),
    "rings": (FAMILIES["gemma3"], {"precision": "A16W4", "group_size": 32, "cache_precision": "int8"}),
    "shared": (SHARED_CACHE, {"precision": "FP16"}),
    "sinks": (MIXTURES["gpt_oss"], {"precision": "A8W8"}),
    "delta-net": (HYBRIDS["qwen3_5"], {"precision": "FP32"}),
    "mamba-2": (HYBRIDS["granite4"], {"precision": "A8W4", "group_size": "channel"}),
}


def export_native(folder, name, shapes="40t320c"):
    """The default context has two segments of attention."""
    config, options = MODELS[name]
    source = tiny_model(folder / "source", **config | {"max_position_embeddings": 512, "vocab_size": 300})
    calibration = {"calibration_tokens": 1024} if "cache_precision" in options else {}
    settings = {"targets": "native", "method": "rtn", "shapes": shapes, "verify": False}
    if options["precision"].startswith("FP"):
        del settings["method"]
    return llmc.export(source, output=folder / "out", **settings, **options, **calibration)


def model_file(bundle):
    return bundle.path / bundle.manifest.targets["native"].flexible


def run(*command):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    assert result.returncode == 0, (result.stdout + result.stderr)[-6000:]
    return result.stdout


@dataclass(frozen=True)
class Build:
    folder: Path
    launcher: list

    def run(self, program, *arguments):
        [file] = (path for path in (self.folder / "tests").glob(f"{program}*") if path.suffix in ("", ".exe"))
        return run(*self.launcher, file, *arguments)

    def logits(self, model, kernels, ids, step):
        self.run("write_logits", model, kernels, output := self.folder / "logits", step, *ids)
        return np.fromfile(output, np.float32).reshape(len(ids), -1)


def build(folder, name):
    needs, flags, launcher = BUILDS[name]
    if missing := [item for item in needs if not shutil.which(item) and not Path(item).exists()]:
        pytest.skip(f"needs {missing[0]}: see docs/targets/native.md")
    run("cmake", "-S", NATIVE, "-B", folder, "-DLLMC_TESTS=ON", "-DLLMC_WERROR=ON", *flags)
    run("cmake", "--build", folder)
    return Build(folder, launcher)
