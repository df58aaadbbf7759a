import torch

from llmc.compiler.ir import Graph, Node
from llmc.compiler.structure import tail_inputs
from llmc.compiler.weights import ArrayWeight
from tests.support.models import tiny_model
from tests.support.programs import fused_program


def test_a_decoder_needs_all_its_rows_only_up_to_the_last_attention(tmp_path):
    graph = fused_program(tiny_model(tmp_path)).graph
    residual, attended = sorted(tail_inputs(graph), key=graph.nodes.index)
    assert attended.inputs == (graph.find("attention")[-1],)
    assert (residual.op, residual.layer) == ("add", graph.layers[-2])


def test_a_constant_has_no_rows_to_cut_and_a_position_table_has():
    x = Node("input", attrs={"shape": (4,)})
    constant = Node("constant", weights={"weight": ArrayWeight(torch.ones(4))})
    position = Node("position", weights={"weight": ArrayWeight(torch.ones(8, 4))})
    graph = Graph(Node("add", (Node("mul", (x, constant)), position)))
    assert set(tail_inputs(graph)) == {x, position}
