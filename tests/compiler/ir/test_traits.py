"""Passes and analyses treat an op that they have never seen by its traits."""

import logging

import torch

from llmc.compiler.interpreter import run_graph
from llmc.compiler.ir import OPS, Graph, Node, Op, Program, Rotation, StateSpec
from llmc.compiler.pipeline import Context, run_passes
from llmc.compiler.structure import crop_positions, tail_inputs
from llmc.compiler.trace.layers import layer_lists
from llmc.compiler.weights import QuantizedWeight
from llmc.passes.quantize import Formats, Quantize
from llmc.passes.rotate import Rotate
from tests.support.op_suite import IDS, WIDTH, embedded, op, weight


def same_shape(given):
    return given.inputs[0]


def two_products(step, node, x):
    return step.project(step.project(x, node.weights["up"]).relu(), node.weights["down"])


def mlp(**traits):
    return Op(1, same_shape, two_products, weights=("up", "down"), matrices=("up", "down"), **traits)


def model_with_mlp():
    x = embedded()
    norm = op("rms_norm", x, weights={"weight": weight(WIDTH)}, eps=1e-6)
    x = op("add", x, op("mlp", norm, weights={"up": weight(64, WIDTH), "down": weight(WIDTH, 64)}))
    return Program.of(Graph(Node("linear", (x,), weights={"weight": weight(9, WIDTH)})))


def test_an_op_with_state_needs_every_row_and_marks_a_layer(monkeypatch):
    def state(node):
        return [StateSpec("total", node.inputs[0], node.shape, 0)]

    monkeypatch.setitem(OPS, "running_sum", Op(1, same_shape, lambda _step, _node, x: x.cumsum(0), state=state))
    total = Node("running_sum", (Node("input", attrs={"shape": (4,)}),), module="blocks.0.mixer")
    graph = Graph(op("relu", total))
    assert tail_inputs(graph) == [total]
    assert layer_lists(graph) == {"blocks"}


def test_an_op_s_position_tables_need_every_row_and_are_cropped(monkeypatch):
    def scaled(step, node, x):
        return x * step.lookup(node.weights["scales"], step.positions)

    monkeypatch.setitem(OPS, "scaled", Op(1, same_shape, scaled, weights=("scales",), position_tables=("scales",)))
    node = op("scaled", Node("input", attrs={"shape": (4,)}), weights={"scales": weight(32, 4)})
    assert tail_inputs(Graph(op("relu", node))) == [node]
    assert Graph(node).rewrite(crop_positions(8)).output.weights["scales"].shape == (8, 4)


def test_every_matrix_of_an_op_is_quantized_on_a_grid_that_fits_it(monkeypatch):
    monkeypatch.setitem(OPS, "mlp", mlp())
    [node] = run_passes(model_with_mlp(), [Quantize(Formats(4), False)], Context()).find("mlp")
    assert all(isinstance(matrix, QuantizedWeight) for matrix in node.weights.values())
    assert [node.weights[role].grid.group_size for role in ("up", "down")] == [32, 64]


def test_a_rotation_passes_through_an_op_that_says_how(monkeypatch):
    monkeypatch.setitem(OPS, "mlp", mlp(rotation=Rotation(readers=("up",), writers=("down",))))
    program, context = model_with_mlp(), Context()
    rotated = run_passes(program, [Rotate()], context)
    assert context.findings["rotation"]["residual"]
    assert not torch.allclose(*(item.find("mlp")[0].weights["down"].read() for item in (program, rotated)))
    torch.testing.assert_close(run_graph(rotated.graph, IDS), run_graph(program.graph, IDS), atol=2e-3, rtol=1e-4)


def test_rotate_names_the_op_that_stops_it(monkeypatch, caplog):
    monkeypatch.setitem(OPS, "mlp", mlp())
    context = Context()
    with caplog.at_level(logging.INFO, "llmc"):
        run_passes(model_with_mlp(), [Rotate()], context)
    assert context.findings["rotation"]["obstacle"] == "mlp at layers.0"
    assert "not rotated, because of the mlp at layers.0" in caplog.text
