import copy
import json
from pathlib import Path

import pytest

from tests.compatibility.surface import describe, losses

RECORDS = sorted(Path(__file__).parent.glob("releases/*/api.json"))


@pytest.mark.parametrize("record", RECORDS, ids=lambda path: path.parent.name)
def test_every_released_name_parameter_flag_and_recipe_key_is_kept(record):
    assert losses(json.loads(record.read_text()), describe()) == []


@pytest.mark.parametrize(
    "damage",
    [
        lambda api: api["recipe_keys"].remove("chunks"),
        lambda api: api["commands"]["llmc export"].pop("--force"),
        lambda api: api["python"].pop("llmc.load"),
        lambda api: api["python"]["llmc.load"]["parameters"].reverse(),
        lambda api: api["python"]["llmc.load"]["parameters"].append("mode KEYWORD_ONLY"),
        lambda api: api["python"]["llmc.Session"]["members"].pop("reset"),
        lambda api: api["python"]["llmc.Target"]["abstract"].append("lower"),
    ],
)
def test_the_comparison_notices_a_break(damage):
    released = json.loads(RECORDS[0].read_text())
    broken = copy.deepcopy(released)
    damage(broken)
    assert len(losses(released, broken)) == 1
