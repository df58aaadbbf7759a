import pytest
import torch

from llmc.compiler.interpreter import run_program
from llmc.compiler.pipeline import Context, run_passes
from llmc.compiler.weights import RoundedWeight
from llmc.passes.interleave_gates import InterleaveGates
from llmc.passes.quantize import Formats, Quantize, WeightRule
from llmc.passes.rotate import Rotate
from tests.support.families import MIXTURES, family_model
from tests.support.programs import calibrating_context, fused_program, random_ids
from tests.support.tracing import IDS, assert_interpreted_as_transformers


@pytest.fixture(scope="module")
def granite(tmp_path_factory):
    return fused_program(family_model(tmp_path_factory.mktemp("granite"), "granitemoe"))


@pytest.mark.parametrize("family", MIXTURES)
def test_rotation_reaches_the_experts_and_changes_no_result(tmp_path, family):
    folder, context = family_model(tmp_path, family), Context()
    rotated = run_passes(fused_program(folder), [Rotate()], context)
    assert context.findings["rotation"]["residual"]
    assert_interpreted_as_transformers(folder, rotated)


@pytest.mark.parametrize("family", MIXTURES)
def test_only_a_swiglu_is_interleaved_and_it_changes_no_result(tmp_path, family):
    folder = family_model(tmp_path, family, **({"swiglu_limit": 1.0} if family == "gpt_oss" else {}))
    program = run_passes(fused_program(folder), [InterleaveGates(lambda *_: True)], Context())
    assert len(program.find("swiglu")) == (0 if family == "gelu_experts" else 2)
    assert_interpreted_as_transformers(folder, program)


def test_routers_stay_floats_unless_overridden(granite):
    def formats(*rules):
        program = run_passes(granite, [Quantize(Formats(4, rules=rules))], Context())
        return [
            {node.weight.storage for node in program.find(module=name) if node.matrices}
            for name in ("router", "down_proj")
        ]

    assert formats() == [{"f16"}, {"i4g64"}]
    assert formats(WeightRule("router", 8), WeightRule("experts.down_proj", 8)) == [{"i8"}, {"i8"}]


def test_calibration_lowers_the_experts_error(granite, tmp_path):
    # Few distinct tokens, so that the activations have directions that matter more than others.
    sequences = [random_ids(32, seed, vocabulary=12) for seed in range(100)]
    only_experts = Formats(32, rules=(WeightRule("experts.*", 4),))
    held_out, errors = random_ids(32, 999, vocabulary=12), []
    for calibrated in (False, True):
        program = run_passes(granite, [Quantize(only_experts, calibrated)], calibrating_context(tmp_path, sequences))
        errors.append((run_program(program, held_out) - run_program(granite, held_out)).norm(dim=1).median())
    assert errors[1] < 0.7 * errors[0]


def test_an_expert_that_no_token_reaches_is_rounded_plainly(granite, tmp_path):
    program = run_passes(granite, [Quantize(Formats(4), True)], calibrating_context(tmp_path, [IDS[:1]]))
    before, after = (item.find("expert_linear")[0].weight for item in (granite, program))
    plain = RoundedWeight(before, after.grid).read().chunk(6)
    assert sum(map(torch.equal, after.read().chunk(6), plain)) == 4  # the one token chose the other two
