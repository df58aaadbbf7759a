import pytest
import torch

from llmc.compiler.interpreter import run_graph, run_program
from llmc.compiler.pipeline import run_passes
from llmc.passes.activations import BalanceCache, ObserveRanges, ShrinkFirstToken
from llmc.passes.quantize import Formats, Quantize
from llmc.passes.staging import Chunk
from tests.support.families import family_model
from tests.support.models import BOS_ID, tiny_model
from tests.support.outliers import huge_first_positions, huge_key_bias, huge_start_token
from tests.support.programs import calibrating_context, fused_program, random_ids

SEQUENCES = [random_ids(48, seed, 298) for seed in range(16)]


def matrices(program):
    return [node.weight for node in program.find() if node.op in ("linear", "embedding")]


def assert_same_model(before, after):
    assert set(matrices(after)) == set(matrices(before))
    for ids in (random_ids(60, 99, 298), [BOS_ID, *random_ids(20, 98, 298)]):
        torch.testing.assert_close(run_program(after, ids), run_program(before, ids), atol=2e-3, rtol=0)


@pytest.mark.parametrize(
    "make",
    [huge_start_token, huge_first_positions, lambda folder, times: huge_first_positions(folder, times, count=2)],
    ids=["start token", "first position", "two positions"],
)
def test_shrinking_the_first_token_keeps_the_model_and_frees_the_others(make, tmp_path):
    context = calibrating_context(tmp_path / "cache", SEQUENCES)
    before = run_passes(fused_program(make(tmp_path / "model", 100_000)), [Quantize(Formats(8))], context)
    after = run_passes(before, [ShrinkFirstToken(64)], context)
    assert_same_model(before, run_passes(after, [Chunk(2)], context))

    def worst_in_layers(program):
        graph = run_passes(program, [ObserveRanges()], context).graph
        return min(node.range.sqnr_db[16] for node in graph if node.layer is not None and node.inputs)

    assert worst_in_layers(before) < 30 and worst_in_layers(after) > 50


def test_a_model_with_no_huge_first_token_is_left_alone(tmp_path):
    program = fused_program(tiny_model(tmp_path / "model"))
    after = run_passes(program, [ShrinkFirstToken(64)], calibrating_context(tmp_path / "cache", SEQUENCES))
    assert after.graph.key == program.graph.key


@pytest.mark.parametrize("family", ["gemma2", "phi"])
def test_balancing_keeps_the_model(family, tmp_path):
    program = fused_program(family_model(tmp_path / "model", family))
    after = run_passes(program, [BalanceCache(64)], calibrating_context(tmp_path / "cache", SEQUENCES))
    assert_same_model(program, after)


def test_balanced_channels_share_one_range_at_positions_that_calibration_never_reached(tmp_path):
    program = fused_program(huge_key_bias(tmp_path / "model"), 256)
    after = run_passes(program, [BalanceCache(256)], calibrating_context(tmp_path / "cache", SEQUENCES))
    assert_same_model(program, after)
    values = {}
    run_graph(after.graph, torch.tensor(random_ids(256, 7, 298)), observe=values.__setitem__)
    for node in after.find("attention"):
        for cached in node.inputs[1:]:
            assert values[cached].abs().max() < 1.6
            assert values[cached].std(0).min() > 0.05
