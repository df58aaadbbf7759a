"""A stage's further inputs and outputs, in floats and integers, on every target's real engine."""

from dataclasses import replace

import numpy as np
import pytest

import llmc
from llmc.compiler.interpreter import run_outputs, run_program
from llmc.compiler.ir import Graph, Node, Program
from llmc.runtime.stages import StageRunner
from llmc.runtime.windows import Window
from llmc.targets.interface import value_port
from tests.support.models import tiny_model
from tests.support.op_suite import IDS, SETUPS, WIDTH, attention, embedded, lower, op, open_target, weight
from tests.support.programs import fused_program
from tests.support.tracing import export_fp32


class PassOn(llmc.Pass):
    """Computes every top-k of the embedding, and its softmax, in the first stage, and has the second read them."""

    after = "specialize"
    changes_model = True

    def run(self, program, context):
        first, second, *rest = program.stages
        moved = {node.op: node for node in second.graph if node.op in ("top_k", "softmax")}

        def as_input(original, _node):
            attrs = {"shape": original.shape, "dtype": original.dtype, "name": original.op}
            return Node("input", attrs=attrs, range=original.range) if original in moved.values() else None

        parts = (llmc.chain([first.graph, Graph(node)]).output for node in moved.values())
        given = Graph(first.graph.output, dict(zip(moved, parts, strict=True)))
        return Program((replace(first, graph=given), replace(second, graph=second.graph.rebuild(as_input)), *rest))


def routed():
    x = embedded()
    groups = op.reshape(x, 3, 16)
    best, shares = op("top_k", groups, k=2), op("softmax", groups)
    picked = op("gather", shares, best)
    joined = op("concat", op.reshape(picked, 6), op.reshape(attention(x), 32), axis=0)
    outputs = {"picked": picked, "again": picked, "lowest": op.slice(best, 1, 1, 2), "hidden": joined}
    return Graph(Node("linear", (joined,), weights={"weight": weight(WIDTH, joined.size)}), outputs)


# A vendor's runner passes only the hidden state between stages, or has no stages.
OWN_RUNNER = [setup for setup in SETUPS if setup.target in ("onnx", "openvino", "executorch", "qnn")]


@pytest.mark.parametrize("setup", OWN_RUNNER, ids=str)
def test_static_graphs_pass_them_between_stages(setup, tmp_path):
    target = open_target(setup)
    graph, engine = lower(tmp_path, target, routed(), [PassOn()])
    embedding, chunk = (StageRunner(engine, stage, setup.device) for stage in engine.target.stages[:2])
    assert chunk.stage.interface.find("value")[:2] == [value_port("softmax"), value_port("top_k")]
    expected, (wide, narrow) = run_outputs(graph, {"main": IDS}), target.options.shapes
    for window in [Window(wide, 0, 8), Window(wide, 8, 2), Window(narrow, 10, 1)]:
        values = {}
        chunk.run(embedding.run(window.take(IDS.numpy()), window, values), window, values)
        for name in graph.further_outputs:
            actual, wanted = values[value_port(name)][: window.count], expected[name][window.start : window.end]
            assert (actual.dtype.kind, actual.shape) == (wanted.numpy().dtype.kind, wanted.shape)
            limit = 3 * max(setup.limit, setup.attention_limit) if name == "hidden" else setup.limit
            np.testing.assert_allclose(actual, wanted, atol=limit, err_msg=name)


class Route(llmc.Pass):
    """Scales the first norm's result by the largest share of a softmax of the embedding."""

    changes_model = True

    def rewrite(self, node):
        if not node.matches("rms_norm", "layers.0.input_layernorm"):
            return None
        [x] = node.inputs
        return node.beside("mul", node, node.beside("gather", node.beside("softmax", x), node.beside("top_k", x, k=1)))


@pytest.mark.parametrize("target", ["onnx", "openvino"])
def test_a_session_passes_them_in_static_and_flexible_graphs(target, tmp_path):
    model, ids = tiny_model(tmp_path / "model"), list(range(3, 14))
    bundle = export_fp32(model, targets=[target], passes=[Route(), PassOn()])
    expected = run_program(Route().run(fused_program(model), None), ids)
    for static in (True, False):
        np.testing.assert_allclose(llmc.load(bundle, static=static, threads=1).logits(ids), expected, atol=1e-4)


class ReadGain(llmc.Pass):
    def rewrite(self, node):
        if node.matches("silu", "layers.0.*"):
            return node.beside("mul", node, Node("input", attrs={"shape": (1,), "name": "gain"}))
        return None


def test_a_value_that_nothing_would_feed_is_refused_in_the_plan(tmp_path):
    model = tiny_model(tmp_path / "model")
    with pytest.raises(llmc.UnsupportedError, match="chunk0 reads the input gain, and a session feeds only"):
        export_fp32(model, passes=[ReadGain()], dry_run=True)
    with pytest.raises(llmc.UnsupportedError, match="Export with --no-verify"):
        export_fp32(model, passes=[Route(), PassOn()], dry_run=True, verify=True)
