import math

import pytest
import torch

from llmc.compiler.interpreter import Batch, evaluate, run_graph, run_program
from llmc.compiler.ir import Graph, GraphError, Node, Program, Stage, verify_program
from llmc.compiler.structure import crop_positions, position_switch
from llmc.compiler.weights import ArrayWeight, base


def random(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def hidden(*shape):
    return Node("input", attrs={"shape": shape})


@pytest.mark.parametrize(("window", "softcap"), [(0, 0.0), (3, 0.0), (3, 1.5)])
def test_attention_is_causal_within_each_sequence(window, softcap):
    nodes, lengths = (hidden(4, 6), hidden(2, 6), hidden(2, 5)), [7, 2]
    q, k, v = values = [random(9, *node.shape) for node in nodes]
    node = Node("attention", nodes, {"scale": 0.3, "window": window, "softcap": softcap})
    (found,) = evaluate([node], dict(zip(nodes, values, strict=True)), Batch(lengths))
    for token in range(9):
        seen = slice(max(0 if token < 7 else 7, token + 1 - (window or 9)), token + 1)
        for head in range(4):
            scores = k[seen, head // 2] @ q[token, head] * 0.3
            scores = softcap * (scores / softcap).tanh() if softcap else scores
            torch.testing.assert_close(found[token, head], scores.softmax(0) @ v[seen, head // 2])


@pytest.mark.parametrize("roles", [["sinks"], ["slopes"], ["sinks", "slopes"]], ids="+".join)
@pytest.mark.parametrize(("window", "softcap"), [(0, 0.0), (3, 1.5)])
def test_sinks_join_the_softmax_and_slopes_follow_the_cap(monkeypatch, roles, window, softcap):
    monkeypatch.setattr("llmc.compiler.ir.ops.attention._SCORES_AT_ONCE", 4 * 7 * 3)  # three queries at a time
    nodes = hidden(4, 6), hidden(2, 6), hidden(2, 5)
    q, k, v = values = [random(9, *node.shape) for node in nodes]
    given = {"sinks": torch.tensor([1.0, -1, 0, 2]), "slopes": torch.tensor([0.5, 0.1, 1, 0.3])}
    weights = {role: ArrayWeight(given[role]) for role in roles}
    node = Node("attention", nodes, {"scale": 0.3, "window": window, "softcap": softcap}, weights)
    assert node.traits.features(node) == {{"slopes": "alibi"}.get(role, role) for role in roles}
    (found,) = evaluate([node], dict(zip(nodes, values, strict=True)), Batch([7, 2]))
    for token in range(9):
        seen = torch.arange(max(0 if token < 7 else 7, token + 1 - (window or 9)), token + 1)
        for head in range(4):
            scores = k[seen, head // 2] @ q[token, head] * 0.3
            scores = softcap * (scores / softcap).tanh() if softcap else scores
            powers = (scores + ("slopes" in roles) * given["slopes"][head] * (seen - token)).exp()
            total = powers.sum() + ("sinks" in roles) * given["sinks"][head].exp()
            torch.testing.assert_close(found[token, head], powers / total @ v[seen, head // 2])


def row_numbers(switch, rows):
    return Node("position", attrs={"switch": switch}, weights={"weight": ArrayWeight(torch.arange(rows)[:, None])})


@pytest.mark.parametrize(
    ("lengths", "start", "rows"), [([3, 4, 1], 0, [0, 1, 2, 3, 4, 5, 6, 0]), ([1], 2, [2]), ([2], 2, [5, 6])]
)
def test_a_sequence_past_the_switch_reads_the_long_rows_from_its_first_token(lengths, start, rows):
    assert evaluate([row_numbers(3, 9)], {}, Batch(lengths, start=start))[0][:, 0].tolist() == rows


@pytest.mark.parametrize(("positions", "switch", "rows"), [(2, 0, 2), (3, 0, 3), (4, 3, 7)])
def test_cropping_keeps_the_switch_only_if_a_sequence_can_pass_it(positions, switch, rows):
    graph = Graph(row_numbers(3, 9)).rewrite(crop_positions(positions))
    assert position_switch(Program.of(graph)) == switch
    assert graph.output.weight.read()[:, 0].tolist() == list(range(rows))
    assert graph.output.traits.features(graph.output) == ({"position_switch"} if switch else set())


def test_a_program_has_one_switch_and_rows_for_both_sides_of_it():
    x = Node("embedding", (hidden(),), weights={"weight": ArrayWeight(random(5, 1))})
    x = Node("add", (x, row_numbers(3, 9)))
    verify_program(Program.of(Graph(x)))
    with pytest.raises(GraphError, match=r"different lengths, \[0, 3\]"):
        verify_program(Program.of(Graph(Node("add", (x, row_numbers(0, 9))))))
    with pytest.raises(GraphError, match="lacks rows"):
        row_numbers(3, 6)


@pytest.mark.parametrize(("interleaved", "turned"), [(False, [-3, -4, 1, 2, 5]), (True, [-2, 1, -4, 3, 5])])
def test_rope_turns_pairs_by_the_position_in_the_sequence(interleaved, turned):
    angles = torch.tensor([[0.0], [math.pi / 2]]).expand(2, 2)
    tables = {"cos": ArrayWeight(angles.cos()), "sin": ArrayWeight(angles.sin())}
    graph = Graph(Node("rope", (hidden(1, 5),), {"interleaved": interleaved}, tables))
    x = torch.arange(1.0, 6).expand(3, 1, 5)
    expected = torch.tensor([[1.0, 2, 3, 4, 5], turned, [1, 2, 3, 4, 5]])
    torch.testing.assert_close(run_graph(graph, x, Batch([2, 1]))[:, 0], expected)


def test_lookups_span_tiles_and_head_slices_are_joined(monkeypatch):
    monkeypatch.setattr(base, "TILE_ELEMENTS", 12)
    table, ids = random(10, 4), [9, 0, 4, 4, 3]
    embedding = Graph(Node("embedding", (hidden(),), weights={"weight": ArrayWeight(table)}))
    heads = [Graph(Node("linear", (hidden(4),), weights={"weight": ArrayWeight(rows)})) for rows in table.split(6)]
    program = Program((Stage("embedding", "embedding", embedding), *(Stage("head", "head", head) for head in heads)))
    torch.testing.assert_close(run_program(program, ids), table[ids] @ table.T)


def test_a_held_weight_is_used_in_place_of_reading():
    weight, x = ArrayWeight(random(3, 4)), random(2, 4)
    graph = Graph(Node("linear", (hidden(4),), weights={"weight": weight}))
    torch.testing.assert_close(run_graph(graph, x, Batch([2], held={weight: torch.eye(4)[:3]})), x[:, :3])


def test_only_unknown_nodes_run_and_an_observer_may_replace_them():
    first = Node("exp", (hidden(4),))
    second = Node("neg", (first,))
    third = Node("add", (second, first))
    seen, x = [], random(2, 4)

    def observe(node, value):
        seen.append(node)
        return value * 3 if node is second else None

    (found,) = evaluate([third], {first: x}, Batch([2]), observe)
    assert seen == [second, third]
    torch.testing.assert_close(found, -2 * x)
