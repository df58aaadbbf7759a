"""Graphs with further inputs, further outputs and integer values."""

import pickle
from dataclasses import replace

import pytest
import torch

from llmc.compiler.interpreter import run_outputs, run_program
from llmc.compiler.ir import Builder, Graph, GraphError, Node, Program, Stage, format_graph, verify_program
from llmc.compiler.pipeline import Context, run_passes
from llmc.compiler.structure import chain, split_sections, tail_inputs
from llmc.errors import InputError, UnsupportedError
from llmc.passes.activations import ObserveRanges, ShrinkFirstToken
from llmc.passes.half_safety import HalfSafety
from llmc.passes.rotate import Rotate
from llmc.passes.staging import Chunk
from tests.support.op_suite import IDS, WIDTH, embedded, random, weight
from tests.support.programs import calibrating_context, random_ids

X = Node("input", attrs={"shape": (4,)})
op = Builder(X)


def named(name, *shape, dtype="float"):
    return Node("input", attrs={"shape": shape, "name": name, "dtype": dtype})


def picking():
    return Graph(op("gather", X, named("wanted", 2, dtype="int")), {"best": op("top_k", X, k=1)})


def routed_model():
    """Each of two layers reads `gain`, and gives its routes, which nothing else reads."""
    x, gain, routes = embedded(), named("gain", 1), {}
    for layer in range(2):
        op = Builder(Node("input", attrs={"shape": ()}, module=f"layers.{layer}", layer=layer))
        mixed = op("linear", op("rms_norm", x, eps=1e-6), weights={"weight": weight(WIDTH, WIDTH, seed=layer)})
        routes[f"routes{layer}"] = op("top_k", op("softmax", mixed), k=2)
        x = op("add", x, op("mul", mixed, gain))
    return Graph(Node("linear", (x,), weights={"weight": weight(9, WIDTH)}), routes)


FEED = {"main": IDS, "gain": random(len(IDS), 1)}


def assert_same_outputs(graph, other):
    torch.testing.assert_close(run_outputs(other, FEED), run_outputs(graph, FEED), atol=1e-3, rtol=1e-4)


def test_inputs_and_outputs_go_by_name():
    graph = picking()
    assert (list(graph.inputs), list(graph.outputs)) == (["main", "wanted"], ["main", "best"])
    assert (graph.input, graph.output.op, graph.outputs["best"].dtype) == (X, "gather", "int")
    found = run_outputs(graph, {"main": torch.tensor([[5.0, 9, 7, 6]]), "wanted": torch.tensor([[3, 0]])})
    assert {name: value.tolist() for name, value in found.items()} == {"main": [[6, 5]], "best": [[1]]}
    with pytest.raises(GraphError, match="input wanted was given no value"):
        run_outputs(graph, {"main": torch.ones(1, 4)})


def test_the_printer_shows_names_and_integers():
    assert format_graph(picking()).splitlines() == [
        "%0 = input() : [4]",
        "%1 = input(name=wanted) : int[2]",
        "%2 = gather(%0, %1) : [2]",
        "%3 = top_k(%0, k=1) : int[1]",
        "return main=%2, best=%3",
    ]


def test_the_fingerprint_covers_names_and_which_node_is_an_output():
    a, b = op("abs", X), op("neg", X)
    end = op("add", a, b)
    graphs = [Graph(end), Graph(end, {"p": a}), Graph(end, {"p": b}), Graph(end, {"q": a})]
    graphs += [Graph(op("add", X, named(name, 4))) for name in "pq"]
    assert len({graph.key for graph in graphs}) == len(graphs)
    assert pickle.loads(pickle.dumps(picking())).key == picking().key


@pytest.mark.parametrize(
    ("build", "problem"),
    [
        (lambda: op("relu", op("top_k", X, k=2)), "input 0 must be of type float, not int"),
        (lambda: op("gather", X, X), "input 1 must be of type int, not float"),
        (lambda: op("concat", X, op("top_k", X, k=2), axis=0), "all floats or all integers"),
        (lambda: op("top_k", X, k=5), "cannot take 5 values"),
        (lambda: named("a b", 4), "must be an identifier"),
        (lambda: named("ids"), "only the token ids"),
        (lambda: named("p", 4, dtype="int8"), "float or int"),
        (lambda: Graph(X, {"a.b": X}), "must be an identifier"),
        (lambda: Graph(op("add", op("add", X, named("p", 4)), named("p", 4))).inputs, "2 inputs named p"),
        (lambda: chain([picking(), Graph(op("neg", X), {"best": X})]), "two of the chained graphs"),
    ],
)
def test_wrong_types_and_names_are_refused(build, problem):
    with pytest.raises(GraphError, match=problem):
        build()


def test_sections_take_their_own_values_and_chain_back():
    graph = routed_model()
    sections = split_sections(graph)
    assert [(list(part.further_inputs), list(part.further_outputs)) for part in sections.all] == [
        ([], []),
        (["gain"], ["routes0"]),
        (["gain"], ["routes1"]),
        ([], []),
        ([], []),
    ]
    assert_same_outputs(graph, chain(sections.all))
    staged = run_passes(Program.of(graph), [Chunk(2)], Context())
    assert torch.equal(run_program(staged, IDS, FEED), run_outputs(graph, FEED)["main"])


def test_an_output_of_two_layers_cannot_be_cut():
    graph = routed_model()
    with pytest.raises(UnsupportedError, match="output both reads values of several layers"):
        split_sections(Graph(graph.output, {"both": op("add", *graph.find("softmax"))}))


def two_stages(read):
    first, hidden = embedded(), Node("input", attrs={"shape": (WIDTH,)})
    graphs = [Graph(first, {"best": op("top_k", first, k=2)}), Graph(op("gather", hidden, read))]
    return graphs, Program((Stage("embedding", "embedding", graphs[0]), Stage("chunk0", "chunk", graphs[1])))


def test_a_later_stage_reads_an_earlier_one_s_output():
    graphs, program = two_stages(named("best", 2, dtype="int"))
    verify_program(program)
    assert chain(graphs).further_inputs == {}
    assert torch.equal(run_program(program, IDS), run_outputs(chain(graphs), FEED)["main"])
    with pytest.raises(GraphError, match=r"best is int\[2\] in an earlier stage"):
        verify_program(two_stages(named("best", 3, dtype="int"))[1])


def test_a_further_output_keeps_all_its_rows():
    wanted = op("abs", X)
    assert tail_inputs(Graph(op("neg", wanted))) == [X]
    assert tail_inputs(Graph(op("neg", wanted), {"wanted": wanted})) == [wanted]


def context_with_gain(folder):
    context = calibrating_context(folder, [random_ids(16, seed, 40) for seed in range(4)])
    calibration = replace(context.calibration, inputs={"gain": lambda ids: torch.full((len(ids), 1), 3.0)})
    return replace(context, load_calibration=lambda: calibration)


def test_calibration_feeds_further_inputs_and_reaches_further_outputs(tmp_path):
    graph = run_passes(Program.of(routed_model()), [ObserveRanges()], context_with_gain(tmp_path)).graph
    for product in graph.find("mul"):
        assert product.range.high == pytest.approx(3 * product.inputs[0].range.high)
    assert all(0.5 < node.range.high <= 1 for node in graph.find("softmax"))
    assert graph.inputs["gain"].range.high == 3
    with pytest.raises(InputError, match="no values for the input gain"):
        run_passes(Program.of(routed_model()), [ObserveRanges()], calibrating_context(tmp_path, [[1, 2, 3]]))


@pytest.mark.parametrize("step", [Rotate(), ShrinkFirstToken(16), HalfSafety()], ids=lambda step: step.name)
def test_passes_keep_every_output(step, tmp_path):
    graph = routed_model()
    graph = Graph(graph.output, graph.outputs | {"hidden": graph.find("add")[0]})
    assert_same_outputs(graph, run_passes(Program.of(graph), [step], context_with_gain(tmp_path)).graph)
