"""Exports for the `openvino` target, run by llmc's runtime on the real plugins."""

import logging
import os
import subprocess
import sys
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import pytest

import llmc
from llmc.errors import UnsupportedError
from llmc.runtime.engines.openvino import EMULATE_NPU, openvino
from llmc.runtime.stages import StageRunner
from tests.support.models import reference_logits, tiny_model
from tests.support.openvino_graphs import CpuAsNpu, kernels

IDS = np.random.default_rng(0).integers(0, 300, 32).tolist()


def export(source, output, **options):
    settings = {"targets": ["openvino"], "shapes": "8t32c,1t32c", "chunks": 2, "method": "rtn", "verify": False}
    return llmc.export(source, output=output, **settings | options)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("llama"), tie_word_embeddings=True)


@pytest.fixture(scope="module")
def bundle_at(source, tmp_path_factory):
    return cache(lambda precision: export(source, tmp_path_factory.mktemp(precision) / "out", precision=precision))


def error(bundle, source, **options):
    expected = reference_logits(source, IDS)
    logits = llmc.load(bundle, threads=1, **options).logits(IDS)
    return np.linalg.norm(logits - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize(
    ("precision", "low", "high"),
    [
        ("FP32", 0, 1e-5),
        ("FP16", 1e-5, 2e-3),
        ("A16W8", 2e-3, 0.03),
        ("A8W8", 2e-3, 0.05),
        ("A16W4", 0.05, 0.4),
        ("A8W4", 0.05, 0.4),
    ],
)
def test_each_precision_costs_what_it_should(source, bundle_at, precision, low, high):
    for static in (False, True):
        assert low <= error(bundle_at(precision), source, static=static) < high


@pytest.mark.parametrize("family", ["llama", "qwen2"])
def test_float32_matches_transformers_at_every_length(tmp_path, family):
    source = tiny_model(tmp_path / "model", family)
    bundle = export(source, tmp_path / "out", precision="FP32", shapes="8t16c,8t32c,1t32c")
    expected = reference_logits(source, IDS)
    for static in (False, True):
        session = llmc.load(bundle, threads=1, static=static)
        for length in range(1, len(IDS) + 1):
            np.testing.assert_allclose(session.logits(IDS[:length]), expected[:length], atol=1e-4)


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("gemma2", {"sliding_window": 6}),
        ("gpt2", {}),
        *(
            pytest.param(family, {}, marks=pytest.mark.full)
            for family in ("qwen3", "phi", "phi3", "gpt_neox", "cohere", "olmo2", "granite", "stablelm", "opt")
        ),
    ],
)
def test_other_families(tmp_path, family, config):
    source = tiny_model(tmp_path / "model", family, **config)
    bundle = export(source, tmp_path / "out", precision="FP32")
    assert max(error(bundle, source), error(bundle, source, static=True)) < 1e-5


def test_weights_are_stored_once_for_all_shapes_and_a_tied_head(tmp_path):
    source = tiny_model(tmp_path / "model", tie_word_embeddings=True, vocab_size=4096)
    bundle = export(source, tmp_path / "out", precision="FP16", shapes="8t32c,4t32c,1t32c")
    (weights,) = (bundle.path / "openvino").glob("*.bin")
    assert 1 <= weights.stat().st_size / (2 * bundle.manifest.model.parameters) < 1.02


def test_the_plugin_fuses_the_flexible_graph_and_keeps_integers(bundle_at):
    found = kernels(llmc.load(bundle_at("A8W4"), threads=1).decoder._model._request)
    assert (found["PagedAttention"], found["RoPE"], found["RMS"]) == (2, 4, 5)
    assert {kind: count for kind, count in found.items() if "FullyConnected" in kind or kind == "MatMul"} == {
        "FullyConnected i4": 8,
        "FullyConnected i8": 1,
    }


@pytest.mark.parametrize("threads", [1, 2])
def test_a_draft_gets_exactly_the_logits_of_single_steps_with_8_bit_activations(tmp_path, source, threads):
    bundle = export(source, tmp_path / "out", precision="A8W4", shapes="1t128c")
    model, ids = llmc.load(bundle, threads=threads).decoder._model, np.array(IDS * 4)
    model.run(ids[:90], 0, 1)
    together = model.run(ids[90:102], 90, 12).copy()
    # Without VNNI the plugin computes in floats, where the last digit may differ and nothing amplifies it.
    tolerance = 0 if "vnni" in Path("/proc/cpuinfo").read_text() else 2e-5
    for position in range(90, 102):
        alone = model.run(ids[position : position + 1], position, 1)[0]
        np.testing.assert_allclose(alone, together[position - 90], rtol=0, atol=tolerance)


def test_a_static_step_keeps_integers_and_copies_no_cache(tmp_path, source):
    bundle = export(source, tmp_path / "out", precision="A16W4", shapes="1t200c")
    engine = llmc.load(bundle, threads=1, static=True).decoder.engine
    request = engine.load(engine.target.stages[1].graphs[0], "cpu")._requests[0].request
    assert kernels(request)["FullyConnected i4"] == 7
    cache_sized = {
        node.get_rt_info()["layerType"].astype(str)
        for node in request.get_compiled_model().get_runtime_model().get_ops()
        if any(np.prod(output.shape) == 2 * 200 * 16 for output in node.outputs())
    }
    assert cache_sized == {"Input"}


def test_plain_openvino_loads_every_graph_and_finds_the_precision_in_it(bundle_at):
    folder, core = bundle_at("A16W4").path / "openvino", openvino.Core()
    models = {path.stem: core.read_model(path, folder / "model.bin") for path in folder.glob("*.xml")}
    assert [name for name, model in models.items() if model.is_dynamic()] == ["model"]
    chunk = models["chunk1_8t32c"]
    assert {port.any_name for port in chunk.inputs} == {"hidden", "positions", "mask", "past_key_1", "past_value_1"}
    assert {port.any_name for port in chunk.outputs} == {"hidden_out", "new_key_1", "new_value_1"}
    whole = core.compile_model(models["model"], "CPU", {"INFERENCE_NUM_THREADS": 1})
    assert whole.get_property("DYNAMIC_QUANTIZATION_GROUP_SIZE") == 0
    assert kernels(whole.create_infer_request())["ScaledDotProductAttention"] == 2


@pytest.mark.parametrize("offload", [None, 1])
def test_the_emulated_npu_gives_the_cpus_logits_and_says_what_it_is(bundle_at, monkeypatch, caplog, offload):
    monkeypatch.setenv(EMULATE_NPU, "1")
    bundle = bundle_at("A16W4")
    with caplog.at_level(logging.INFO, "llmc"):
        logits = llmc.load(bundle, device="npu", threads=1, offload=offload).logits(IDS[:9])
    assert "emulated" in caplog.text
    np.testing.assert_allclose(logits, llmc.load(bundle, threads=1).logits(IDS[:9]), atol=0.02)


def test_a_missing_npu_is_an_error_that_lists_the_devices(bundle_at, monkeypatch):
    monkeypatch.delenv(EMULATE_NPU, raising=False)
    if "NPU" in openvino.Core().available_devices:
        pytest.skip("this machine has an NPU")
    with pytest.raises(UnsupportedError, match="Present: cpu"):
        llmc.load(bundle_at("A16W4"), device="npu")


@pytest.mark.parametrize(
    ("chip", "intact", "notice"),
    [("npu4000", True, ""), ("npu3720", True, "--soc npu4000"), ("npu4000", False, "refused")],
)
def test_a_matching_blob_is_imported_and_otherwise_the_ir_is_compiled(
    bundle_at, tmp_path, caplog, chip, intact, notice
):
    engine = llmc.load(bundle_at("A16W4"), threads=1, static=True).decoder.engine
    stage = engine.target.stages[0]
    expected = StageRunner(engine, stage).run(np.array(IDS[:9]))
    graphs = []
    for graph in stage.graphs:
        blob = engine.load(graph, "cpu")._requests[0].compiled.export_model().getvalue()
        (tmp_path / f"{graph.tokens}.blob").write_bytes(blob if intact else bytes(256))
        graphs.append(replace(graph, compiled={chip: str(tmp_path / f"{graph.tokens}.blob")}))
    engine._core = CpuAsNpu()
    engine.target.settings["float16_checked"] = True
    rows = StageRunner(engine, replace(stage, graphs=graphs), "npu").run(np.array(IDS[:9]))
    np.testing.assert_allclose(rows, expected, atol=0.01)
    assert engine._core.compiled == (2 if notice else 0)
    assert [notice in message for message in caplog.messages] == ([True] if notice else [])


@pytest.mark.full
@pytest.mark.parametrize("precision", ["A16W8", "A16W4", "A8W4"])
def test_a_real_model_answers(tmp_path, precision):
    options = {"precision": precision, "chunks": 3, "shapes": "256t1024c,1t1024c"}
    bundle = export("HuggingFaceTB/SmolLM2-135M-Instruct", tmp_path / "out", **options)
    for static in (False, True):
        question = [{"role": "user", "content": "What is the capital of France?"}]
        reply = llmc.load(bundle, static=static).generate(question, 12, temperature=0)
        assert "Paris" in "".join(piece.text for piece in reply)


def test_running_loads_no_telemetry_and_writes_nothing_at_home(bundle_at, tmp_path):
    script = (
        "import sys, llmc; llmc.load(sys.argv[1], threads=1).logits([1, 2]);"
        "print([name for name in sys.modules if name.startswith(('openvino_telemetry', 'torch'))])"
    )
    command = [sys.executable, "-c", script, str(bundle_at("A16W4").path)]
    result = subprocess.run(command, env=os.environ | {"HOME": str(tmp_path)}, capture_output=True, text=True)
    assert result.stdout == "[]\n", result.stderr
    assert not list(tmp_path.iterdir())
