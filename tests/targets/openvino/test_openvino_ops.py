"""Attention and every weight format, on the CPU plugin against the interpreter."""

import numpy as np
import pytest
import torch

from llmc.bundle.manifest import Manifest
from llmc.compiler.interpreter import run_graph
from llmc.compiler.ir import Graph, Node, Program, Stage
from llmc.compiler.weights import ArrayWeight, Grid, HalfWeight, RoundedWeight
from llmc.inputs.options import ExportOptions
from llmc.runtime.engines.openvino import OpenVinoEngine
from llmc.runtime.engines.openvino_paged import PagedModel
from llmc.runtime.engines.openvino_stateful import MAX_MASKED_SLOTS, StatefulModel
from llmc.runtime.stages import StageRunner
from llmc.runtime.windows import plan_windows
from llmc.shapes import Shape
from llmc.targets.openvino import TARGET
from tests.support.openvino_graphs import has_vnni, kernels

VOCABULARY, WIDTH, CONTEXT = 40, 64, 160
IDS = np.random.default_rng(0).integers(0, VOCABULARY, CONTEXT)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def random(*shape):
    return ArrayWeight(torch.randn(shape))


def op(name, *inputs, weights=None, **attrs):
    return Node(name, inputs, attrs, weights or {})


def linear(x, rows, storage=lambda weight: weight):
    matrix = ArrayWeight(torch.randn(rows, x.shape[-1]) / x.shape[-1] ** 0.5)
    return op("linear", x, weights={"weight": storage(matrix), "bias": random(rows)})


def attention(x, size=16, value_size=16, pairs=8, interleaved=False, shared_heads=2, **attrs):
    angles = torch.arange(CONTEXT)[:, None] * torch.rand(pairs)
    tables = {"cos": ArrayWeight(angles.cos()), "sin": ArrayWeight(angles.sin())}
    query, key, value = (
        linear(x, heads * width).reshaped((heads, width))
        for heads, width in ((4, size), (shared_heads, size), (shared_heads, value_size))
    )
    query, key = (op("rope", part, weights=tables, interleaved=interleaved) for part in (query, key))
    return op("attention", query, key, value, scale=0.3, slot=0, **attrs)


class Model:
    """`body`'s results side by side, between an embedding and a head that changes nothing."""

    def __init__(self, folder, body, precision="FP32", table=None):
        table = table or random(VOCABULARY, WIDTH)
        embedding = Graph(op("embedding", op("input", shape=()), weights={"weight": table}))
        results = body(op("input", shape=table.shape[1:]))
        chunk = Graph(op("concat", *(node.reshaped((node.size,)) for node in results), axis=0))
        head = Graph(op("neg", op("neg", op("input", shape=chunk.output.shape))))
        self.shapes = (Shape(8, CONTEXT), Shape(1, CONTEXT))
        steps = (Shape(8, 0), Shape(1, 0))
        self.program = Program(
            (
                Stage("embedding", "embedding", embedding, steps),
                Stage("chunk0", "chunk", chunk, self.shapes),
                Stage("head0", "head", head, steps),
            )
        )
        build = TARGET(ExportOptions(model="unused", precision=precision)).build(self.program)
        (folder / "openvino").mkdir()
        for job in build.jobs:
            job.run(folder / "openvino")
        manifest = Manifest(None, precision, [str(shape) for shape in self.shapes], {}, {}, {}, {})
        self.engine = OpenVinoEngine(folder, manifest, build.entry, threads=1)

    def expected(self, ids):
        embedding, chunk, _ = (stage.graph for stage in self.program.stages)
        return run_graph(chunk, run_graph(embedding, torch.as_tensor(ids))).numpy()

    def static(self, ids):
        embedding, chunk, _ = (StageRunner(self.engine, stage) for stage in self.engine.target.stages)
        windows = plan_windows(self.shapes, 0, len(ids))
        return np.concatenate([chunk.run(embedding.run(w.take(ids), w), w)[w.skip : w.count] for w in windows])

    def flexible(self, ids):
        self.loaded = self.engine.load_flexible()
        steps = [(0, 11), (11, 12), (12, len(ids))]
        return np.concatenate([self.loaded.run(ids[a:b], a, b - a).copy() for a, b in steps])

    def check(self, tolerance=1e-4):
        ids = IDS[:17]
        for run in (self.static, self.flexible):
            np.testing.assert_allclose(run(ids), self.expected(ids), atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize(
    ("options", "driver"),
    [
        ({"shared_heads": 4}, PagedModel),
        ({"shared_heads": 1, "pairs": 4}, PagedModel),
        ({"interleaved": True, "pairs": 6}, PagedModel),
        ({"size": 48, "value_size": 32}, PagedModel),
        ({"window": 6}, StatefulModel),
        ({"softcap": 2.0, "window": 3}, StatefulModel),
        ({"size": 20, "value_size": 12, "pairs": 10}, StatefulModel),
    ],
    ids=lambda value: getattr(value, "__name__", str(value)),
)
def test_attention_variants(tmp_path, options, driver):
    model = Model(tmp_path, lambda x: [attention(x, **options)])
    model.check()
    assert type(model.loaded) is driver


@pytest.mark.parametrize("window", [0, 6])
def test_going_back_equals_a_fresh_start(tmp_path, window):
    """Short and long ways back, enough short ones to force a compaction, and back to nothing."""
    model = Model(tmp_path, lambda x: [attention(x, window=window)])
    loaded, ids, generator = model.engine.load_flexible(), [], np.random.default_rng(1)
    drafts = [(start, 16) for start in range(20, 20 + MAX_MASKED_SLOTS // 4, 2)]
    for start, count in [(0, 30), (25, 3), (10, 150), *drafts, (50, 110), (159, 1), (3, 2), (0, 5)]:
        new = generator.integers(0, VOCABULARY, count)
        ids[start:] = new
        np.testing.assert_allclose(loaded.run(new, start, count), model.expected(ids)[start:], atol=1e-4)


def rounded(bits, group_size):
    return lambda weight: RoundedWeight(weight, Grid(bits, group_size))


@pytest.mark.parametrize("precision", ["A16W4", "A8W4"])
@pytest.mark.parametrize(("width", "table"), [(256, rounded(4, 32)), (172, rounded(8, None)), (77, rounded(4, None))])
def test_mixed_weight_formats_stay_compressed(tmp_path, precision, width, table):
    grids = [(bits, size) for bits in (4, 8) for size in (None, 32, 64, 128, 256)]
    formats = [*(rounded(*grid) for grid in grids), HalfWeight]

    def body(x):
        return [attention(x), *(linear(x, 33, storage) for storage in formats)]

    model = Model(tmp_path, body, precision, table(random(VOCABULARY, width)))
    model.check(0.06 if precision == "A8W4" else 4e-3)
    found = kernels(model.loaded._request)
    assert (found["FullyConnected i4"], found["FullyConnected i8"], found["FullyConnected f16"]) == (5, 5, 1)


@pytest.mark.parametrize("group_size", [16, 64, None])
def test_only_a8_rounds_activations(tmp_path_factory, group_size):
    def error(precision):
        torch.manual_seed(0)
        folder = tmp_path_factory.mktemp("model")
        model = Model(folder, lambda x: [linear(x, 32, rounded(4, group_size)), attention(x)], precision)
        difference = model.static(IDS[:8]) - model.expected(IDS[:8])
        return np.abs(difference[:, :32]).max()

    assert error("A16W4") < 1e-5
    if not has_vnni():
        pytest.skip("this CPU has no int8 kernel for compressed weights")
    assert 1e-3 < error("A8W4") < 0.05
