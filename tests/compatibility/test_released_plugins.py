"""A target and an engine written from the release's docs alone. They must not be edited to follow llmc."""

import math
import pickle
from functools import partial

import numpy as np
import pytest
import torch

import llmc
from tests.support.families import ATTENTION_VARIANTS, SHARED_CACHE
from tests.support.models import reference_greedy, reference_logits, tiny_model
from tests.support.runtime_bundles import greedy_ids, random_ids


class PlainTarget(llmc.Target):
    name = "plain"
    precisions = (llmc.Precision.FP32,)

    def capabilities(self):
        return llmc.Capabilities()

    def build(self, program):
        stages, jobs = [], []
        for stage in program.stages:
            file = f"{stage.name}.graph"
            graphs = [llmc.GraphFile(shape.tokens, shape.cache, self.path(file)) for shape in stage.shapes]
            stages.append(llmc.stage_entry(stage, graphs))
            jobs.append(llmc.Job(stage.name, partial(write, stage.graph, file), makes=(file,), size=stage.weight_bytes))
        return llmc.Build(llmc.TargetEntry("plain", "float32", "returned", stages), jobs)


def write(graph, file, folder):
    def held(node):
        return node.with_weights(**{role: llmc.ArrayWeight(weight.read()) for role, weight in node.weights.items()})

    (folder / file).write_bytes(pickle.dumps(graph.rewrite(held)))


class PlainEngine(llmc.Engine):
    def devices(self):
        return {"cpu": "torch"}

    def load(self, graph, device):
        stage = next(stage for stage in self.target.stages if graph in stage.graphs)
        return PlainGraph(pickle.loads((self.folder / graph.file).read_bytes()), stage, graph.tokens, graph.cache)


class PlainGraph:
    def __init__(self, graph, stage, tokens, cache):
        self.graph, self.output = graph, "logits" if stage.role == "head" else "hidden"
        floats, integers = np.dtype(np.float32), np.dtype(np.int64)
        self.input = "hidden" if graph.input.shape else "ids"
        self.inputs = {self.input: llmc.Port((tokens, *graph.input.shape), floats if graph.input.shape else integers)}
        self.inputs["positions"] = llmc.Port((tokens,), integers)
        for slot, node in zip(stage.caches, graph.find("attention"), strict=True):
            self.inputs[mask_name(slot.window)] = llmc.Port((tokens, cache + tokens), floats)
            for part, source in zip(("key", "value"), node.inputs[1:], strict=True):
                self.inputs[f"past_{part}_{slot.index}"] = llmc.Port(
                    (1, source.shape[0], cache, source.shape[1]), floats
                )

    def run(self, feed):
        feed = {name: torch.from_numpy(array) for name, array in feed.items()}
        values, outputs = {self.graph.input: feed[self.input]}, {}

        def at_positions(node):
            if node.op in ("rope", "position"):
                rows = {role: llmc.ArrayWeight(table.read()[feed["positions"]]) for role, table in node.weights.items()}
                return node.with_weights(**rows)
            return None

        def observe(node, value):
            if node.op == "attention":
                value = attend(node, *(values[item] for item in node.inputs), feed, outputs)
            values[node] = value
            return value

        result = llmc.run_graph(self.graph.rewrite(at_positions), feed[self.input], observe=observe)
        return {name: value.numpy() for name, value in (outputs | {self.output: result}).items()}


def mask_name(window):
    return f"mask_{window}" if window else "mask"


def attend(node, query, key, value, feed, outputs):
    joined = []
    for part, new in (("key", key), ("value", value)):
        name = f"{part}_{node.attrs['slot']}"
        outputs[f"new_{name}"] = new.transpose(0, 1)[None]
        whole = torch.cat([feed[f"past_{name}"], outputs[f"new_{name}"]], 2)[0]
        joined.append(whole.repeat_interleave(query.shape[1] // len(whole), 0))
    scores = query.transpose(0, 1) @ joined[0].mT * node.attrs["scale"]
    shares = scores.masked_fill(feed[mask_name(node.attrs["window"])] == 0, -math.inf).softmax(-1)
    return (shares @ joined[1]).transpose(0, 1)


@pytest.fixture(autouse=True)
def _installed(tmp_path, monkeypatch):
    package = tmp_path / "plain-1.0.dist-info"
    package.mkdir()
    (package / "METADATA").write_text("Name: plain\nVersion: 1.0\n")
    (package / "entry_points.txt").write_text(
        f"[llmc.targets]\nplain = {__name__}:PlainTarget\n[llmc.engines]\nplain = {__name__}:PlainEngine\n"
    )
    monkeypatch.syspath_prepend(tmp_path)


def test_they_export_verify_and_run_a_model_with_windows_and_shared_keys(tmp_path):
    source, ids = tiny_model(tmp_path / "source", **SHARED_CACHE), random_ids(37)
    bundle = llmc.export(
        source, output=tmp_path / "out", targets="plain", precision="FP32", shapes="8t40c,1t40c", chunks=2
    )
    assert bundle.report["verification"]["targets"]["plain"]["ran"]
    session = bundle.load()
    np.testing.assert_allclose(session.logits(ids), reference_logits(source, ids), atol=3e-4)
    assert greedy_ids(session, ids[:9], 5) == reference_greedy(source, ids[:9], 5, stop_ids=())


@pytest.mark.parametrize("model", ATTENTION_VARIANTS)
def test_the_target_is_never_given_attention_that_it_would_get_wrong(tmp_path, model):
    source = tiny_model(tmp_path / "source", **ATTENTION_VARIANTS[model])
    with pytest.raises(llmc.UnsupportedError, match="plain"):
        llmc.export(source, targets="plain", precision="FP32", shapes="8t40c", dry_run=True)
