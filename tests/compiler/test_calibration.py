import pytest
import torch

from llmc.compiler.interpreter import run_graph
from tests.support.models import tiny_model
from tests.support.programs import calibrating_context, fused_program, random_ids

SEQUENCES = [random_ids(length, length) for length in (64, 1, 17, *[60] * 20)]


@pytest.fixture(scope="module")
def graph(tmp_path_factory):
    return fused_program(tiny_model(tmp_path_factory.mktemp("model"), "gemma2", vocab_size=9000)).graph


def direct_values(graph):
    values = {node: [] for node in graph}
    for ids in SEQUENCES:
        run_graph(graph, torch.tensor(ids), observe=lambda node, value: values[node].append(value))
    return {node: torch.cat(parts) for node, parts in values.items() if parts and not node.is_table}


@pytest.mark.parametrize("spill", [False, True])
def test_streaming_sees_every_value_once(tmp_path, graph, spill):
    totals = dict.fromkeys(graph, 0.0)

    def add(node, value, batch):
        totals[node] += float(value.double().square().sum())

    calibrating_context(tmp_path, SEQUENCES, spill=spill).calibration.observe(graph, add, "Observing")
    for node, value in direct_values(graph).items():
        assert totals[node] == pytest.approx(float(value.double().square().sum()), rel=1e-4), node


def test_statistics_are_per_channel(tmp_path, graph):
    node = graph.find("linear", "layers.1.mlp.down_proj")[0].inputs[0]
    found = calibrating_context(tmp_path, SEQUENCES).calibration.statistics(graph, [node])[node]
    value = direct_values(graph)[node]
    expected = (value.amin(0), value.amax(0), value.mean(0), value.square().mean(0))
    torch.testing.assert_close((found.minimum, found.maximum, found.mean, found.mean_square), expected)
