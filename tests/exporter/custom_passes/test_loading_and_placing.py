import json
from dataclasses import dataclass, make_dataclass
from pathlib import Path
from typing import Any

import pytest
import torch

import llmc
from llmc.exporter.custom_passes import CustomPasses
from llmc.inputs.options import make_options

SOURCE = """
from __future__ import annotations
from dataclasses import dataclass
from pathlib import Path
from typing import Literal
from llmc import Pass

@dataclass(frozen=True)
class Scale(Pass):
    factor: float
    layers: tuple[int, ...] = ()
    mode: Literal["up", "down"] = "up"
    table: Path | None = None

    def __post_init__(self):
        if self.factor == 0:
            raise ValueError("0 would erase the model")

class Plain(Pass):
    def __init__(self, count: int = 1):
        self.count = count

def helper(): pass
"""


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    (tmp_path / "mine.py").write_text(SOURCE)
    (tmp_path / "broken.py").write_text("import a_missing_package")
    monkeypatch.chdir(tmp_path)


def custom(*passes):
    return CustomPasses(make_options(model="m", passes=passes).passes)


def step(name, **attributes):
    return make_dataclass(name, [], bases=(llmc.Pass,), namespace=attributes, frozen=True)()


def order(arrange, names):
    return " ".join(item.name for item in arrange([step(name) for name in names.split()]))


def test_options_take_their_annotated_types():
    options = {"factor": 2, "layers": [1, "3"], "table": "t.bin"}
    given = [{"pass": "mine.py:Scale", "options": options}, {"pass": "mine.py:Plain", "options": {"count": "4"}}]
    scale, plain = (item.inner for item in custom(*given).into_shared([]))
    assert (scale.factor, scale.layers, scale.table, plain.count) == (2.0, (1, 3), Path("t.bin"), 4)


def test_a_pass_comes_from_a_module(tmp_path, monkeypatch):
    (tmp_path / "importable_passes.py").write_text(SOURCE)
    monkeypatch.syspath_prepend(tmp_path)
    assert order(custom("importable_passes:Plain").into_shared, "fuse quantize") == "fuse plain quantize"


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ("gone.py:Scale", "no file gone.py"),
        ("gone.away:Scale", "No module named 'gone'. Install its package"),
        ("broken.py:Scale", "a_missing_package'. --debug"),
        ("mine.py:Scael", "Did you mean 'Scale'"),
        ("mine.py:helper", "is not a pass"),
        ("nothing", "No installed package has a pass 'nothing'"),
        ("rotate", "is built in"),
        ("mine.py:Scale", "needs factor"),
        ({"pass": "mine.py:Scale", "options": {"facter": 1}}, "no option 'facter'. Did you mean 'factor'"),
        ({"pass": "mine.py:Scale", "options": {"factor": "big"}}, "Option factor of pass mine.py:Scale cannot be"),
        ({"pass": "mine.py:Scale", "options": {"factor": 1, "mode": "left"}}, "'up' or 'down'"),
        ({"pass": "mine.py:Scale", "options": {"factor": 0}}, "refused its options: 0 would erase"),
        ({"pass": "mine.py:Plain", "before": "quantise"}, "Did you mean 'quantize'"),
        ({"pass": "mine.py:Plain", "after": "plain"}, "circle"),
        ({"pass": step("A"), "options": {"x": 1}}, "to its constructor"),
        (step("A", before="fuse", after="fuse"), "Keep one"),
        (step("Quantize"), "Rename"),
    ],
)
def test_a_bad_pass_is_refused(given, words):
    with pytest.raises(llmc.InputError, match=words):
        custom(given)


def test_a_place_must_name_one_pass():
    with pytest.raises(llmc.InputError, match="several passes have that name"):
        custom(step("A"), step("A"), step("B", after="a"))


def test_passes_go_to_their_places_whether_or_not_the_built_in_one_runs():
    passes = custom(
        step("G", after="b"),
        step("A", before="quantize"),
        step("B"),
        step("C", after="rotate"),
        step("D"),
        {"pass": step("E", after="chunk"), "before": "fuse"},
        step("F", before="merge_linears"),
        step("H", after="chunk"),
        step("I", before="h"),
        step("J", after="specialize"),
    )
    assert order(passes.into_shared, "fuse rotate quantize") == "e fuse b g d rotate c a quantize"
    assert order(passes.into_shared, "fuse quantize") == "e fuse b g d c a quantize"
    assert order(passes.into_target, "own chunk split_head specialize") == "own f chunk i h split_head specialize j"
    assert order(passes.into_target, "assign_cache") == "f i h assign_cache j"


@dataclass(frozen=True)
class Holder(llmc.Pass):
    value: Any


def test_the_description_holds_no_absolute_path(tmp_path):
    file = tmp_path / "mine.py"
    values = [file, str(file), tmp_path, tmp_path / "absent", {str(file): [Holder(file)]}, order, torch.ones(2), "/"]
    described = custom(Holder(values), f"{file}:Plain").describe()
    assert tmp_path.parent.name not in json.dumps(described, allow_nan=False)
    first, second, folder, absent, *_, separator = described[0]["options"]["value"]
    assert first == second
    assert (first["name"], absent, separator) == ("mine.py", {"name": "absent"}, "/")
    assert len(first["sha256"]) == len(folder["sha256"]) == 64
    assert described[1] == {"pass": "plain", "options": {}, "after": "fuse", "changes_model": False}


def test_a_pass_can_say_that_it_changes_the_model():
    described = custom(step("A"), step("B", changes_model=True)).describe()
    assert [item["changes_model"] for item in described] == [False, True]


def test_every_public_name_resolves():
    assert all(getattr(llmc, name) is not None for name in llmc.__all__)
