import json

import numpy as np
import onnx
import onnxruntime
import pytest

import llmc
from llmc.compiler.interpreter import run_program
from llmc.compiler.pipeline import Context, run_passes
from llmc.passes.quantize import Formats, Quantize, WeightRule
from llmc.runtime.engines import find_engine
from tests.support.models import reference_logits, tiny_model
from tests.support.programs import fused_program, random_ids

IDS = random_ids(27)
SMALL = {"shapes": "8t32c,1t32c", "chunks": 2, "method": "rtn", "verify": False}


def assert_matches(bundle, expected, tolerance):
    for static in (False, True):
        found = llmc.load(bundle, static=static).logits(IDS)
        assert np.linalg.norm(found - np.asarray(expected)) < tolerance * np.linalg.norm(expected)


@pytest.mark.parametrize(
    ("precision", "group_size", "tolerance"),
    [
        ("FP32", None, 1e-5),
        ("FP16", None, 1e-5),
        ("A16W4", 32, 1e-5),
        ("A16W4", "channel", 1e-5),
        ("A16W8", None, 2e-5),
        ("A16W8", 32, 2e-5),
        ("A8W4", 32, 0.05),
        ("A8W8", None, 0.05),
    ],
)
@pytest.mark.parametrize("width", [128, 77])
def test_each_precision_computes_the_quantized_program(tmp_path, precision, group_size, tolerance, width):
    folder = tiny_model(tmp_path / "model", "qwen2", intermediate_size=width, tie_word_embeddings=True)
    bundle = llmc.export(folder, output=tmp_path / "out", precision=precision, group_size=group_size, **SMALL)
    bits = int(precision.rpartition("W")[2].removeprefix("FP"))
    quantized = run_passes(fused_program(folder), [Quantize(Formats(bits, group_size))], Context())
    assert_matches(bundle, run_program(quantized, IDS), tolerance)


def test_a_four_bit_embedding_of_a_width_that_needs_padding(tmp_path):
    folder = tiny_model(tmp_path / "model", hidden_size=72, head_dim=18, tie_word_embeddings=True)
    bundle = llmc.export(folder, output=tmp_path / "out", group_size=32, overrides={"lm_head": "int4"}, **SMALL)
    quantized = run_passes(fused_program(folder), [Quantize(Formats(4, 32, (WeightRule("lm_head", 4),)))], Context())
    assert_matches(bundle, run_program(quantized, IDS), 1e-5)


@pytest.mark.parametrize("precision", ["A16W4", "A16W8", "A8W4", "A8W8"])
def test_the_engine_keeps_quantized_weights_as_integers(tmp_path, precision):
    bundle = llmc.export(tiny_model(tmp_path / "model"), output=tmp_path / "out", precision=precision, **SMALL)
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    options.optimized_model_filepath = str(tmp_path / "optimized.onnx")
    onnxruntime.InferenceSession(str(bundle.path / "onnx" / "model.onnx"), options)
    graph = onnx.load(tmp_path / "optimized.onnx", load_external_data=False).graph
    products = [node for node in graph.node if node.op_type == "MatMulNBits"]
    assert len(products) == 2 * 4 + 1
    for node in products:
        attributes = {attribute.name: attribute.i for attribute in node.attribute}
        # The engine has kernels for these pairs, and expands the matrix to floats for 8 bits at level 1.
        assert (attributes["bits"], attributes["accuracy_level"]) in (
            {(4, 4), (8, 4)} if "A8" in precision else {(4, 1)}
        )
    floats = [np.prod(tensor.dims) for tensor in graph.initializer if tensor.data_type == onnx.TensorProto.FLOAT]
    assert max(floats) < 32 * 64


def test_a_residual_sum_and_its_norm_are_one_kernel(tmp_path):
    bundle = llmc.export(tiny_model(tmp_path / "model"), output=tmp_path / "out", **{**SMALL, "chunks": 1})
    graph = onnx.load(bundle.path / "onnx" / "model.onnx", load_external_data=False).graph
    ops = [node.op_type for node in graph.node]
    assert (ops.count("SkipSimplifiedLayerNormalization"), ops.count("SimplifiedLayerNormalization")) == (4, 1)


@pytest.mark.parametrize("target", ["onnx", "openvino"])
def test_weights_are_stored_once_for_all_shapes_and_once_when_tied(tmp_path, target):
    def size(tied, shapes):
        name = f"{tied}-{shapes}"
        config = {"hidden_size": 512, "intermediate_size": 2048, "vocab_size": 4096, "tie_word_embeddings": tied}
        options = {**SMALL, "shapes": shapes, "targets": target}
        return llmc.export(tiny_model(tmp_path / name, **config), output=tmp_path / f"{name}-out", **options).size

    one = size(True, "1t32c")
    assert size(True, "16t32c,8t32c,1t32c") < 1.05 * one
    assert size(False, "1t32c") - one == pytest.approx(4096 * 512, rel=0.02)


@pytest.mark.parametrize("target", ["onnx", "openvino"])
def test_a_huge_vocabulary_is_sliced_and_generation_runs_the_head_on_one_token(tmp_path, target, monkeypatch):
    folder = tiny_model(tmp_path / "model", vocab_size=262_144, hidden_size=160, num_hidden_layers=1, head_dim=16)
    bundle = llmc.export(folder, output=tmp_path / "out", targets=target, precision="A16W8", **{**SMALL, "chunks": 1})
    stages = json.loads((bundle.path / "manifest.json").read_text())["targets"][target]["stages"]
    assert sum(stage["role"] == "head" for stage in stages) >= 2

    engine, loaded = find_engine(target), []
    load = engine.load
    monkeypatch.setattr(engine, "load", lambda self, graph, device: loaded.append(graph) or load(self, graph, device))
    session = llmc.load(bundle, static=True)
    list(session.generate(IDS, max_new_tokens=2, temperature=0))
    assert {graph.tokens for graph in loaded if "head" in graph.file} == {1}
    np.testing.assert_allclose(session.logits(IDS[:3]), reference_logits(folder, IDS[:3]), atol=0.25)
