import json

import pytest
from click.testing import CliRunner

from llmc.cli.main import main
from llmc.inputs.recipe import shipped_recipes
from tools.random_checkpoint import CONFIGS, write_config


@pytest.mark.parametrize("recipe", shipped_recipes())
def test_a_dry_run_against_a_config_of_the_model_s_size(tmp_path, recipe):
    (size,) = (name for name in CONFIGS if recipe.startswith(name))
    write_config(tmp_path / "model", CONFIGS[size])
    arguments = ["export", str(tmp_path / "model"), "-r", recipe, "-o", str(tmp_path / "out"), "--dry-run", "--json"]
    result = CliRunner().invoke(main, arguments)
    assert result.exit_code == 0, result.output
    assert "error" not in json.loads(result.stdout)
    assert not (tmp_path / "out").exists()
