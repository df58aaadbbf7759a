import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

import llmc
from llmc.cli.main import main

ARCHIVES = sorted(Path(__file__).parent.glob("releases/*/*.zip"))
# Integer activations round a last-digit difference between processors to a whole step.
TOLERANCE = {"qnn": 0.05, "executorch": 0.02}


@pytest.fixture(scope="module", params=ARCHIVES, ids=lambda path: f"{path.parent.name}-{path.stem}")
def released(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("released") / request.param.stem
    shutil.unpack_archive(request.param, folder)
    return folder, dict(np.load(request.param.with_suffix(".npz")))


def test_every_released_target_has_a_bundle():
    assert len([path for path in ARCHIVES if path.parent.name == "ac87a0c"]) == 6


@pytest.mark.parametrize("graphs", ["default", "static"])
def test_it_gives_the_logits_that_its_release_gave(released, graphs):
    folder, recorded = released
    with llmc.load(folder, static=graphs == "static", threads=1) as session:
        logits = session.logits(recorded["ids"])
    np.testing.assert_allclose(logits, recorded[graphs], atol=TOLERANCE.get(folder.name, 2e-3))


def test_it_generates_after_going_back(released):
    folder, recorded = released
    ids = recorded["ids"].tolist()
    with llmc.load(folder, static=True, threads=1) as session:
        session.logits(ids)
        (piece,) = session.generate(ids[:20], 1, temperature=0, stop_ids=[])
    scores = recorded["static"][19, : session.tokenizer.vocab_size]
    assert scores[piece.id] > scores.max() - 2 * TOLERANCE.get(folder.name, 2e-3)


def test_the_commands_take_it_and_leave_it_unchanged(released):
    folder, _ = released
    before = (folder / "manifest.json").read_bytes()
    for command in (["inspect", "--check"], ["verify", "--files-only"], ["run", "hi", "--max-new-tokens", "2"]):
        result = CliRunner().invoke(main, [command[0], str(folder), *command[1:], "--json"])
        assert result.exit_code == 0, result.output
        assert "error" not in json.loads(result.stdout)
    assert CliRunner().invoke(main, ["inspect", str(folder)]).exit_code == 0
    assert (folder / "manifest.json").read_bytes() == before
