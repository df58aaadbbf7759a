import pytest
import torch

from llmc.compiler.interpreter import Batch, run_graph
from llmc.compiler.ir import Graph, Node
from llmc.compiler.weights import ArrayWeight
from llmc.verification.late_positions import Skip, run_with_skip


@pytest.mark.parametrize("roles", [(), ("sinks",), ("slopes",), ("sinks", "slopes")])
@pytest.mark.parametrize("window", [0, 3, 25, 50])
def test_skipped_slots_count_as_keys_and_values_of_zeros(window, roles):
    x = Node("input", attrs={"shape": (8,)}).reshaped((2, 4))
    weights = {role: ArrayWeight(torch.tensor([0.02, 0.5])) for role in roles}
    graph = Graph(x.beside("attention", x, x, x, weights=weights, scale=0.5, window=window, softcap=3.0))
    rows = torch.randn(14, 8, generator=torch.Generator().manual_seed(0))
    expected = run_graph(graph, torch.cat([rows[:10], torch.zeros(40, 8), rows[10:]]))[-4:]
    torch.testing.assert_close(run_with_skip(graph, rows, Batch([14]), Skip(10, 40, leaves_gap=True))[-4:], expected)
