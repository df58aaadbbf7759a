"""Whole tiny models through Qualcomm's compiler, its emulator and the CPU."""

import json
import logging
import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from importlib.metadata import PackageNotFoundError

import numpy as np
import onnx
import pytest

import llmc
from llmc.compiler.pipeline import Pass
from llmc.errors import InputError, UnsupportedError
from llmc.runtime.engines import qnn as engine, qnn_support
from llmc.runtime.engines.ort_support import ports
from llmc.runtime.engines.qnn_support import CHIPS, FINALIZATION_MODE, open_on_npu
from llmc.targets.qnn import compiler, target
from tests.support.families import FAMILIES, family_model
from tests.support.models import BOS_ID, reference_logits, tiny_model
from tests.support.outliers import huge_first_positions, huge_key_bias, huge_start_token
from tests.support.programs import divergence, random_ids
from tests.support.qnn_integers import read_integers

IDS = random_ids(26, vocabulary=298)  # three windows of 8, then two single steps
SETTINGS = {"targets": ["qnn"], "precision": "A16W8", "shapes": "8t32c,1t32c", "calibration_tokens": 2048}


def export(model, folder, **options):
    return llmc.export(model, output=folder / "bundle", **SETTINGS | {"verify": False} | options)


def logits(bundle, ids=IDS, **placement):
    return llmc.load(bundle.path, target="qnn", **{"device": "npu"} | placement).logits(ids)


def verification(bundle):
    return json.loads((bundle.path / "report.json").read_text())["verification"]["targets"]["qnn"]


def binaries(bundle):
    return sorted(path.name for path in (bundle.path / "qnn").glob("*.bin"))


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("llama"), tie_word_embeddings=True)


@pytest.fixture(scope="module")
def shared(llama, tmp_path_factory):
    return export(llama, tmp_path_factory.mktemp("shared"), chunks=2, socs=["sm8650"], verify=True)


@pytest.fixture(scope="module")
def unshared(llama, tmp_path_factory):
    """A16W4 by the default method, beside another target."""
    options = {"precision": "A16W4", "group_size": 32, "targets": ["qnn", "onnx"], "share_weights": False}
    return export(llama, tmp_path_factory.mktemp("unshared"), socs=["sm8750"], verify=True, **options)


@pytest.mark.parametrize("placement", [{}, {"device": "cpu"}, {"offload": 1}], ids=str)
def test_matches_transformers_wherever_it_runs(llama, shared, placement):
    assert divergence(reference_logits(llama, IDS), logits(shared, **placement)) < 0.002


def test_shared_binaries_are_never_given_to_the_emulator(shared, caplog):
    assert binaries(shared) == ["chunk0.sm8650.bin", "chunk1.sm8650.bin", "head0.sm8650.bin"]
    with caplog.at_level(logging.INFO, "llmc"):
        assert list(llmc.load(shared.path, device="npu").generate(IDS[:9], max_new_tokens=3, temperature=0))
    assert "Hexagon emulator" in caplog.text and "cannot load binaries that share weights" in caplog.text
    found = verification(shared)
    assert found["device"] == "npu" and "were only compiled, for sm8650" in found["note"]


def test_the_command_prints_nothing_but_its_result(shared):
    command = [sys.executable, "-m", "llmc", "run", shared.path, "hi", "--raw", "--max-new-tokens", "2", "--json"]
    done = subprocess.run([*command, "--device", "npu"], capture_output=True, text=True, check=True)
    assert json.loads(done.stdout) and "emulator" in done.stderr


def test_graphs_that_share_weights_compute_what_they_do_alone(shared, tmp_path, monkeypatch):
    """The emulator cannot reload their binary, but it runs the sessions that compiled it."""
    folder, sessions = shutil.copytree(shared.path / "qnn", tmp_path / "qnn"), {}

    def keeping(path, *more, **named):
        return sessions.setdefault(path, open_on_npu(path, *more, **named))

    monkeypatch.setattr(compiler, "open_on_npu", keeping)
    compiler.compile_binary(
        {"chunk0_8t32c.onnx": "a.onnx", "chunk0_1t32c.onnx": "b.onnx"}, "both.bin", "sm8650", folder
    )
    assert len(sessions) == 2
    for path, session in sessions.items():
        random = np.random.default_rng(0)
        feed = {name: np.ones(port.shape, port.dtype) for name, port in ports(session.get_inputs()).items()}
        feed["hidden"] = random.normal(0, 0.1, feed["hidden"].shape).astype(np.float32)
        feed |= {name: random.integers(64, 192, feed[name].shape, np.uint8) for name in ("past_key_0", "past_value_0")}
        for together, alone in zip(
            session.run(None, feed),
            open_on_npu(path, "sm8650", 1, {}, {FINALIZATION_MODE: "3"}).run(None, feed),
            strict=True,
        ):
            np.testing.assert_array_equal(together, alone)


def test_no_step_transposes_the_cache_and_each_product_is_of_one_head(shared):
    [stage] = shared.manifest.targets["qnn"].stages[1:2]
    for graph in stage.graphs:
        model = onnx.shape_inference.infer_shapes(onnx.load(shared.path / graph.file))
        shapes = {
            item.name: [axis.dim_value for axis in item.type.tensor_type.shape.dim] for item in model.graph.value_info
        }
        results = {
            op: [shapes[node.output[0]] for node in model.graph.node if node.op_type == op]
            for op in ("Transpose", "Softmax")
        }
        assert results["Transpose"] and all(
            shape[:2] + shape[3:] == [1, 1, graph.tokens] for shape in results["Transpose"]
        )
        assert results["Softmax"] == ([[1, 1, 8, 40]] * 4 if graph.tokens == 8 else [[1, 1, 2, 33]] * 2)


def test_a_saved_session_keeps_transposed_keys(shared, tmp_path):
    first, second = (llmc.load(shared.path, device="cpu") for _ in range(2))
    list(first.generate(IDS[:16], max_new_tokens=1))
    first.save(tmp_path / "saved")
    second.restore(tmp_path / "saved")
    replies = [session.generate(IDS[:19], max_new_tokens=6, temperature=0) for session in (first, second)]
    assert [piece.id for piece in replies[0]] == [piece.id for piece in replies[1]]
    for session, name in ((first, "first"), (second, "second")):
        session.save(tmp_path / name)
    with np.load(tmp_path / "first") as kept, np.load(tmp_path / "second") as restored:
        [keys] = [name for name in kept if name.endswith("key_1")]
        assert kept[keys].shape[2] > 19 and np.array_equal(kept[keys], restored[keys])


def test_the_provider_takes_the_modes(shared, monkeypatch, capfd):
    """It ignores names that it does not know, so its own log is the proof."""
    quiet = qnn_support.session_options

    def verbose(threads):
        options = quiet(threads)
        options.log_severity_level = 0
        return options

    monkeypatch.setattr(qnn_support, "session_options", verbose)
    monkeypatch.setenv("LLMC_QNN_PERFORMANCE", "power_saver")
    logits(shared, IDS[:1])
    log = capfd.readouterr().err
    assert "Htp performance mode: power_saver" in log and "htp_graph_finalization_optimization_mode: 3" in log
    monkeypatch.setenv("LLMC_QNN_PERFORMANCE", "turbo")
    with pytest.raises(InputError, match="LLMC_QNN_PERFORMANCE is 'turbo'"):
        logits(shared)


RPCMEM = """
#include <stdlib.h>
void *rpcmem_alloc(int heap, unsigned flags, int size) { return aligned_alloc(4096, (size / 4096 + 1) * 4096); }
void rpcmem_free(void *memory) { free(memory); }
int rpcmem_to_fd(void *memory) { return 1000; }
void remote_register_buf_attr2(void) {}
"""


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_the_cache_is_offered_in_shared_memory_and_a_refusal_changes_no_token(shared, tmp_path, monkeypatch, caplog):
    """With a stand-in for the driver's allocator. The emulator cannot register such memory, and so refuses it."""
    monkeypatch.setenv("LLMC_QNN_SHARED_BUFFERS", "1")
    with caplog.at_level(logging.INFO, "llmc"):
        expected = llmc.load(shared.path, device="npu").generate("hi there", max_new_tokens=4, temperature=0)
        expected = "".join(piece.text for piece in expected)
    assert "shares no memory" in caplog.text
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "libcdsprpc.so"], input=RPCMEM, text=True, check=True
    )
    command = [sys.executable, "-m", "llmc", "run", shared.path, "hi there", "--raw", "--max-new-tokens", "4", "--json"]
    command += ["--temperature", "0", "--device", "npu", "--debug"]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"LD_LIBRARY_PATH": str(tmp_path)})
    assert "memRegister() failed" in done.stderr and "refused shared memory" in done.stderr
    assert json.loads(done.stdout)["text"] == expected


def test_each_compiled_graph_is_one_npu_node_and_the_bundle_names_no_folder(shared):
    for stage in shared.manifest.targets["qnn"].stages[1:]:
        for graph in stage.graphs:
            [node] = onnx.load(shared.path / graph.compiled["sm8650"]).graph.node
            assert node.op_type == "EPContext" and f"{stage.name}.sm8650.bin".encode() in node.SerializeToString()
    root = str(shared.path.parents[1]).encode()
    assert not [file for file in (shared.path / "qnn").iterdir() if root in file.read_bytes()]


def test_unshared_binaries_run_after_a_move_and_equal_the_portable_graphs(unshared, tmp_path, caplog, monkeypatch):
    assert len(binaries(unshared)) == 4 and "ran the binaries for sm8750" in verification(unshared)["note"]
    moved = shutil.copytree(unshared.path, tmp_path / "moved")
    with caplog.at_level(logging.INFO, "llmc"):
        compiled = llmc.load(moved, device="npu").logits(IDS)
        assert "Running the binaries for sm8750" in caplog.text and "portable" not in caplog.text
        monkeypatch.setattr(engine, "version", lambda _: "99")
        np.testing.assert_array_equal(logits(unshared), compiled)
        assert "another version" in caplog.text


def test_four_bit_weights_are_those_of_the_other_target(unshared):
    floats = llmc.load(unshared.path, target="onnx").logits(IDS)
    assert divergence(floats, logits(unshared)) < 0.002
    matrices = read_integers(unshared)
    assert {(matrix.min(), matrix.max()) for matrix in matrices[:14]} == {(-8, 7)}
    assert matrices[-1].shape == (320, 64) and matrices[-1].max() == 127


def test_binaries_run_at_a_width_where_larger_groups_crash(tmp_path):
    model = tiny_model(tmp_path / "model", intermediate_size=576, num_hidden_layers=1)
    options = {"precision": "A16W4", "method": "rtn", "shapes": "1t32c", "socs": ["sm8650"]}
    with pytest.raises(UnsupportedError, match="one of: 32, channel"):
        export(model, tmp_path, group_size=64, **options)
    bundle = export(model, tmp_path, **options)
    assert divergence(logits(bundle, IDS[:3], device="cpu"), logits(bundle, IDS[:3])) < 0.002


@pytest.mark.parametrize("make", [huge_start_token, huge_first_positions, huge_key_bias])
def test_outliers_do_not_change_the_answer(make, tmp_path):
    """Against the same weights with float activations."""
    bundle = export(make(tmp_path / "model"), tmp_path, targets=["onnx", "qnn"])
    floats, integers = llmc.load(bundle.path), llmc.load(bundle.path, target="qnn", device="npu")
    for ids in ([BOS_ID, *IDS], IDS[:9]):
        assert divergence(floats.logits(ids), integers.logits(ids)) < 0.003


DEFAULT_FAMILIES = ("gemma2", "qwen3")  # sliding windows and soft caps; a norm on each head


@pytest.mark.parametrize(
    "family", [name if name in DEFAULT_FAMILIES else pytest.param(name, marks=pytest.mark.full) for name in FAMILIES]
)
def test_family_matches_transformers_on_the_emulator(family, tmp_path):
    model = family_model(tmp_path / "model", family)
    expected, found = reference_logits(model, IDS), logits(export(model, tmp_path, verify=True))
    assert np.linalg.norm(found - expected) < 0.06 * np.linalg.norm(expected)


def test_stages_too_slow_to_emulate_are_checked_on_the_cpu_and_the_report_says_so(llama, tmp_path, monkeypatch):
    opened, real = [], engine.open_on_npu
    monkeypatch.setattr(engine, "open_on_npu", lambda path, *more: opened.append(path.name) or real(path, *more))
    monkeypatch.setattr(target, "_EMULATOR_SECONDS", 1.5)
    bundle = export(llama, tmp_path, chunks=2, verify=True)
    assert {name.partition("_")[0] for name in opened} == {"chunk0"} and not binaries(bundle)
    assert "chunk1, head0 ran as portable graphs on the CPU" in verification(bundle)["note"]


@dataclass(frozen=True)
class UseErf(Pass):
    def rewrite(self, node):
        return node.replace(op="erf") if node.op == "silu" else None


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"passes": [UseErf()]}, "no op erf"),
        ({"precision": "A8W4"}, "Choose from A16W4, A16W8"),
        ({"socs": ["sm8450"]}, "Choose from sm8550"),
        ({"precision": "A16W4", "group_size": 16}, "32, channel"),
        ({"calibration": "none", "calibration_tokens": None}, "needs calibration"),
    ],
)
def test_what_it_cannot_do_is_refused(llama, tmp_path, options, message):
    with pytest.raises((InputError, UnsupportedError), match=message):
        export(llama, tmp_path, **options)
    assert not (tmp_path / "bundle").exists()


def test_without_the_package_export_says_what_to_install_and_the_cpu_still_runs(llama, shared, tmp_path, monkeypatch):
    def missing(name):
        raise PackageNotFoundError(name)

    monkeypatch.setattr(target, "version", missing)
    monkeypatch.setattr(engine, "version", missing)
    with pytest.raises(UnsupportedError, match=r'pip install "\.\[qnn\]"'):
        export(llama, tmp_path)
    with pytest.raises(UnsupportedError, match="pip install onnxruntime-qnn"):
        logits(shared)
    assert divergence(reference_logits(llama, IDS), logits(shared, device="cpu")) < 0.002


@pytest.mark.full
@pytest.mark.parametrize("chip", CHIPS)
def test_each_chips_binaries_run(llama, chip, tmp_path):
    options = {"precision": "A16W4", "method": "rtn", "shapes": "8t32c", "socs": [chip]}
    bundle = export(llama, tmp_path, **options)
    assert divergence(logits(bundle, device="cpu"), logits(bundle)) < 0.001


@pytest.mark.full
def test_more_shapes_do_not_store_the_weights_again(tmp_path):
    model = tiny_model(tmp_path / "model", hidden_size=1024, intermediate_size=4096, num_hidden_layers=1)

    def size(name, shapes):
        bundle = export(model, tmp_path / name, shapes=shapes, socs=["sm8650"])
        return sum(file.stat().st_size for file in (bundle.path / "qnn").iterdir())

    assert size("three", "16t32c,8t32c,1t32c") < 1.05 * size("one", "8t32c")
