"""Each pass on models with sinks, ALiBi or a LongRoPE switch."""

from functools import cache

import pytest
import torch

from llmc.compiler.capabilities import Capabilities
from llmc.compiler.interpreter import run_graph, run_program
from llmc.compiler.ir.ops.attention import attention_scores, visible
from llmc.compiler.pipeline import run_passes
from llmc.compiler.structure import crop_positions, position_switch
from llmc.compiler.weights import ArrayWeight
from llmc.errors import UnsupportedError
from llmc.exporter.targets import check_support
from llmc.passes.activations import ObserveRanges, ShrinkFirstToken
from llmc.passes.half_safety import HalfSafety
from llmc.passes.quantize import Formats, Quantize
from llmc.passes.rotate import Rotate
from llmc.passes.staging import Chunk
from tests.support.families import ATTENTION_VARIANTS, LONGROPE_SWITCH, family_model
from tests.support.models import BOS_ID
from tests.support.programs import calibrating_context, divergence, fused_program, random_ids

SHORT, LONG = [BOS_ID, *random_ids(11, 98, 298)], [BOS_ID, *random_ids(59, 99, 298)]


@pytest.fixture(scope="module")
def program_of(tmp_path_factory):
    return cache(lambda name: fused_program(family_model(tmp_path_factory.mktemp(name), name)))


def context_of(folder, window=40):
    return calibrating_context(folder, [random_ids(window, seed, 298) for seed in range(12)])


def assert_same_model(before, after):
    for ids in SHORT, LONG:
        torch.testing.assert_close(run_program(after, ids), run_program(before, ids), atol=2e-3, rtol=0)


@pytest.mark.parametrize("name", ATTENTION_VARIANTS)
def test_rotating_and_cutting_keep_the_model(program_of, name, tmp_path):
    context = context_of(tmp_path)
    assert_same_model(program_of(name), run_passes(program_of(name), [Rotate(), Chunk(2)], context))
    assert name != "sinks" or context.findings["rotation"] == {"residual": True, "value_heads": 2}


@pytest.mark.parametrize(("name", "window"), [("bloom", 40), ("sinks", 40), ("longrope", 12), ("longrope", 40)])
def test_calibrated_quantization_leaves_sinks_slopes_and_tables_alone(program_of, name, window, tmp_path):
    def untouched(program):
        return [(node.attrs, node.weights) for node in program.find() if node.op in ("attention", "rope")]

    before = program_of(name)
    after = run_passes(before, [Quantize(Formats(8), calibrated=True)], context_of(tmp_path, window))
    assert untouched(after) == untouched(before)
    assert all(0 < divergence(run_program(before, ids), run_program(after, ids)) < 1e-3 for ids in (SHORT, LONG))


def with_large_key_bias(program):
    """Gives the keys a projection of their own, with a bias of 40 in a slowly rotating channel."""

    def biased(node):
        if node.op != "attention":
            return None
        query, key, value = node.inputs
        source = key.inputs[0] if key.op == "rope" else key
        weights = {"weight": ArrayWeight(torch.eye(16)), "bias": ArrayWeight(40.0 * (torch.arange(16) == 7))}
        linear = node.beside("linear", source, weights=weights)
        return node.replace(inputs=(query, key.replace(inputs=(linear,)) if key.op == "rope" else linear, value))

    return program.rewrite(biased)


@pytest.mark.parametrize(("name", "centred"), [("sinks", 0), ("bloom", 2), ("longrope", 2)])
def test_a_large_key_bias_is_removed_only_where_softmax_ignores_it(program_of, name, centred, tmp_path):
    before, context = with_large_key_bias(program_of(name)), context_of(tmp_path)
    assert_same_model(before, run_passes(before, [HalfSafety()], context))
    assert len(context.findings["float16"]["centred_keys"]) == centred


def test_the_first_token_is_shrunk_on_both_sides_of_the_switch(program_of, tmp_path):
    def huge_start(node):
        if node.op != "embedding":
            return None
        table = node.weight.read().clone()
        table[BOS_ID, 5] = 1e4
        return node.with_weights(weight=ArrayWeight(table))

    before = program_of("longrope").rewrite(huge_start)
    after = run_passes(before, [ShrinkFirstToken(64)], context_of(tmp_path, 12))
    tables = {(node.attrs["switch"], node.weight.rows) for node in after.find("position")}
    assert tables == {(LONGROPE_SWITCH, LONGROPE_SWITCH + 64)}
    assert_same_model(before, after)


@pytest.mark.parametrize(("window", "louder"), [(12, slice(LONGROPE_SWITCH, None)), (40, slice(LONGROPE_SWITCH))])
def test_ranges_cover_the_tables_that_the_calibration_text_does_not_read(program_of, window, louder, tmp_path):
    def amplified(table):
        values = table.read().clone()
        values[louder] *= 4
        return ArrayWeight(values)

    def amplify(node):
        return node.with_weights(**{role: amplified(node.weights[role]) for role in node.traits.position_tables})

    program, context = program_of("longrope").rewrite(amplify), context_of(tmp_path, window)
    if window <= LONGROPE_SWITCH:  # what was measured for a short cache must not be taken for the long one
        run_passes(program.rewrite(crop_positions(LONGROPE_SWITCH)), [ObserveRanges()], context)
    graph = run_passes(program, [ObserveRanges()], context).graph
    for ids in SHORT, LONG:
        values = {}
        run_graph(graph, torch.tensor(ids), observe=values.__setitem__)
        for node in graph.find("rope"):
            assert values[node].abs().max() < 1.3 * node.range.high
        for node in graph.find("attention"):
            scores = attention_scores(node, *(values[item] for item in node.inputs[:2]))[:, visible(len(ids), 0)]
            assert 1.5 * node.range.scores[0] < scores.min() and scores.max() < 1.5 * node.range.scores[1]


def test_the_range_of_scores_leaves_out_alibi(program_of, tmp_path):
    def first_scores(program):
        return run_passes(program, [ObserveRanges()], context_of(tmp_path)).find("attention")[0].range.scores

    without = program_of("bloom").rewrite(lambda node: node.with_weights(slopes=None))
    assert first_scores(program_of("bloom")) == first_scores(without)


class PlainTarget:
    name = "plain"
    capabilities = Capabilities

    def objection(self, node):
        return None


@pytest.mark.parametrize(("name", "reason"), [("sinks", "sinks"), ("mpt", "ALiBi"), ("longrope", "LongRoPE.*most 16c")])
def test_a_target_without_the_feature_refuses_by_name(program_of, name, reason):
    with pytest.raises(UnsupportedError, match=reason):
        check_support([(PlainTarget(), program_of(name))])


def test_a_cache_within_the_switch_needs_no_feature(program_of):
    program = program_of("longrope").rewrite(crop_positions(LONGROPE_SWITCH))
    check_support([(PlainTarget(), program)])
    assert position_switch(program) == 0
