import pytest
from click.testing import CliRunner

import llmc
from llmc.cli.main import main
from llmc.runtime import draft_model
from tests.support.runtime_bundles import export_tiny, greedy_ids, random_ids


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    return export_tiny(tmp_path_factory.mktemp("large"), shapes="32t64c,1t64c", targets=["native", "onnx"])


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    return export_tiny(tmp_path_factory.mktemp("other"), shapes="8t24c", targets=["native"], seed=1)


@pytest.fixture(autouse=True)
def _always_draft(monkeypatch):
    monkeypatch.setattr(draft_model, "LEAST_CONFIDENCE", 0)  # a random model is never sure


def test_a_models_own_drafts_are_all_kept(large):
    reply = llmc.load(large.path, draft_bundle=large.path).generate(random_ids(9), 15, temperature=0, stop_ids=[])
    assert [piece.id for piece in reply] == large.greedy(random_ids(9), 15)
    assert reply.stats.accepted_tokens == reply.stats.drafted_tokens >= 10


@pytest.mark.parametrize("target", ["native", "onnx"])
def test_wrong_drafts_from_a_shorter_context_change_nothing(large, other, target, caplog):
    session, prompt = llmc.load(large.path, target, draft_bundle=other.path), random_ids(9)
    assert "holds 24 tokens" in caplog.text
    assert greedy_ids(session, prompt, 30) == large.greedy(prompt, 30)
    sampled = [session.generate(prompt, 20, temperature=1, seed=3, draft=draft) for draft in (None, False)]
    assert [piece.id for piece in sampled[0]] == [piece.id for piece in sampled[1]]
    assert sampled[0].stats.drafted_tokens and not sampled[1].stats.drafted_tokens


def test_what_cannot_draft_is_refused(large, other, tmp_path):
    with pytest.raises(llmc.InputError, match="cannot check a draft"):
        llmc.load(large.path, "onnx", static=True, draft_bundle=other.path)
    changed = other.copy(tmp_path)
    changed.replace_file("tokenizer.json", (other.path / "tokenizer.json").read_text().replace('"!"', '"!!"'))
    with pytest.raises(llmc.InputError, match="another vocabulary"):
        llmc.load(large.path, draft_bundle=changed.path)
    command = ["run", str(large.path), "Hi", "--max-new-tokens", "5", "--draft-bundle", str(other.path)]
    assert CliRunner().invoke(main, command).exit_code == 0
    assert "leave --draft-bundle unused" in CliRunner().invoke(main, [*command, "--no-draft"]).output
