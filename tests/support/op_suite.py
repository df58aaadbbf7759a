"""Takes many ops at once through a target's real passes, lowering and engine, and compares with the interpreter."""

from dataclasses import dataclass, replace

import torch

from llmc.bundle.manifest import Manifest
from llmc.compiler.interpreter import run_graph
from llmc.compiler.ir import Builder, Graph, Node, Program
from llmc.compiler.pipeline import run_passes
from llmc.compiler.weights import ArrayWeight
from llmc.exporter.compilation import run_target_passes
from llmc.exporter.custom_passes import CustomPasses
from llmc.exporter.targets import check_support
from llmc.inputs.options import ExportOptions
from llmc.passes.quantize import Formats, Quantize
from llmc.runtime.engines import find_engine
from llmc.runtime.windows import Window
from llmc.targets import find_target
from llmc.verification.artifact import run_stage, run_whole
from tests.support.programs import calibrating_context, random_ids

WIDTH, VOCABULARY, POSITIONS = 48, 40, 24
IDS = torch.tensor(random_ids(11, vocabulary=VOCABULARY))

op = Builder(Node("input", attrs={"shape": (WIDTH,)}, module="layers.0", layer=0))


def random(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed + sum(shape)))


def weight(*shape, seed=0):
    return ArrayWeight(random(*shape, seed=seed))


def embedded():
    """Each token's values are a shuffle of evenly spaced ones, so that no ranking is near a tie."""
    values = torch.linspace(-2.9, 3, WIDTH)[random(VOCABULARY, WIDTH).argsort()]
    return Node("embedding", (Node("input", attrs={"shape": ()}),), weights={"weight": ArrayWeight(values)})


def attention(x):
    heads = op.reshape(x, 6, 8)
    return op("attention", *(op.slice(heads, 0, *span) for span in [(0, 4), (4, 6), (1, 3)]), scale=0.1)


@dataclass(frozen=True)
class Setup:
    target: str
    precision: str
    limit: float  # of an error, relative to the result's largest value
    device: str = "cpu"
    lacks: frozenset = frozenset()  # the ops that it refuses
    attention_limit: float = 0  # where the KV cache is coarser than other values

    def __str__(self):
        return f"{self.target}-{self.precision}"


SETUPS = [
    Setup("onnx", "FP32", 2e-5),
    Setup("openvino", "FP32", 2e-5),
    Setup("executorch", "FP32", 2e-5),
    Setup("native", "FP32", 2e-5),
    Setup("native", "A16W8", 3e-3),
    Setup("executorch", "A16W8", 3e-3),
    Setup("executorch-llm", "FP32", 2e-5),
    Setup("qnn", "A16W8", 3e-3, "npu", frozenset({"erf", "log"}), 0.02),
    Setup("mediatek", "A16W8", 3e-3),
]


def open_target(setup, without=()):
    """`without` hides ops from the target, so that it gets their decompositions."""

    class Narrowed(find_target(setup.target)):
        def capabilities(self):
            own = super().capabilities()
            return replace(own, ops=own.ops - set(without))

    shapes = f"8t{POSITIONS}c,1t{POSITIONS}c"
    return Narrowed(ExportOptions(model="unused", targets=[setup.target], precision=setup.precision, shapes=shapes))


def side_by_side(results):
    """A model whose one layer joins the results, each scaled to a peak of 1 so that one integer grid suits them all."""
    parts = []
    for node in results:
        node = op("to_float", node) if node.dtype == "int" else node
        peak = float(run_graph(Graph(node), torch.arange(POSITIONS)).abs().max())
        parts.append(op.reshape(op("mul", node, 1 / peak), node.size))
    joined = op("concat", *parts, axis=0)
    return Graph(Node("linear", (joined,), weights={"weight": ArrayWeight(torch.eye(joined.size))}))


def lower(folder, target, graph, passes=()):
    """Returns the quantized graph, and an engine on the target's files for it."""
    sequences = [random_ids(POSITIONS, seed, VOCABULARY) for seed in range(8)]
    context = replace(calibrating_context(folder / "cache", sequences), capabilities=target.capabilities())
    quantized = run_passes(Program.of(graph), [Quantize(Formats(target.options.precision.weight_bits), False)], context)
    program = run_target_passes(quantized, target, CustomPasses(passes, [target]), context)
    check_support([(target, program)])
    build = target.build(program)
    (folder / target.name).mkdir()
    for job in build.jobs:
        job.run(folder / target.name)
    manifest = Manifest(None, target.options.precision, list(map(str, target.options.shapes)), {}, {}, {}, {})
    return quantized.graph, find_engine(build.entry.engine)(folder, manifest, build.entry, 1)


def failures(folder, setup, cases, without=()):
    """Returns the error of each case that is over the setup's limit. `cases(x)` gives nodes by name."""
    x = embedded()
    results = {name: node for name, node in cases(x).items() if setup.lacks.isdisjoint(n.op for n in Graph(node))}
    results["attention"] = attention(x)  # the flexible graphs need a KV cache
    target = open_target(setup, without)
    graph, engine = lower(folder, target, side_by_side(results.values()))
    # The reference is the graph from before `legalize`, so a wrong decomposition shows too.
    hidden, expected = (run_graph(Graph(node), IDS) for node in (graph.find("embedding")[0], graph.output.inputs[0]))
    wide, narrow = target.options.shapes
    windows = [Window(wide, 0, 8), Window(wide, 8, 2), Window(narrow, 10, 1)]
    runs = {}
    if engine.target.stages:
        runs[""] = next(run_stage(engine, engine.target.stages[1], setup.device, [hidden], windows))
    if engine.target.flexible:
        steps = run_whole(engine, [IDS], [(0, 8), (8, 10), (10, 11)], len(IDS))
        runs[" in the flexible graph"] = torch.cat([logits.clone() for _, logits in steps])
    sizes = [node.size for node in results.values()]
    errors = {
        name + where: float(error.max())
        for where, actual in runs.items()
        for name, error in zip(results, (actual - expected).abs().split(sizes, 1), strict=True)
    }
    limits = {"attention": max(setup.limit, setup.attention_limit)}
    return {name: error for name, error in errors.items() if not error <= limits.get(name, setup.limit)}
