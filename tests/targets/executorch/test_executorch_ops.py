"""Attention and every weight format, on ExecuTorch's runtime against the interpreter."""

import numpy as np
import pytest
import torch

from llmc.bundle.manifest import GraphFile, TargetEntry
from llmc.compiler.interpreter import run_graph
from llmc.compiler.ir import ActivationRange, Graph, Node, Program, Stage
from llmc.compiler.ir.ops.attention import attention_scores
from llmc.compiler.weights import ArrayWeight, Grid, HalfWeight, RoundedWeight, slice_rows
from llmc.runtime.engines.executorch import ExecuTorchEngine
from llmc.runtime.stages import StageRunner
from llmc.runtime.windows import Window
from llmc.shapes import Shape
from llmc.targets.base import graph_name, stage_entry
from llmc.targets.executorch import vendor, xnnpack
from llmc.targets.executorch.constants import Constants
from llmc.targets.executorch.files import write_stage
from llmc.targets.executorch.form import TIED_FILE, Form
from llmc.targets.executorch.method import lower
from llmc.targets.interface import StateLayout, stage_interfaces
from tests.support.executorch_files import calls, methods

WIDTH, CACHE = 64, 24
WIDE, NARROW = Shape(8, CACHE), Shape(1, CACHE)
WINDOWS = [Window(WIDE, 0, 8), Window(WIDE, 8, 5), Window(NARROW, 13, 1), Window(NARROW, 14, 1), Window(WIDE, 15, 8)]
FLOAT, DYNAMIC = Form("xnnpack", "float"), Form("xnnpack", "dynamic int8")
PORTABLE, STATIC = Form("portable", "float"), Form("portable", "static int16")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def random(*shape, scale=1.0):
    return ArrayWeight(scale * torch.randn(shape))


def op(name, *inputs, weights=None, **attrs):
    return Node(name, inputs, attrs, weights or {})


def linear(x, rows, store=lambda weight: weight):
    matrix = random(rows, x.shape[-1], scale=x.shape[-1] ** -0.5)
    return op("linear", x, weights={"weight": store(matrix), "bias": random(rows)})


def on(bits, group_size):
    return lambda weight: RoundedWeight(weight, Grid(bits, group_size, signed_scales=False, bfloat16_scales=True))


def attention(x, slot, *, key_heads=2, value_size=16, pairs=8, interleaved=False, **attrs):
    angles = torch.arange(CACHE)[:, None] * torch.rand(pairs)
    tables = {"cos": ArrayWeight(angles.cos()), "sin": ArrayWeight(angles.sin())}
    query, key = (linear(x, heads * 16).reshaped((heads, 16)) for heads in (4, key_heads))
    query, key = (op("rope", part, weights=tables, interleaved=interleaved) for part in (query, key))
    value = linear(x, key_heads * value_size).reshaped((key_heads, value_size))
    return op("attention", query, key, value, scale=0.25, slot=slot, **attrs)


def attentions(x):
    return [
        attention(x, 0),
        attention(x, 1, key_heads=4, window=5),
        attention(x, 2, key_heads=1, value_size=6, softcap=1.5),
        attention(x, 3, pairs=3),
        attention(x, 4, pairs=5, interleaved=True, window=3),
    ]


def with_ranges(graph, x):
    seen = {}
    run_graph(graph, x, observe=seen.__setitem__)

    def measured(original, node):
        scores = None
        if node.op == "attention":
            raw = attention_scores(node.with_attrs(softcap=0.0), *(seen[item] for item in original.inputs[:2]))
            scores = (float(raw.min()), float(raw.max()))
        values = seen.get(original, x)
        return node.replace(range=ActivationRange(float(values.min()), float(values.max()), 1.0, {}, scores))

    return graph.rebuild(measured)


def interface_of(stage):
    return stage_interfaces(Program((stage,)), StateLayout("float32"))[stage.name]


def run_stage(folder, stage, form, x, tied=()):
    write_stage(stage, interface_of(stage), form, tied, None, folder)
    file = f"{stage.name}.pte"
    graphs = [GraphFile(s.tokens, s.cache, file, graph_name(stage, s.tokens, s.cache)) for s in stage.shapes]
    entry = stage_entry(stage, graphs, interface_of(stage))
    ports = {side: [port.name for port in getattr(entry.interface, side)] for side in ("inputs", "outputs")}
    ports |= {"data": TIED_FILE} if tied else {}
    target = TargetEntry("executorch", "", "returned", [entry], settings={"files": {file: ports}, "backends": []})
    runner = StageRunner(ExecuTorchEngine(folder, None, target, None), entry)
    return np.concatenate([runner.run(window.take(x.numpy()), window)[: window.count] for window in WINDOWS])


def errors(folder, body, form, width=WIDTH):
    """The largest error of each of `body`'s results, relative to the result's largest value."""
    x, results = torch.randn(WINDOWS[-1].end, width), body(op("input", shape=(width,)))
    graph = Graph(op("concat", *(node.reshaped((node.size,)) for node in results), axis=0))
    stage = Stage("chunk0", "chunk", with_ranges(graph, x), (WIDE, NARROW))
    actual, expected = torch.from_numpy(run_stage(folder, stage, form, x)), run_graph(graph, x)
    sizes = [node.size for node in results]
    parts = zip(results, actual.split(sizes, 1), expected.split(sizes, 1), strict=True)
    return {f"{n} {node.op}": float((a - b).abs().max() / b.abs().max()) for n, (node, a, b) in enumerate(parts)}


def over(limit, found):
    return {name: error for name, error in found.items() if not error <= limit}


@pytest.mark.parametrize(("form", "limit"), [(FLOAT, 2e-5), (PORTABLE, 2e-5), (STATIC, 3e-3)], ids=str)
def test_attention_variants_match_the_interpreter(tmp_path, form, limit):
    assert not over(limit, errors(tmp_path, attentions, form))


def test_static_activations_are_really_rounded(tmp_path):
    [error] = errors(tmp_path, lambda x: [op("neg", x)], STATIC).values()
    assert 1e-5 < error < 1e-4


@pytest.mark.parametrize(
    ("form", "width", "formats", "limit"),
    [
        (DYNAMIC, 256, [on(4, 32), on(4, 64), on(4, 128), on(4, 256), on(4, None), on(8, None)], 0.015),
        (DYNAMIC, 43, [on(4, None), on(8, None), HalfWeight], 0.015),
        (FLOAT, 43, [HalfWeight], 1e-5),
        (STATIC, 64, [on(4, None), on(8, None), HalfWeight], 3e-4),
        (STATIC, 43, [on(4, None), on(8, None)], 3e-4),
    ],
)
def test_weight_formats(tmp_path, form, width, formats, limit):
    assert not over(limit, errors(tmp_path, lambda x: [linear(x, 19, store) for store in formats], form, width))


def test_quantized_products_on_both_sides_of_a_portable_op(tmp_path):
    def gated(x):
        return [op("mul", op("erf", linear(x, 32, on(4, 32))), linear(x, 32, on(4, 32)))]

    assert not over(0.02, errors(tmp_path, gated, DYNAMIC))
    steps = calls(methods(tmp_path / "chunk0.pte")["chunk0_1t24c"])
    assert steps == ["XnnpackBackend", "aten::erf", "XnnpackBackend"]


@pytest.mark.parametrize("parts", [0, 3])
@pytest.mark.parametrize(
    ("width", "store"),
    [(43, lambda table: table), (43, HalfWeight), (43, on(8, None)), (43, on(4, None)), (64, on(4, 32))],
)
def test_embedding_rows_are_exact(tmp_path, width, store, parts):
    table = store(random(30, width))
    graph = Graph(op("embedding", op("input", shape=()), weights={"weight": table}))
    ids = torch.tensor([0, 29, 9, 10, 19, 20, *range(1, 18)])
    stage = Stage("embedding", "embedding", graph, (Shape(8, 0), Shape(1, 0)))
    tied = [slice_rows(table, 10 * part, 10 * part + 10) for part in range(parts)]
    np.testing.assert_array_equal(run_stage(tmp_path, stage, DYNAMIC, ids, tied), run_graph(graph, ids))


def test_skipping_the_backends_passes_changes_no_byte(monkeypatch):
    x = op("rms_norm", op("input", shape=(WIDTH,)), weights={"weight": random(WIDTH)}, eps=0.1)
    mixed = attention(op("silu", linear(x, WIDTH, on(4, 32))), 0).reshaped((WIDTH,))
    stage = Stage("chunk0", "chunk", Graph(linear(mixed, WIDTH, on(8, None))), (NARROW,))
    serialized, pairs = xnnpack.serialized, []

    def both_ways(program, store):
        own = serialized(program, store)
        stock = vendor.xnnpack_preprocess.XnnpackBackend.preprocess(program, [])
        pairs.append((own, stock.processed_bytes))
        return own

    monkeypatch.setattr(xnnpack, "serialized", both_ways)
    xnnpack.delegated(lower(stage, NARROW, interface_of(stage), DYNAMIC, Constants()), vendor.NamedDataStore())
    [(own, stock)] = pairs
    assert own == stock
