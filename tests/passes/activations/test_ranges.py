import math

import pytest
import torch

from llmc.compiler.calibration import Calibration
from llmc.compiler.interpreter import run_graph
from llmc.compiler.ir.ops.attention import attention_scores, visible
from llmc.compiler.pipeline import Context, run_passes
from llmc.errors import UnsupportedError
from llmc.passes.activations import BalanceCache, ObserveRanges, ShrinkFirstToken
from tests.support.models import tiny_model
from tests.support.outliers import huge_start_token
from tests.support.programs import calibrating_context, fused_program, random_ids

SEQUENCES = [random_ids(48, seed, 298) for seed in range(6)]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def program(model):
    return fused_program(model)


def test_ranges_hold_the_calibration_values_and_little_more(program, tmp_path):
    graph = run_passes(program, [ObserveRanges()], calibrating_context(tmp_path, SEQUENCES)).graph
    assert all(node.range for node in graph)
    values = {}
    run_graph(graph, torch.tensor(SEQUENCES[0]), observe=values.__setitem__)
    for node, value in values.items():
        assert node.range.low - 1e-4 <= value.min() and value.max() <= node.range.high + 1e-4
        assert max(-node.range.low, node.range.high) < 4 * value.abs().max()
    for node in graph.find("attention"):
        scores = attention_scores(node, values[node.inputs[0]], values[node.inputs[1]])[:, visible(48, 0)]
        low, high = node.range.scores
        assert 3 * scores.min() < low - 1e-4 < scores.min() and scores.max() < high + 1e-4 < 3 * scores.max()


def test_the_error_figure_is_what_rounding_costs(program, tmp_path):
    graph = run_passes(program, [ObserveRanges()], calibrating_context(tmp_path, SEQUENCES)).graph
    node, values = graph.find("linear", "layers.1.mlp.up_proj")[0], {}
    run_graph(graph, torch.tensor(SEQUENCES[0]), observe=values.__setitem__)
    for bits in (8, 16):
        step, x = (node.range.high - node.range.low) / (2**bits - 1), values[node]
        measured = 20 * math.log10(x.norm() / ((x / step).round() * step - x).norm())
        assert node.range.sqnr_db[bits] == pytest.approx(measured, abs=1)


def test_an_extreme_token_that_calibration_lacks_is_covered_and_reported(tmp_path):
    context = calibrating_context(tmp_path / "cache", SEQUENCES)
    run_passes(fused_program(huge_start_token(tmp_path / "model")), [ObserveRanges()], context)
    worst = context.findings["activations"][0]
    assert (worst["module"], worst["op"], worst["high"]) == ("model.embed_tokens", "embedding", 125)
    assert worst["sqnr_db"]["16"] < 50


def test_other_shapes_reuse_the_figures_and_other_text_does_not(model, program, tmp_path, monkeypatch):
    def observed(program, positions, sequences):
        passes = [ShrinkFirstToken(positions), BalanceCache(positions), ObserveRanges()]
        return [node.range for node in run_passes(program, passes, calibrating_context(tmp_path, sequences)).graph]

    first = observed(program, 64, SEQUENCES)
    assert observed(program, 64, SEQUENCES[1:]) != first
    monkeypatch.delattr(Calibration, "observe")
    assert observed(fused_program(model, 200), 200, SEQUENCES) == first


def test_planning_needs_no_calibration(program):
    passes = [ShrinkFirstToken(64), BalanceCache(64), ObserveRanges()]
    graph = run_passes(program, passes, Context(planning=True)).graph
    assert all(node.range for node in graph) and all(node.range.scores for node in graph.find("attention"))


def test_a_value_that_is_not_finite_is_refused_by_name(program, tmp_path):
    broken = program.rewrite(lambda node: node.replace(op="log") if node.op == "silu" else None)
    with pytest.raises(UnsupportedError, match=r"log at model\.layers\.0\.mlp.* NaN"):
        run_passes(broken, [ShrinkFirstToken(64), BalanceCache(64), ObserveRanges()], calibrating_context(tmp_path))
