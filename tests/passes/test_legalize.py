from dataclasses import replace
from textwrap import dedent

import pytest
import torch

import llmc
from llmc.compiler.capabilities import BASE_OPS, Capabilities
from llmc.compiler.interpreter import run_graph
from llmc.compiler.ir import OPS, ActivationRange, Builder, Graph, GraphError, Node, Program, format_graph
from llmc.compiler.weights import ArrayWeight
from llmc.passes.legalize import legalize
from tests.support.models import tiny_model

X = Node("input", attrs={"shape": (4,)})
op = Builder(X)


def legalized(output, ops):
    return legalize(Program.of(Graph(output)), Capabilities(ops=frozenset(ops))).graph


def assert_prints(graph, text):
    assert format_graph(graph) == dedent(text).strip()


def test_an_op_that_the_target_has_is_left_alone():
    output = op("softmax", op("silu", X))
    assert legalized(output, OPS).nodes == Graph(output).nodes


def test_a_decomposition_stops_at_the_ops_that_the_target_has():
    before = op("softmax", X)
    assert_prints(
        Graph(before),
        """
        %0 = input() : [4]
        %1 = softmax(%0) : [4]
        """,
    )
    assert_prints(
        legalized(before, OPS.keys() - {"softmax"}),
        """
        %0 = input() : [4]
        %1 = max(%0, axis=0) : [1]
        %2 = sub(%0, %1) : [4]
        %3 = exp(%2) : [4]
        %4 = sum(%3, axis=0) : [1]
        %5 = div(%3, %4) : [4]
        """,
    )


def test_the_parts_of_a_decomposition_are_decomposed_in_turn():
    gain, bias = ArrayWeight(torch.ones(4), "gain"), ArrayWeight(torch.ones(4), "bias")
    before = op("layer_norm", X, weights={"weight": gain, "bias": bias}, eps=0.5)
    assert_prints(
        legalized(before, BASE_OPS - {"layer_norm", "rms_norm", "rsqrt"}),
        """
        %0 = input() : [4]
        %1 = mean(%0, axis=0) : [1]
        %2 = sub(%0, %1) : [4]
        %3 = constant(weight=f32[1]) : [1]
        %4 = mul(%2, %2) : [4]
        %5 = mean(%4, axis=0) : [1]
        %6 = constant(weight=f32[1]) : [1]
        %7 = add(%5, %6) : [1]
        %8 = sqrt(%7) : [1]
        %9 = div(%3, %8) : [1]
        %10 = mul(%2, %9) : [4]
        %11 = constant(weight=f32[4]) : [4]
        %12 = mul(%10, %11) : [4]
        %13 = constant(weight=f32[4]) : [4]
        %14 = add(%12, %13) : [4]
        """,
    )


def test_a_target_without_integers_keeps_indices_as_floats():
    before = op("to_float", op.slice(op("to_int", op("abs", X)), 0, 1, 3))
    assert_prints(
        Graph(before),
        """
        %0 = input() : [4]
        %1 = abs(%0) : [4]
        %2 = to_int(%1) : int[4]
        %3 = slice(%2, axis=0, start=1, stop=3) : int[2]
        %4 = to_float(%3) : [2]
        """,
    )
    assert_prints(
        legalized(before, BASE_OPS),
        """
        %0 = input() : [4]
        %1 = abs(%0) : [4]
        %2 = slice(%1, axis=0, start=1, stop=3) : [2]
        """,
    )


def test_indices_that_two_nodes_read_are_computed_once():
    best = op("top_k", X, k=2)
    one, two = op("gather", X, best), op("gather", op("neg", X), best)
    compared = [len(legalized(output, BASE_OPS).find("minimum")) for output in (one, op("add", one, two))]
    assert compared[1] == compared[0] + 1


def test_parts_stay_in_their_node_s_module_and_layer():
    parts = legalized(Node("softmax", (X,), module="router", layer=3), BASE_OPS).nodes[1:]
    assert {(node.module, node.layer) for node in parts} == {("router", 3)}


@pytest.mark.parametrize(
    "values",
    [[2, 5, 2, 5], [0, 0, 0, 0], [1e-30, 3e-30, 2e-30, 0], [-1e30, 1e30, 1, 1 + 2**-23], [-3, -1, -4, -2]],
    ids=["ties", "all equal", "tiny", "huge and close", "negative"],
)
def test_the_decomposed_top_k_is_exact(values):
    indices, x = op("to_float", op("top_k", X, k=3)), torch.tensor([values], dtype=torch.float32)
    graph = legalized(indices, BASE_OPS)
    assert {node.op for node in graph} <= BASE_OPS
    assert torch.equal(run_graph(graph, x), run_graph(Graph(indices), x))


def test_a_node_stays_if_a_part_is_missing_or_it_is_already_measured():
    assert legalized(op("softplus", X), BASE_OPS - {"softplus", "log"}).output.op == "softplus"
    measured = op("softmax", X).replace(range=ActivationRange(0, 1, 0.5, {}))
    assert legalized(measured, BASE_OPS).output is measured


def test_ops_that_decompose_into_each_other_end(monkeypatch):
    def by_silu(node):
        return op("div", op("silu", *node.inputs), *node.inputs)

    monkeypatch.setitem(OPS, "sigmoid", replace(OPS["sigmoid"], decompose=by_silu))
    assert legalized(op("sigmoid", X), BASE_OPS - {"sigmoid"}).output.op == "div"
    assert legalized(op("sigmoid", X), BASE_OPS - {"sigmoid", "silu"}).output.op == "sigmoid"


def test_a_decomposition_of_the_wrong_shape_is_an_error(monkeypatch):
    monkeypatch.setitem(OPS, "softmax", replace(OPS["softmax"], decompose=lambda node: op("mean", X, axis=0)))
    with pytest.raises(GraphError, match=r"decomposition of <softmax .* gives float\[1\]"):
        legalized(op("softmax", X), BASE_OPS)


class Swap(llmc.Pass):
    def __init__(self, old, new):
        self.old, self.new = old, new

    def rewrite(self, node):
        return node.beside(self.new, *node.inputs) if node.op == self.old else None


def plan_for_qualcomm(folder, *passes, **config):
    options = {"targets": ["qnn"], "precision": "A16W8", "shapes": "1t16c", "dump_ir": folder / "ir", "dry_run": True}
    llmc.export(tiny_model(folder / "model", **config), output=folder / "out", passes=list(passes), **options)
    return max((folder / "ir").iterdir()).read_text()


def test_what_a_later_pass_adds_is_decomposed_before_ranges_are_measured(tmp_path):
    last = plan_for_qualcomm(tmp_path, {"pass": Swap("silu", "rsqrt"), "before": "observe_ranges"})
    assert "rsqrt" not in last and all(" in " in line for line in last.splitlines() if "= sqrt(" in line)
    assert last.count("= sqrt(") == 2


def test_a_pass_that_adds_what_cannot_be_decomposed_is_named(tmp_path):
    with pytest.raises(llmc.UnsupportedError, match=r"Pass swap added <erf .* has no op erf"):
        plan_for_qualcomm(tmp_path, Swap("silu", "erf"))


class TooManyAxes(llmc.Pass):
    after = "specialize"

    def rewrite(self, node):
        return node.beside("neg", node.reshaped((2, 2, 2, 16))).reshaped(node.shape) if node.op == "silu" else None


def test_support_is_checked_after_the_last_pass(tmp_path):
    with pytest.raises(llmc.UnsupportedError, match="qnn: its neg takes at most 3 axes"):
        plan_for_qualcomm(tmp_path / "added", TooManyAxes())
    with pytest.raises(llmc.UnsupportedError, match="qnn: it has no op erf"):
        plan_for_qualcomm(tmp_path / "kept", hidden_act="laplace")
    removed = {"pass": Swap("erf", "relu"), "after": "legalize"}
    assert "= relu(" in plan_for_qualcomm(tmp_path / "removed", removed, hidden_act="laplace")
