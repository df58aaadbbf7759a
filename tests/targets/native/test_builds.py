"""The C library in other builds: with sanitizers, for other processors and systems, and inside an app."""

import os
import shutil
import sys
from types import SimpleNamespace

import numpy as np
import pytest

import llmc
from llmc.runtime.engines.native.engine import NativeEngine
from llmc.runtime.engines.native.library import kernel_sets
from tests.support.native_builds import MODELS, NATIVE, export_native, model_file, run
from tests.support.op_suite import SETUPS, failures
from tests.support.runtime_bundles import greedy_ids, random_ids
from tests.targets.test_ops import mixed_layers, per_token

full = pytest.mark.full
NATIVE_SETUPS = [setup for setup in SETUPS if setup.target == "native"]
OTHER_KERNELS = [("emulated-avx512", "avx512"), ("arm", "dotprod"), ("arm", "portable")]


def check_ops(tmp_path):
    for number, (setup, cases) in enumerate((s, c) for s in NATIVE_SETUPS for c in (per_token, mixed_layers)):
        (folder := tmp_path / str(number)).mkdir()
        assert failures(folder, setup, cases) == {}


@pytest.mark.parametrize("name", ["plain", *(pytest.param(name, marks=full) for name in ("address", "thread"))])
def test_the_c_tests_pass(exported, built, name):
    built(name).run("test_api", *(model_file(exported(model)) for model in MODELS))


def test_a_static_build_defines_only_names_with_the_prefix(built):
    listed = run("nm", "-g", "--defined-only", "--format=just-symbols", built("plain").folder / "libllmc.a").split()
    assert "llmc_open" in listed
    assert [name for name in listed if not name.lstrip("_").startswith("llmc_")] == []


def test_a_forked_child_can_close_a_model(exported):
    script = (
        "import llmc, os, signal, sys; session = llmc.load(sys.argv[1], threads=2); session.logits([1, 2, 3])\n"
        "if not os.fork(): signal.alarm(20); session.close(); os._exit(0)\n"
        "print(os.wait()[1])"
    )
    assert run(sys.executable, "-c", script, exported("dense").path) == "0\n"


@full
@pytest.mark.parametrize("name", ["emulated-avx512", "arm", "windows"])
def test_the_c_tests_pass_under_emulation(exported, built, name):
    built(name).run("test_api", *(model_file(exported(model)) for model in ("dense", "mamba-2")))


@full
@pytest.mark.parametrize("kernels", kernel_sets()[1:])
def test_the_slower_kernel_sets_pass_the_op_suite(tmp_path, monkeypatch, kernels):
    monkeypatch.setenv("LLMC_NATIVE_KERNELS", kernels)
    check_ops(tmp_path)


@full
@pytest.mark.parametrize(("name", "kernels"), OTHER_KERNELS)
def test_other_processors_kernels_pass_the_op_suite(built, tmp_path, monkeypatch, name, kernels):
    def in_another_process(engine):
        def replay(ids, start, keep):
            text[start:] = ids.tolist()
            return built(name).logits(engine.folder / engine.target.flexible, kernels, text, len(ids))[-keep:]

        text = []
        return SimpleNamespace(run=replay)

    monkeypatch.setattr(NativeEngine, "load_flexible_lean", in_another_process)
    check_ops(tmp_path)


@full
@pytest.mark.parametrize(("name", "kernels"), OTHER_KERNELS[:2])
@pytest.mark.parametrize("model", MODELS)
def test_other_processors_kernels_give_this_ones_bits(exported, built, name, kernels, model):
    ids = random_ids(271)
    found, expected = built(name).logits(model_file(exported(model)), kernels, ids, 15), llmc.load(exported(model))
    uses_maths_library = name == "arm" and model in ("delta-net", "mamba-2")
    np.testing.assert_allclose(found, expected.logits(ids), rtol=0, atol=1e-5 if uses_maths_library else 0)


@full
def test_the_fuzzer_finds_nothing(built, tmp_path):
    (seeds := tmp_path / "seeds").mkdir()
    for name in MODELS:
        shutil.copy(model_file(export_native(tmp_path / name, name, "4t48c")), seeds / name)
    limits = (f"-max_total_time={os.environ.get('LLMC_FUZZ_SECONDS', 30)}", "-max_len=2000000", "-timeout=20")
    built("address").run("fuzz_loader", seeds, "-seed=1", *limits, f"-artifact_prefix={tmp_path}/")


def test_the_example_gives_pythons_tokens(exported, built):
    prompt, bundle = random_ids(50), exported("dense")
    expected = greedy_ids(llmc.load(bundle), prompt, 20)
    assert (
        list(map(int, built("plain").run("generate", model_file(bundle), len(expected), *prompt).split())) == expected
    )


@full
def test_a_real_model_answers_from_the_example_outside_the_checkout_and_on_arm(built, tmp_path):
    options = {"targets": "native", "precision": "A8W8", "method": "rtn", "context": 256}
    bundle = llmc.export("HuggingFaceTB/SmolLM2-135M-Instruct", output=tmp_path / "out", **options)
    session = llmc.load(bundle)
    prompt = session.encode([{"role": "user", "content": "What is the capital of France?"}])
    expected = greedy_ids(session, prompt, 8)
    assert "Paris" in session.tokenizer.decode(expected)

    app, library = (shutil.copytree(folder, tmp_path / folder.name) for folder in (NATIVE / "examples", NATIVE))
    run("cmake", "-S", app, "-B", app / "build", f"-DLLMC_NATIVE={library}")
    run("cmake", "--build", app / "build")
    arguments = (model_file(bundle), len(expected), *prompt)
    for reply in (run(app / "build" / "generate", *arguments), built("arm").run("generate", *arguments)):
        assert list(map(int, reply.split())) == expected
