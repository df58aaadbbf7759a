import sys
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pytest
import torch

import llmc
from llmc.compiler.calibration import Calibration
from llmc.exporter.custom_passes.loading import find_pass
from tests.support.models import reference_logits, tiny_model

IDS = list(range(3, 290, 13))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("model"))


@pytest.fixture
def export(model, tmp_path):
    def export(*passes, **options):
        options = {"precision": "FP32", "shapes": "16t64c,1t64c", "verify": False, "force": True} | options
        return llmc.export(model, output=tmp_path / "out", passes=passes, **options)

    return export


@dataclass(frozen=True)
class Mine(llmc.Pass):
    """Edits one node."""

    edit: Callable

    def rewrite(self, node):
        return self.edit(node) if node.matches("linear", "layers.1.*.o_proj") else None


@dataclass(frozen=True)
class Whole(llmc.Pass):
    function: Callable

    def run(self, program, context):
        return self.function(program, context)


class Spoiled(llmc.RoundedWeight):
    def __init__(self, source, spoil):
        super().__init__(source, llmc.Grid(4, 32))
        self.spoil = spoil

    def read_quantized(self, start, stop):
        return self.spoil(*super().read_quantized(start, stop))


def mapped(function):
    return lambda node: node.with_weights(weight=llmc.MappedWeight(function, node.weight))


def spoiled(spoil):
    return lambda node: node.with_weights(weight=Spoiled(node.weight, spoil))


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (lambda node: 1 / 0, "failed.*ZeroDivisionError"),
        (lambda node: node.with_weights(bias=node.weight), "broke the graph.*bias has the wrong size"),
        (lambda node: node.weight, "broke the graph.*not a Node"),
        (mapped(lambda rows: rows.missing), "cannot be read: AttributeError"),
        (mapped(lambda rows: rows[:, :3]), "cannot be read: RuntimeError"),
        (spoiled(lambda integers, scales: (integers * 2, scales)), r"must lie in -8\.\.7"),
        (spoiled(lambda integers, scales: (integers.float(), scales)), "not torch.int8"),
        (spoiled(lambda integers, scales: (integers, scales / 3)), "grid.storable"),
    ],
)
def test_a_fault_names_the_pass_and_the_node(export, tmp_path, edit, words):
    with pytest.raises(llmc.Error, match=f"^Pass mine .*{words}") as caught:
        export(Mine(edit))
    assert "model.layers.1.self_attn.o_proj" in str(caught.value)
    assert not (tmp_path / "out").exists()


def test_a_weight_that_fails_inside_a_later_pass_is_blamed_on_its_own(export):
    with pytest.raises(llmc.Error, match=r"^Pass mine gave .*o_proj.* AttributeError"):
        export(Mine(mapped(lambda rows: rows.missing)), precision="A16W4", calibration_tokens=128)


def test_a_pass_must_return_a_program(export):
    with pytest.raises(llmc.Error, match="Pass whole broke the graph: expected a Program, not NoneType"):
        export(Whole(lambda program, context: None))


def test_an_exact_pass_runs_at_each_place_and_shows_in_the_dump(export, model, tmp_path):
    twice_negated = Mine(lambda node: node.beside("neg", node.beside("neg", node)))
    places = [{"before": "fuse"}, {"after": "quantize"}, {"after": "chunk"}, {"after": "specialize"}]
    export(*({"pass": twice_negated, **place} for place in places), dump_ir=tmp_path / "ir", verify=True)
    np.testing.assert_allclose(llmc.load(tmp_path / "out").logits(IDS), reference_logits(model, IDS), atol=2e-4)
    dumps = sorted((tmp_path / "ir").iterdir())
    counts = [path.read_text().count("= neg(") for path in dumps]
    assert [counts[n] - counts[n - 1] for n, path in enumerate(dumps) if path.stem.endswith("mine")] == [2] * 4
    assert dumps[-1].stem.endswith("onnx-mine")


def test_statistics_are_placeholders_while_planning_then_real_then_cached(export, monkeypatch):
    seen, streams, observe = [], [], Calibration.observe
    monkeypatch.setattr(Calibration, "observe", lambda *given, **named: streams.append(observe(*given, **named)))

    def measure(program, context):
        node = program.find("rms_norm")[1]
        seen.append((context.planning, context.calibration.statistics(program.graph, [node])[node].mean_square))
        return program

    for _ in range(2):
        export(Whole(measure), calibration_tokens=192)
    assert [planning for planning, _ in seen] == [True, False] * 2
    assert torch.equal(seen[0][1], torch.ones(64))
    assert seen[1][1].std() > 0.1
    assert torch.equal(seen[1][1], seen[3][1])
    assert len(streams) == 1
    with pytest.raises(llmc.InputError, match="Pass whole needs calibration text"):
        export(Whole(measure), calibration="none", dry_run=True)


EDITED = """
import llmc

def factor():
    return 0.5

class Halve(llmc.Pass):
    changes_model = True

    def rewrite(self, node):
        if node.matches("linear", "o_proj"):
            return node.with_weights(weight=llmc.MappedWeight(lambda rows: rows * factor(), node.weight))
"""


def test_editing_a_pass_invalidates_the_calibration_after_it(export, tmp_path, monkeypatch):
    def run(source, cache="cache"):
        monkeypatch.setenv("LLMC_CACHE", str(tmp_path / cache))
        (tmp_path / "halve.py").write_text(source)
        files = export(f"{tmp_path}/halve.py:Halve", precision="A16W4", calibration_tokens=128).manifest.files
        return files, len(list((tmp_path / cache / "entries").glob("*/*")))

    first = run(EDITED)
    assert first[1] > 0
    assert run(EDITED) == first
    edited = run(EDITED.replace("0.5", "0.7"))[0]
    assert edited != first[0]
    assert edited == run(EDITED.replace("0.5", "0.7"), "fresh cache")[0]


QUANTIZER = """
import llmc, pass_helpers

class Mine(llmc.RoundedWeight):
    def read_quantized(self, start, stop):
        return pass_helpers.adjust(super().read_quantized(start, stop + 0))

class Keys(llmc.Pass):
    def run(self, source):
        return Mine(source, llmc.Grid(4, 32)).key, llmc.MappedWeight(lambda x: pass_helpers.adjust(x), source).key
"""


def test_a_weights_key_follows_its_class_and_the_helpers_that_it_calls(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def keys(folder, source=QUANTIZER, helper="x"):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "keys.py").write_text(source)
        (tmp_path / folder / "pass_helpers.py").write_text(f"def adjust(x): return {helper}")
        try:
            return find_pass(f"{tmp_path / folder}/keys.py:Keys")().run(llmc.ArrayWeight(torch.ones(2, 32)))
        finally:
            del sys.modules["pass_helpers"]

    first = keys("a")
    assert keys("moved") == first
    assert keys("b", source=QUANTIZER.replace("+ 0", "- 0"))[0] != first[0]
    assert set(keys("c", helper="-x")).isdisjoint(first)


def test_a_function_may_capture_a_node_of_a_deep_graph():
    def key(depth):
        node = llmc.Node("input", attrs={"shape": (4,)})
        for _ in range(depth):
            node = llmc.Node("add", (node, node))
        return llmc.MappedWeight(lambda rows: rows * node.size, llmc.ArrayWeight(torch.ones(2))).key

    assert key(500) == key(500) != key(501)
