"""Each weight layout, compiled by Qualcomm's compiler and run on its emulator."""

import math

import numpy as np
import pytest
import torch

from llmc.compiler.interpreter import Batch, run_graph
from llmc.compiler.ir import ActivationRange, Graph, Node, Program, Stage
from llmc.compiler.weights import ArrayWeight, Grid, QuantizedArray, RoundedWeight
from llmc.errors import UnsupportedError
from llmc.runtime.engines.ort_support import onnxruntime
from llmc.runtime.engines.qnn_support import open_on_npu
from llmc.shapes import Shape
from llmc.targets.interface import StateLayout, stage_interfaces
from llmc.targets.qnn.graph import static_graph
from llmc.targets.qnn.storage import lay_out

TOKENS, START = 5, 3


def random(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed + sum(shape)))


def weight(*shape, seed=0):
    return ArrayWeight(random(*shape, seed=seed))


def op(name, *inputs, weights=None, **attrs):
    return Node(name, inputs, attrs, weights or {})


def write(stage, folder):
    files = lay_out(Program((stage,)))
    for job in files.jobs():
        job.run(folder)
    static_graph(
        stage,
        Shape(TOKENS, 0),
        stage_interfaces(Program((stage,)), StateLayout(hidden_output="out"))[stage.name],
        files,
    ).save(folder / "graph.onnx")
    return folder / "graph.onnx"


def decibels(output, folder, role="chunk"):
    """How near the lowered graph is to the interpreter."""
    graph = Graph(output.reshaped((output.size,)))
    x = random(TOKENS, *graph.input.shape) if graph.input.shape else torch.tensor([3, 0, 42, 7, 7], dtype=torch.int32)
    values = {graph.input: x}
    given = x if graph.input.shape else x.long()
    expected = run_graph(graph, given, Batch([TOKENS], start=START), values.__setitem__).numpy()

    def ranged(original, node):
        low, high = map(float, values[original].aminmax())
        return node.replace(range=ActivationRange(low, high, 1.0, {}))

    path = write(Stage("stage", role, graph.rebuild(ranged)), folder)
    session = onnxruntime.InferenceSession(path) if role == "embedding" else open_on_npu(path, "sm8650", 1, {})
    feed = {"hidden": x.numpy(), "ids": x.numpy(), "positions": np.arange(START, START + TOKENS, dtype=np.int32)}
    [actual] = session.run(None, {item.name: feed[item.name] for item in session.get_inputs()})
    return 20 * math.log10(np.linalg.norm(expected) / (np.linalg.norm(actual - expected) + 1e-9))


def matrix(rows, columns, bits, group, **grid):
    """Its groups differ widely in size."""
    values = random(rows, columns) * random(rows, -(-columns // 32)).exp().repeat_interleave(32, 1)[:, :columns]
    return RoundedWeight(ArrayWeight(values), Grid(bits, group, False, stepped_scales=bool(group), **grid))


LAYOUTS = [(96, 4, 32), (192, 4, 64), (384, 4, 128), (256, 4, 256), (172, 4, None), (85, 4, None), (85, 8, None)]


@pytest.mark.parametrize(("columns", "bits", "group"), LAYOUTS)
def test_the_npu_multiplies_by_the_exact_weights(columns, bits, group, tmp_path):
    """Rounding the scales again would leave about 32 dB, and a float16 kernel 69. The kernel drops its sums' low
    bits, which shows with small integers: grouped ones are multiplied by their steps first."""
    weights = {"weight": matrix(43, columns, bits, group)}
    assert decibels(op("linear", op("input", shape=(columns,)), weights=weights), tmp_path) > (
        50 if (bits, group) == (4, None) else 70
    )


@pytest.mark.parametrize("group", [32, None])
def test_a_linear_on_each_head_with_a_bias(group, tmp_path):
    weights = {"weight": matrix(20, 32, 4, group, bfloat16_scales=True), "bias": weight(20)}
    assert decibels(op("linear", op("input", shape=(96,)).reshaped((3, 32)), weights=weights), tmp_path) > 50


@pytest.mark.parametrize(("columns", "bits", "group"), LAYOUTS)
def test_the_embedding_decodes_every_layout(columns, bits, group, tmp_path):
    lookup = op("embedding", op("input", shape=()), weights={"weight": matrix(43, columns, bits, group)})
    assert decibels(lookup, tmp_path, "embedding") > 120


def test_scales_that_the_compiler_would_round_are_refused(tmp_path):
    free = RoundedWeight(weight(8, 96), Grid(4, 32, False)).read_quantized(0, 8)
    mislabelled = QuantizedArray(free, Grid(4, 32, False, stepped_scales=True), "mine")
    with pytest.raises(UnsupportedError, match="mine has scales"):
        decibels(op("linear", op("input", shape=(96,)), weights={"weight": mislabelled}), tmp_path)


@pytest.mark.parametrize("bfloat16", [False, True])
def test_stepped_scales_are_exact_sixteenths_at_any_size(bfloat16):
    grid = Grid(4, 32, False, bfloat16, stepped_scales=True)
    wanted = grid.storable(random(200, 9).exp() * torch.logspace(-9, 2, 200)[:, None])
    scales = grid.stepped(wanted)
    steps = 16 * scales / scales.amax(1, keepdim=True)
    assert torch.equal(steps, steps.round()) and steps.min() >= 1
    assert torch.equal(scales.half().to(torch.bfloat16 if bfloat16 else torch.float16).float(), scales)
    assert torch.equal(grid.stepped(scales), scales)
    assert ((scales - wanted).abs() <= wanted.amax(1, keepdim=True) / 15)[120:].all()
