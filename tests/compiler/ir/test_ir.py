import pickle

import pytest
import torch

from llmc.compiler.ir import Graph, GraphError, Node, Program, Stage, format_graph, format_program, verify_program
from llmc.compiler.weights import ArrayWeight, Grid, RoundedWeight
from llmc.shapes import Shape


def ones(*shape):
    return ArrayWeight(torch.ones(shape))


def hidden(*shape):
    return Node("input", attrs={"shape": shape})


def embedded():
    return Node("embedding", (hidden(),), weights={"weight": ones(10, 4)}, module="embed")


@pytest.fixture
def graph():
    x = embedded()
    norm = Node("rms_norm", (x,), {"eps": 1e-6}, module="layers.0.norm", layer=0)
    linear = Node("linear", (norm,), weights={"weight": ones(4, 4)}, module="layers.0.mlp.up", layer=0)
    return Graph(Node("add", (x, linear), module="layers.0", layer=0))


@pytest.mark.parametrize(
    ("op", "shapes", "attrs", "weights", "problem"),
    [
        ("cumsum", [(4,)], {}, {}, "unknown op 'cumsum' at here"),
        ("add", [(4,)], {}, {}, "takes 2 inputs"),
        ("add", [(4,), (3,)], {}, {}, "matching sizes"),
        ("add", [(1, 4), (4,)], {}, {}, "one rank"),
        ("rms_norm", [(4,)], {}, {}, "its attributes are"),
        ("relu", [(4,)], {"slope": 1}, {}, "its attributes are"),
        ("rms_norm", [(4,)], {"eps": 1}, {"bias": ones(4)}, "its weights are"),
        ("layer_norm", [(4,)], {"eps": 1}, {"weight": ones(3)}, "does not fit"),
        ("linear", [(4,)], {}, {"weight": ones(4, 3)}, "does not fit"),
        ("linear", [(4,)], {}, {"weight": ones(2, 4), "bias": ones(4)}, "bias has the wrong size"),
        ("linear", [(4,)], {}, {"weight": torch.ones(2, 4)}, "wrap a tensor in ArrayWeight"),
        ("embedding", [(4,)], {}, {"weight": ones(9, 4)}, "must be the token ids"),
        ("rope", [(2, 4)], {}, {"cos": ones(8, 3), "sin": ones(8, 3)}, "tables do not fit"),
        ("attention", [(3, 4), (2, 4), (2, 4)], {"scale": 1}, {}, "heads, size"),
        ("reshape", [(4,)], {"shape": (3,)}, {}, "cannot become"),
        ("transpose", [(2, 4)], {"order": (0, 0)}, {}, "no order"),
        ("slice", [(4,)], {"axis": 0, "start": 2, "stop": 5}, {}, "outside"),
        ("concat", [(2, 4), (3, 5)], {"axis": 0}, {}, "cannot join"),
        ("mean", [(4,)], {"axis": 1}, {}, "no axis 1"),
    ],
)
def test_a_node_checks_itself(op, shapes, attrs, weights, problem):
    with pytest.raises(GraphError, match=problem):
        Node(op, [hidden(*shape) for shape in shapes], attrs, weights, "here")


def test_edits_give_new_nodes_that_are_checked_too():
    node = Node("linear", (hidden(4),), weights={"weight": ones(2, 4), "bias": ones(2)})
    assert (node.with_weights(weight=ones(6, 4), bias=None).shape, node.shape) == ((6,), (2,))
    with pytest.raises(GraphError, match="bias"):
        node.with_weights(weight=ones(6, 4))
    assert node.reshaped((1, 2)).reshaped((2,)) is node


def test_nodes_are_found_by_op_and_by_a_glob_on_any_tail(graph):
    assert [node.op for node in graph.find(module="layers.0.*")] == ["rms_norm", "linear"]
    assert graph.find("linear", "up") == graph.find(module="mlp.up") == [graph.nodes[3]]
    assert graph.find(module="p") == []


def test_a_rewrite_drops_dead_nodes_and_keeps_untouched_ones(graph):
    rewritten = graph.rewrite(lambda node: node.inputs[0] if node.op == "rms_norm" else None)
    assert [node.op for node in rewritten] == ["input", "embedding", "linear", "add"]
    assert rewritten.nodes[1] is graph.nodes[1] and len(graph.nodes) == 5
    with pytest.raises(GraphError, match="returned str"):
        graph.rewrite(lambda node: "relu")


def test_a_part_of_a_graph_gets_an_input_of_its_own(graph):
    part = graph.between(graph.nodes[1], graph.output)
    assert ([node.op for node in part], part.input.shape) == (["input", "rms_norm", "linear", "add"], (4,))


def test_the_key_follows_values_and_attributes_but_not_names(graph):
    def key(rule):
        return graph.rewrite(rule).key

    assert key(lambda node: node.replace(module="other")) == graph.key
    assert key(lambda node: node.with_attrs(eps=1.0) if node.op == "rms_norm" else None) != graph.key
    zeros = ArrayWeight(torch.zeros(4, 4))
    assert key(lambda node: node.with_weights(weight=zeros) if node.op == "linear" else None) != graph.key


def test_a_deep_graph_pickles_and_rewrites_without_recursion():
    node = embedded()
    for _ in range(3000):
        node = Node("add", (node, node))
    graph = Graph(node)
    copy = pickle.loads(pickle.dumps(graph))
    assert copy.key == graph.key and copy.output.inputs[0] is copy.nodes[-2]
    assert len(copy.rewrite(lambda node: node.replace(op="mul") if node.op == "add" else None).find("mul")) == 3000


def test_printing(graph):
    assert format_graph(graph).splitlines() == [
        "%0 = input() : []",
        "%1 = embedding(%0, weight=f32[10,4]) : [4]  # embed",
        "%2 = rms_norm(%1, eps=1e-06) : [4]  # layers.0.norm",
        "%3 = linear(%2, weight=f32[4,4]) : [4]  # layers.0.mlp.up",
        "%4 = add(%1, %3) : [4]  # layers.0",
    ]
    program = Program((Stage("chunk0", "chunk", graph, (Shape(8, 32), Shape(1, 0))),))
    assert format_program(program).startswith("stage chunk0 8t32c 1t:\n  %0 = input()")


def constant(weight):
    return Node("constant", weights={"weight": weight})


def two_in_one_slot(x):
    heads = x.reshaped((1, 4))
    for _ in range(2):
        heads = Node("attention", (heads,) * 3, {"scale": 1.0, "slot": 0})
    return heads.reshaped((4,))


@pytest.mark.parametrize(
    ("build", "problem"),
    [
        (lambda x: Node("to_float", x.inputs), r"only an embedding may read the token ids:\n  %1 = to_float\(%0\)"),
        (lambda x: Node("add", (x, Node("relu", (constant(ones(4)),)))), "a constant may only be one operand"),
        (lambda x: Node("add", (x, embedded())), "has 2 inputs"),
        (lambda x: x.reshaped((2, 2)), "must end in one vector"),
        (lambda x: Node("add", (x.reshaped((1, 4)), constant(RoundedWeight(ones(1, 4), Grid(8, None))))), "quantized"),
        (lambda x: Node("relu", (hidden(4),)), "is fed token ids"),
        (two_in_one_slot, "share a cache slot"),
    ],
)
def test_the_verifier_names_what_is_wrong(build, problem):
    with pytest.raises(GraphError, match=problem):
        verify_program(Program.of(Graph(build(embedded()))))


def test_stages_must_fit_one_another(graph):
    def program(width):
        return Program((Stage("embedding", "embedding", graph), Stage("head", "head", Graph(hidden(width)))))

    verify_program(program(4))
    with pytest.raises(GraphError, match=r"stage head is fed \[4\]"):
        verify_program(program(5))
    with pytest.raises(GraphError, match="already cut"):
        _ = program(4).graph
