"""What holds for every built-in target, and what an installed one can declare."""

import json
import re
import sys
from importlib import import_module
from pathlib import Path

import cloudpickle
import pytest
from click.testing import CliRunner

import llmc
from llmc.cli.main import main
from llmc.inputs.options import make_options
from llmc.inputs.target_options import Catalog
from llmc.target_names import BUILT_IN_TARGETS
from llmc.targets import find_target
from tests.support.models import tiny_model

PLUGIN = """
from dataclasses import dataclass
from pathlib import Path

import llmc
from llmc.targets.onnx.target import OnnxTarget

seen = []


@dataclass(frozen=True)
class Coarse(llmc.Pass):
    group: int

    def run(self, program, context):
        def quantize(original, node):
            if node.op == "linear" and node.layer is not None:
                grid = llmc.choose_format(node, 4, self.group, context.capabilities)
                return node.with_weights(weight=llmc.RoundedWeight(node.weight, grid))

        return llmc.Program.of(program.graph.rebuild(quantize))


def check_tile(options):
    if options.tile % 16:
        raise llmc.InputError("The tile must be a multiple of 16.")


class Chip(OnnxTarget):
    name = "chip"
    own_options = (
        llmc.Option("tile", "Rows in a tile.", int, default=64, check=check_tile),
        llmc.Option("fast_math", "Round freely.", bool, default=True),
        llmc.Option("mode", "How to run.", choices=("burst", "saver")),
        llmc.Option("table", "A look-up table.", Path),
    )
    own_methods = (llmc.Method("coarse", lambda options, formats: Coarse(options.tile), calibrated=False),)

    def __init__(self, options):
        super().__init__(options)
        seen.append(options)


class Rival(OnnxTarget):
    name = "rival"
    own_options = (llmc.Option("tile", "Something else."),)


class Greedy(OnnxTarget):
    name = "greedy"
    own_options = (llmc.Option("chunks", "Taken."),)
"""


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("model"))


@pytest.fixture
def plugin(tmp_path, monkeypatch):
    (tmp_path / "chips.py").write_text(PLUGIN)
    (tmp_path / "chips-1.dist-info").mkdir()
    (tmp_path / "chips-1.dist-info/METADATA").write_text("Name: chips\nVersion: 1\n")
    entries = "[llmc.targets]\nchip = chips:Chip\nrival = chips:Rival\ngreedy = chips:Greedy\nbroken = absent:Target\n"
    (tmp_path / "chips-1.dist-info/entry_points.txt").write_text(entries)
    monkeypatch.syspath_prepend(tmp_path)
    yield
    sys.modules.pop("chips", None)


def run(*arguments):
    return CliRunner().invoke(main, ["export", *map(str, arguments)])


@pytest.mark.parametrize("name", BUILT_IN_TARGETS)
def test_building_changes_neither_the_target_nor_the_program(name, model, monkeypatch):
    kind, builds = find_target(name), []
    build = kind.build

    def watched(target, program):
        def state():
            keys = [stage.graph.key for stage in program.stages]
            return cloudpickle.dumps(vars(target)), llmc.format_program(program), keys, dict(vars(kind))

        before = state()
        builds.extend([build(target, program), build(target, program)])
        assert state() == before
        return builds[0]

    monkeypatch.setattr(kind, "build", watched)
    precision = "A16W8" if "A16W8" in kind.precisions else kind.precisions[0]
    llmc.export(model, targets=name, precision=precision, shapes="4t32c,1t32c", calibration_tokens=64, dry_run=True)
    assert builds[0].entry == builds[1].entry


@pytest.mark.parametrize("name", BUILT_IN_TARGETS)
def test_a_package_and_its_class_declare_the_same(name):
    (declared,) = (item for item in Catalog().declarations if item.target == name)
    assert (declared.options, declared.methods) == (find_target(name).own_options, find_target(name).own_methods)


def test_the_options_and_the_exporter_name_nothing_of_a_target():
    catalog, root = Catalog(), Path(llmc.__file__).parent
    chips = [soc for name in BUILT_IN_TARGETS for soc in find_target(name).socs if soc != "cuda"]
    names = re.compile(rf"\b({'|'.join([*BUILT_IN_TARGETS, *catalog.options, *catalog.methods, *chips])})\b", re.I)
    files = [*(root / "exporter").glob("*.py"), root / "inputs/options.py", root / "inputs/recipe.py"]
    assert {file.name: found for file in files if (found := names.findall(file.read_text()))} == {}


def test_the_released_options_are_attributes_for_every_target():
    options = make_options(model="m", targets="other", share_weights="no")
    assert (options.weight_format, options.share_weights, options.delegate) == ("int4", False, None)


def test_an_installed_target_takes_its_options_as_flags_keys_and_keywords(plugin, model, tmp_path):
    (tmp_path / "table.bin").write_bytes(b"1")
    (tmp_path / "r.yaml").write_text("targets: chip\nmethod: coarse\ntile: 48\nMode: Burst\ntable: table.bin\n")
    flags = ["--tile=32", "--no-fast-math", "--shapes", "4t32c", "-d", "none", "--no-verify", "--json"]
    result = run(model, "-r", tmp_path / "r.yaml", "-o", tmp_path / "out", *flags)
    assert result.exit_code == 0, result.output
    options = import_module("chips").seen[-1]
    assert (options.tile, options.fast_math, options.mode, options.table) == (
        32,
        False,
        "burst",
        tmp_path / "table.bin",
    )
    recipe = json.loads((tmp_path / "out/manifest.json").read_text())["recipe"]
    assert (recipe["method"], recipe["group_size"], recipe["tile"]) == ("coarse", 32, 32)
    assert recipe["table"]["name"] == "table.bin"

    assert llmc.export(model, targets="chip", tile=16, shapes="4t32c", calibration="none", dry_run=True).method == "rtn"
    options = import_module("chips").seen[-1]
    assert (options.tile, options.fast_math, options.mode) == (16, True, None)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"targets": "chip", "tile": "big"}, "tile: 'big' is not valid"),
        ({"targets": "chip", "tile": 20}, "multiple of 16"),
        ({"targets": "chip", "mode": "eco"}, "mode: .*burst, saver"),
        ({"targets": "chip", "fastmath": True}, "Did you mean 'fast_math'"),
        ({"mode": "burst"}, "mode is for target chip. Add -t chip"),
        ({"targets": "chip,onnx", "method": "coarse"}, "works for chip only, not for onnx"),
        ({"method": "fine"}, "rtn, gptq, nncf, coarse"),
        ({"targets": "chip", "method": "coarse", "precision": "fp16"}, "keeps them as floats"),
        ({"targets": "chip,rival"}, "declares 'tile', which means something else"),
        ({"targets": "greedy"}, "declares 'chunks'"),
        ({"targets": "broken"}, "Cannot load target broken: ModuleNotFoundError"),
    ],
)
def test_a_declared_option_that_is_misused_is_refused(plugin, given, message):
    with pytest.raises(llmc.InputError, match=message):
        make_options(model="m", **given)


def test_help_imports_an_installed_target_only_when_it_is_named(plugin):
    assert "--delegate" in run("--help").output and "chips" not in sys.modules
    assert re.search(r"--tile N +Rows in a tile. \[for: chip", run("-t", "chip", "--help").output)
    assert "--tile" not in run("--help").output
