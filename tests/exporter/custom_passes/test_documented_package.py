"""Builds a package out of the code in docs/passes.md, installs it with pip, and uses it."""

import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from transformers import AutoModelForCausalLM

import llmc
from llmc.cli.main import main
from llmc.compiler.ir import OPS
from tests.support.models import tiny_model

PAGE = (Path(__file__).parents[3] / "docs" / "passes.md").read_text()


def run(*arguments):
    return CliRunner().invoke(main, [str(argument) for argument in arguments])


@pytest.fixture(scope="module")
def package(tmp_path_factory):
    folder, site = tmp_path_factory.mktemp("package"), tmp_path_factory.mktemp("site")
    for name, text in re.findall(r"```\w+\n# (\S+)\n(.*?)```", PAGE, re.DOTALL):
        (folder / name).write_text(text)
    offline = ["--no-index", "--no-deps", "--no-build-isolation", "--no-cache-dir", "--disable-pip-version-check"]
    subprocess.run([sys.executable, "-m", "pip", "install", "-q", *offline, "--target", site, folder], check=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(site)
        yield folder


def test_its_pass_and_target_run_from_a_recipe(package, tmp_path):
    folder, out = tiny_model(tmp_path / "model"), tmp_path / "out"
    result = run("export", folder, "-r", package / "recipe.yaml", "-o", out, "--shapes", "16t64c,1t64c")
    assert result.exit_code == 0, result.stderr

    model = AutoModelForCausalLM.from_pretrained(folder).requires_grad_(False)
    for layer in model.model.layers:
        matrix = layer.mlp.down_proj.weight
        limit = matrix.std(1, keepdim=True)
        matrix.clamp_(-limit, limit)
    ids = list(range(20))
    expected = model(torch.tensor([ids])).logits[0]
    np.testing.assert_allclose(llmc.load(out, target="onnx").logits(ids), expected, atol=2e-4)
    assert any(np.array_equal(array, matrix) for array in np.load(out / "arrays" / "chunk0.npz").values())
    options = {"modules": "down_proj", "deviations": 1.0}
    recorded = {"pass": "clamp", "options": options, "after": "fuse", "changes_model": True}
    assert llmc.Bundle.open(out).manifest.recipe["passes"] == [recorded]


def test_its_pass_is_listed(package):
    listed = {item["name"]: item for item in json.loads(run("passes", "--json").stdout)["passes"]}
    assert [listed[name]["kind"] for name in ("fuse", "chunk", "clamp")] == ["shared", "target", "installed"]
    assert re.search(r"\n  clamp +Clamps each row", run("passes").stdout)
    assert "deviations: float, default 4.0" in run("passes", "clamp").stdout
    for command in (["passes", "clam"], ["export", "model", "--pass", "clam"]):
        result = run(*command)
        assert (result.exit_code, "Did you mean 'clamp'" in result.stderr) == (2, True)


def test_an_installed_pass_that_cannot_load_does_not_hide_the_others(package, monkeypatch):
    monkeypatch.setitem(sys.modules, "tame", None)
    result = run("passes")
    assert result.exit_code == 0
    assert "fuse" in result.stdout
    assert "Cannot load pass clamp" in result.stdout


def test_the_op_table_matches_the_ir():
    documented = {}
    for row in PAGE.split("### Ops")[1].split("###")[0].splitlines():
        if row.startswith("| `"):
            names, inputs, attrs, weights = (re.findall(r"\w+", cell) for cell in row.split("|")[1:5])
            documented |= dict.fromkeys(names, (inputs, attrs, weights))
    assert documented == {
        name: (["any" if op.arity is None else str(op.arity)], list(op.attrs), [*op.weights, *op.optional_weights])
        for name, op in OPS.items()
    }


def test_the_page_names_only_what_llmc_exports():
    assert set(re.findall(r"\bllmc\.(\w+)", PAGE)) - {"passes", "targets", "engines"} <= set(llmc.__all__)
