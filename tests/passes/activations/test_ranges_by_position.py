import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig

import llmc
from llmc.compiler.interpreter import run_graph
from llmc.compiler.ir.ops.attention import attention_scores, visible
from llmc.compiler.pipeline import run_passes
from llmc.passes.activations import BalanceCache, ObserveRanges, ShrinkFirstToken
from llmc.passes.half_safety import HalfSafety
from tests.support.models import reference_logits, tiny_model
from tests.support.programs import calibrating_context, divergence, fused_program, random_ids

POSITIONS = 512
SEQUENCES = [random_ids(32, seed, 298) for seed in range(40)]
HEADROOM = 2


def edited(folder, edit):
    weights = load_file(folder / "model.safetensors")
    edit(weights)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


def growing_queries(folder):
    """Ministral 3 scales its queries up more and more, once past its original length."""
    rope = AutoConfig.for_model("ministral3").rope_parameters | {
        "llama_4_scaling_beta": 2.0,
        "factor": 4.0,
        "original_max_position_embeddings": POSITIONS // 4,
        "max_position_embeddings": POSITIONS,
    }
    return tiny_model(folder, "ministral3", max_position_embeddings=POSITIONS, rope_parameters=rope)


def one_large_position(folder, factor=30):
    model = tiny_model(folder, "gpt2", max_position_embeddings=POSITIONS)
    return edited(model, lambda weights: weights["transformer.wpe.weight"][401].mul_(factor))


def slow_rotary_pair(folder):
    """Large query and key biases at right angles, in a pair that calibration barely turns."""

    def bias(weights):
        weights["model.layers.0.self_attn.q_proj.bias"][5] = 30
        weights["model.layers.0.self_attn.k_proj.bias"][13] = 30

    return edited(tiny_model(folder, "qwen2", max_position_embeddings=POSITIONS), bias)


@pytest.mark.parametrize("balance", [[], [BalanceCache(POSITIONS)]], ids=["executorch", "qnn"])
@pytest.mark.parametrize("make", [growing_queries, one_large_position, slow_rotary_pair])
def test_ranges_from_short_texts_hold_at_every_position(tmp_path, make, balance):
    passes = [ShrinkFirstToken(POSITIONS), *balance, ObserveRanges()]
    program = fused_program(make(tmp_path / "model"), POSITIONS)
    graph, values = run_passes(program, passes, calibrating_context(tmp_path / "cache", SEQUENCES)).graph, {}
    run_graph(graph, torch.tensor(random_ids(POSITIONS, 99, 298)), observe=values.__setitem__)
    for node, value in values.items():
        assert value.abs().max() <= HEADROOM * max(-node.range.low, node.range.high), node
    for node in graph.find("attention"):
        scores = attention_scores(node, values[node.inputs[0]], values[node.inputs[1]])[:, visible(POSITIONS, 0)]
        assert HEADROOM * node.range.scores[0] <= scores.min() and scores.max() <= HEADROOM * node.range.scores[1]


def test_float16_is_made_safe_for_a_late_position(tmp_path):
    context = calibrating_context(tmp_path / "cache", SEQUENCES)
    run_passes(fused_program(one_large_position(tmp_path / "model", 3000), POSITIONS), [HalfSafety()], context)
    assert context.findings["float16"]["largest_value"] > 500


def test_layers_that_share_keys_get_ranges(tmp_path):
    sharing = {"num_hidden_layers": 4, "num_kv_shared_layers": 2, "layer_types": ["full_attention"] * 4}
    sizes = {"vocab_size_per_layer_input": 320, "hidden_size_per_layer_input": 16}
    program = fused_program(tiny_model(tmp_path / "model", "gemma4_text", **sharing, **sizes))
    graph = run_passes(program, [ObserveRanges()], calibrating_context(tmp_path / "cache", SEQUENCES)).graph
    assert all(low < 0 < high for low, high in (node.range.scores for node in graph.find("attention")))


def export(model, folder, target, **options):
    pytest.importorskip({"executorch": "executorch", "qnn": "onnxruntime_qnn"}[target])
    settings = {"precision": "A16W8", "method": "rtn", "calibration_window": 32, "calibration_tokens": 1024}
    return llmc.export(model, output=folder, targets=target, shapes=f"32t{POSITIONS}c", **settings, **options)


@pytest.mark.parametrize("target", ["executorch", "qnn"])
def test_static_activations_are_as_accurate_at_the_end_of_the_cache(tmp_path, target):
    model, ids = growing_queries(tmp_path / "model"), random_ids(POSITIONS)
    export(model, tmp_path / "out", target)
    expected, logits = reference_logits(model, ids), llmc.load(tmp_path / "out", device="cpu").logits(ids)
    assert divergence(expected[-128:], logits[-128:]) < 0.02


def test_the_closing_check_finds_ranges_that_only_hold_early(tmp_path, monkeypatch):
    monkeypatch.setenv("LLMC_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("llmc.passes.activations.measuring.unseen_tables", lambda *_: [])
    with pytest.raises(llmc.QualityError, match=f"late positions up to {POSITIONS - 1}"):
        export(growing_queries(tmp_path / "model"), tmp_path / "out", "qnn")
