import json
import shutil
import weakref
from dataclasses import dataclass, replace

import pytest
import torch
from safetensors.torch import load_file, save_file

import llmc
from llmc.compiler.pipeline import Pass
from llmc.compiler.weights import ArrayWeight, MappedWeight
from llmc.exporter.planning import preparation
from llmc.runtime.engines.onnx import OnnxEngine
from llmc.targets.base import Checking
from llmc.targets.onnx import target as onnx_target
from llmc.targets.onnx.target import OnnxTarget
from llmc.targets.openvino.target import OpenVinoTarget
from llmc.verification import costs, export_check, gates
from tests.support.families import family_model
from tests.support.models import tiny_model
from tools.model_table import save_tiny_model


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("model"), num_hidden_layers=4)


@pytest.fixture
def export(model, tmp_path, monkeypatch):
    monkeypatch.setenv("LLMC_CACHE", str(tmp_path / "cache"))

    def run(source=model, **options):
        options = {"precision": "A16W4", "method": "rtn", "shapes": "16t64c,1t64c", "chunks": 2, **options}
        return llmc.export(source, output=tmp_path / "out", force=True, **options).report["verification"]

    return run


def drop_rope(node, layer=2):
    return node.inputs[0] if node.op == "rope" and node.layer == layer else None


def narrow_mask(node, layer=2):
    return node.with_attrs(window=8) if node.op == "attention" and node.layer == layer else None


def spoil_head(node):
    return node.beside("neg", node) if node.op == "linear" and node.module == "lm_head" else None


def overflow(node):
    return node.beside("log", node) if node.op == "silu" and node.layer == 0 else None


def lower_wrongly(monkeypatch, rule):
    build = OnnxTarget.build
    monkeypatch.setattr(OnnxTarget, "build", lambda self, program: build(self, program.rewrite(rule)))


@dataclass(frozen=True)
class HalveOutputs(Pass):
    def rewrite(self, node):
        if node.matches("linear", "o_proj"):
            return node.with_weights(weight=MappedWeight(lambda rows: rows / 2, node.weight))
        return None


@dataclass(frozen=True)
class HalveOnPurpose(HalveOutputs):
    changes_model = True


def test_an_exact_export_shows_no_loss(export):
    result = export(precision="FP32")
    found = result["targets"]["onnx"]
    assert result["trace"]["error"] < 1e-4
    assert [stage["name"] for stage in found["stages"]] == ["embedding", "chunk0", "chunk1", "head0"]
    assert found["shapes"] == ["16t64c", "1t64c"]
    assert found["flexible"]["error"] < 1e-4
    assert found["kl"] < 1e-5
    assert found["top1"] == 1
    assert found["perplexity"] == pytest.approx(found["reference_perplexity"], rel=1e-4)


@pytest.mark.parametrize("precision", ["A16W4", "A8W4"])
@pytest.mark.parametrize("rule", [drop_rope, narrow_mask])
def test_a_wrong_lowering_names_its_chunk(export, monkeypatch, tmp_path, rule, precision):
    lower_wrongly(monkeypatch, rule)
    with pytest.raises(llmc.QualityError, match=r"Wrong lowering.*chunk1 \(layers 2 to 3\)"):
        export(precision=precision)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(("rule", "message"), [(spoil_head, "head0 is"), (overflow, "chunk0 .* not finite")])
def test_other_wrong_lowerings(export, monkeypatch, rule, message):
    lower_wrongly(monkeypatch, rule)
    with pytest.raises(llmc.QualityError, match=message):
        export()


def test_a_fault_in_the_decode_graph_alone_is_found(export, monkeypatch):
    static_graph = onnx_target.static_graph

    def wrong_at_one_token(stage, shape, *rest):
        graph = stage.graph.rewrite(narrow_mask) if shape.tokens == 1 else stage.graph
        return static_graph(replace(stage, graph=graph), shape, *rest)

    monkeypatch.setattr(onnx_target, "static_graph", wrong_at_one_token)
    with pytest.raises(llmc.QualityError, match=r"chunk1.*\(1t64c, reading the cache"):
        export()


@pytest.mark.parametrize(("target", "kind"), [("onnx", OnnxTarget), ("openvino", OpenVinoTarget)])
def test_a_fault_at_the_end_of_a_long_cache_is_found(export, monkeypatch, tmp_path, target, kind):
    source = family_model(tmp_path / "long", "gemma2", max_position_embeddings=32768)
    options = {"targets": target, "precision": "FP32", "shapes": "16t32768c,1t32768c"}
    assert export(source, **options)["targets"][target]["last_position"] == 32767

    def stop_turning(node):
        if node.op != "rope":
            return None
        rows = torch.arange(32768).clamp(max=32000)
        return node.with_weights(**{role: ArrayWeight(table.read()[rows]) for role, table in node.weights.items()})

    build = kind.build
    monkeypatch.setattr(kind, "build", lambda self, program: build(self, program.rewrite(stop_turning)))
    with pytest.raises(llmc.QualityError, match="late positions up to 32767"):
        export(source, **options)


def test_a_fault_in_the_flexible_graph_alone_is_found(export, monkeypatch):
    flexible = onnx_target.flexible_graph
    monkeypatch.setattr(onnx_target, "flexible_graph", lambda whole, *rest: flexible(whole.rewrite(drop_rope), *rest))
    with pytest.raises(llmc.QualityError, match=r"Wrong lowering.*model\.onnx"):
        export()


def test_outliers_under_8_bit_activations_are_no_wrong_lowering(export, model, tmp_path, monkeypatch):
    source = shutil.copytree(model, tmp_path / "outliers")
    weights = load_file(source / "model.safetensors")
    for layer in range(4):
        weights[f"model.layers.{layer}.post_attention_layernorm.weight"][0] = 100
        for name in ("gate_proj", "up_proj"):
            weights[f"model.layers.{layer}.mlp.{name}.weight"][:, 0] = 0
    save_file(weights, source / "model.safetensors")
    chunk = export(source, precision="A8W8")["targets"]["onnx"]["stages"][1]
    assert 0.05 < chunk["error"] < chunk["tolerance"]
    monkeypatch.setattr(OnnxTarget, "checking", lambda self: Checking(0.05))
    with pytest.raises(llmc.QualityError, match="Wrong lowering"):
        export(source, precision="A8W8")


def test_a_wrong_trace_is_told_from_a_wrong_pass(export, monkeypatch):
    with pytest.raises(llmc.QualityError, match=r"Wrong pass.*changes_model"):
        export(passes=[HalveOutputs()])
    trace = preparation.trace

    def misread(*arguments):
        traced = trace(*arguments)
        return replace(traced, program=traced.program.rewrite(narrow_mask))

    monkeypatch.setattr(preparation, "trace", misread)
    with pytest.raises(llmc.QualityError, match="Wrong trace"):
        export()


def test_a_model_changed_on_purpose_is_its_own_reference(export, monkeypatch, tmp_path):
    result = export(precision="FP32", passes=[HalveOnPurpose()])
    assert result["changed_by"] == ["halve_on_purpose"]
    assert result["targets"]["onnx"]["kl"] < 1e-5
    against_source = llmc.verify(tmp_path / "out")
    assert len(against_source["changed_by"]) == 1
    assert against_source["kl"] > 0.01
    lower_wrongly(monkeypatch, drop_rope)
    with pytest.raises(llmc.QualityError, match="Wrong lowering"):
        export(precision="FP32", passes=[HalveOnPurpose()])


def test_a_rerun_is_cached_and_still_gated(export, monkeypatch, caplog):
    first = export()
    kl = first["targets"]["onnx"]["kl"]
    assert not first["cached"]
    assert "large" not in caplog.text
    monkeypatch.setattr(export_check, "Reference", None)
    monkeypatch.setattr(gates, "LARGE_KL", kl / 2)
    assert export() == first | {"cached": True}
    assert "which is large" in caplog.text
    assert export(max_kl=1.01 * kl)["cached"]
    with pytest.raises(llmc.QualityError, match="over the limit"):
        export(max_kl=0.99 * kl)


def test_one_graph_is_loaded_at_a_time(export, monkeypatch):
    alive, files, load = weakref.WeakSet(), [], OnnxEngine.load

    def counting(engine, graph, device):
        assert not alive
        files.append(graph.file)
        alive.add(loaded := load(engine, graph, device))
        return loaded

    monkeypatch.setattr(OnnxEngine, "load", counting)
    export(shapes="16t32c,1t32c,16t64c,1t64c")
    assert len(set(files)) == 2 + 2 * 4 + 2  # the embedding, two chunks and the head, in every shape


def test_a_large_flexible_graph_is_recorded_as_not_run(export, monkeypatch):
    monkeypatch.setattr(costs, "_SMALL_MODEL", 0)
    found = export()["targets"]["onnx"]
    assert found["flexible"] is None
    assert "model.onnx can only be loaded whole" in found["note"]


def test_a_stock_runtime_is_run_whole_if_the_budget_allows(export, monkeypatch, tmp_path, caplog):
    pytest.importorskip("onnxruntime_genai")
    options = {"targets": ["onnx-genai"], "precision": "FP32", "chunks": "auto", "max_memory": "16GiB"}
    found = export(**options)["targets"]["onnx-genai"]
    assert (found["stages"], found["top1"]) == ([], 1)
    assert found["flexible"]["error"] < 1e-4
    assert llmc.verify(tmp_path / "out", windows=1)["kl"] < 1e-5
    monkeypatch.setattr(costs, "whole_memory", lambda item: 2**34)
    assert not export(**options)["targets"]["onnx-genai"]["ran"]
    assert "can only be loaded whole" in caplog.text


def test_a_target_that_cannot_run_is_reported_and_passes_no_gate(export, monkeypatch, caplog):
    monkeypatch.setattr(OnnxTarget, "checking", lambda self: Checking(0.1, runs=False, note="Only compiled."))
    assert export()["targets"]["onnx"] == {"ran": False, "note": "Only compiled."}
    assert "not verified" in caplog.text
    with pytest.raises(llmc.QualityError, match="cannot be checked"):
        export(max_kl=10)


def test_a_slow_engine_gets_few_tokens(export, monkeypatch):
    monkeypatch.setattr(OnnxTarget, "checking", lambda self: Checking(0.01, max_tokens=8, note="Emulated."))
    found = export()["targets"]["onnx"]
    assert (found["tokens"], found["note"], found["shapes"]) == (8, "Emulated.", ["16t64c", "1t64c"])


def test_a_model_with_lists_of_projections_beside_its_layers_is_checked(export, tmp_path):
    save_tiny_model("gemma3n_text", tmp_path / "gemma3n")
    assert export(tmp_path / "gemma3n", precision="FP32")["targets"]["onnx"]["kl"] < 1e-5
    assert llmc.verify(tmp_path / "out", windows=1)["kl"] < 1e-5


def test_learned_positions_and_no_tokenizer(export, tmp_path):
    source = tiny_model(tmp_path / "gpt2", "gpt2")
    for path in source.glob("tokenizer*"):
        path.unlink()
    result = export(source, precision="FP32", shapes="32t32c,1t32c")
    assert result["targets"]["onnx"]["kl"] < 1e-5
    json.dumps(result, allow_nan=False)


@pytest.mark.full
@pytest.mark.parametrize("precision", ["A16W4", "A8W4"])
@pytest.mark.parametrize("rule", [drop_rope, narrow_mask])
def test_one_wrong_layer_of_a_real_model_fails(export, monkeypatch, rule, precision):
    lower_wrongly(monkeypatch, lambda node: rule(node, layer=14))
    with pytest.raises(llmc.QualityError, match="Wrong lowering"):
        export("HuggingFaceTB/SmolLM2-135M-Instruct", precision=precision, chunks="auto", shapes="256t1024c,1t1024c")
