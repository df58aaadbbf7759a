import json

import pytest
from click.testing import CliRunner

from llmc.cli.main import main
from llmc.inputs.options import make_options
from llmc.inputs.recipe import shipped_recipes
from llmc.target_names import BUILT_IN_TARGETS


def llmc(*arguments):
    return CliRunner().invoke(main, arguments)


def test_the_list_describes_each_recipe():
    listed = json.loads(llmc("recipes", "--json").stdout)["recipes"]
    assert [recipe["name"] for recipe in listed] == list(shipped_recipes())
    for recipe, line in zip(listed, llmc("recipes").stdout.splitlines(), strict=True):
        assert line.split(maxsplit=1) == [recipe["name"], recipe["description"]]
        assert recipe["description"].startswith(make_options(recipe["name"]).model.split("/")[1])


def test_there_is_a_small_recipe_for_every_target():
    targets = {make_options(name).targets[0] for name in shipped_recipes() if name.startswith("smollm2")}
    assert targets == set(BUILT_IN_TARGETS)


@pytest.mark.parametrize("name", shipped_recipes())
def test_a_printed_recipe_is_a_copy_that_works(tmp_path, name):
    (tmp_path / "mine.yaml").write_text(llmc("recipes", name).stdout)
    assert make_options(tmp_path / "mine.yaml") == make_options(name)


def test_an_unknown_name_gets_the_nearest():
    result = llmc("recipes", "llama3.2-3b")
    assert result.exit_code == 2
    assert "Did you mean 'llama-3.2-3b'" in result.stderr
