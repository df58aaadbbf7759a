import pytest
import torch

import llmc
from llmc.compiler.ir import Graph, Node
from llmc.errors import QualityError
from llmc.targets.onnx.rules import RULES
from llmc.verification.comparison import stage_error
from llmc.verification.interpreted import run
from llmc.verification.near_ties import Routing, resolve_near_ties, rounding_gaps
from tests.support.families import family_model
from tests.support.op_suite import op, weight

TOLERANCE = 1e-3
SCORES = torch.tensor([[3, 2, 1.9999, 0], [3, 2, 1, 0], [0, 1.9999, 2, 3]])


def errors_against(engine_scores, gaps=(), rounded=None):
    """The errors of an engine that routes by other scores than the interpreter does, and is otherwise exact."""
    x = Node("input", attrs={"shape": (4,)})
    graph = Graph(
        op(
            "sum", op("expert_linear", x, op("top_k", x, k=2), weights={"weight": weight(32, 4)}, experts=4), axis=0
        ).reshaped((8,))
    )
    stack = weight(32, 4).read().view(4, 8, 4)
    actual = (stack[engine_scores.topk(2).indices] @ SCORES[:, None, :, None]).sum(1)[..., 0]
    return resolve_near_ties(
        lambda tried: stage_error(SCORES, run(graph, SCORES, routing=tried), actual), TOLERANCE, gaps, rounded
    )[0]


def test_either_side_of_a_near_tie_is_right():
    flipped = SCORES.clone()
    flipped[0, 2] += 0.01
    assert errors_against(flipped).max() < 1e-6


def test_the_runner_up_is_wrong_where_the_margin_is_clear():
    wrong = SCORES.clone()
    wrong[:, 2] += 1.5
    assert (errors_against(wrong) > TOLERANCE).tolist() == [False, True, False]


def test_a_near_tie_does_not_excuse_a_third_expert():
    wrong = SCORES.clone()
    wrong[0, 3] = 2.5
    assert errors_against(wrong)[0] > 0.1


def test_a_gap_that_rounding_can_close_is_a_near_tie_for_that_token_alone():
    rounded = SCORES.clone()
    rounded[1, 1:3] = torch.tensor([1.4, 1.6])
    plain, moved, graph = Routing(), Routing(), Graph(op("top_k", Node("input", attrs={"shape": (4,)}), k=2))
    run(graph, SCORES, routing=plain)
    run(graph, rounded, routing=moved)
    assert errors_against(rounded, rounding_gaps(plain, moved)).max() < 1e-6
    assert errors_against(rounded, rounding_gaps(plain, plain))[1] > 0.1
    assert errors_against(rounded, rounded=moved).max() < 1e-6
    assert errors_against(SCORES, rounded=moved).max() < 1e-6


@pytest.mark.parametrize(("margin", "near"), [(1.5 * TOLERANCE, True), (2.5 * TOLERANCE, False)])
def test_each_of_two_scores_may_be_off_by_the_tolerance(margin, near):
    scores = torch.tensor([[2**0.5, margin / 2, -margin / 2, -(2**0.5)]])  # their spread is 1
    graph = Graph(op("top_k", Node("input", attrs={"shape": (4,)}), k=2))
    errors, _ = resolve_near_ties(lambda tried: (run(graph, scores, routing=tried)[:, 1] != 2).float(), TOLERANCE)
    assert (errors == 0) == near


def test_the_third_of_three_tied_experts_is_right_too():
    tied = torch.tensor([3, 3.0001, 2.9999, 0])
    graph, routing = Graph(op("top_k", Node("input", attrs={"shape": (4,)}), k=2)), []

    def errors(tried):
        routing.append(set(run(graph, tied[None], routing=tried)[0].tolist()))
        return torch.tensor([float(routing[-1] != {0, 2})])

    assert resolve_near_ties(errors, TOLERANCE)[0] == 0
    assert routing[0] == {0, 1}


@pytest.mark.parametrize("precision", ["FP32", "A8W8"])
def test_the_closing_check_catches_a_lowering_that_takes_the_runner_up(tmp_path, monkeypatch, precision):
    def runner_up(lowering, node):
        builder, k = lowering.builder, node.attrs["k"]
        ranked = builder.outputs("TopK", lowering.value(node.inputs[0]), builder.constant([k + 1]), count=2, axis=-1)[1]
        return builder.op("Gather", ranked, builder.constant([*range(k - 1), k]), axis=-1)

    monkeypatch.setitem(RULES, "top_k", runner_up)
    options = {"precision": precision, "method": "rtn", "shapes": "8t32c,1t32c"}
    with pytest.raises(QualityError, match="Wrong lowering"):
        llmc.export(family_model(tmp_path / "model", "granitemoe"), output=tmp_path / "out", **options)
