import json
import pickle
import zipfile

import numpy as np
import pytest
from click.testing import CliRunner

import llmc
from llmc.cli.main import main
from tests.support.families import family_model
from tests.support.runtime_bundles import export, export_tiny, greedy_ids, random_ids


@pytest.fixture(scope="module")
def windowed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("windowed")
    return export(family_model(folder / "source", "gemma3"), folder, "8t128c,1t128c")


@pytest.fixture
def saved(llama, tmp_path):
    session = llmc.load(llama.path)
    session.prefill(random_ids(20))
    session.save(tmp_path / "saved")
    return tmp_path / "saved"


def test_a_restored_prompt_is_not_computed_again(llama, way, tmp_path):
    prefix, first, second = random_ids(20), llmc.load(llama.path, **way), llmc.load(llama.path, **way)
    first.prefill(prefix)
    first.save(tmp_path / "saved")
    second.logits(random_ids(30, seed=1))
    second.restore(tmp_path / "saved")
    reply = second.generate([*prefix, 1, 2], 6, temperature=0, stop_ids=[])
    assert [piece.id for piece in reply] == llama.greedy([*prefix, 1, 2], 6)
    assert reply.stats.reused_tokens == 20


def test_a_ring_goes_back_to_a_restored_prompt_after_a_long_reply(windowed, way, tmp_path):
    prefix, session = random_ids(40), llmc.load(windowed.path, **way)
    session.prefill(prefix)
    greedy_ids(session, [*prefix, *random_ids(30, seed=1)], 30)
    session.save(tmp_path / "saved")
    session = llmc.load(windowed.path, **way)
    session.restore(tmp_path / "saved")
    reply = session.generate([*prefix, 7], 5, temperature=0, stop_ids=[])
    assert [piece.id for piece in reply] == windowed.greedy([*prefix, 7], 5)
    assert reply.stats.reused_tokens == 40


def test_a_ring_learns_where_prompts_part(windowed, way):
    prefix, session = random_ids(40), llmc.load(windowed.path, **way)
    reused = []
    for seed in (1, 2, 3):
        prompt = [*prefix, *random_ids(50, seed)]
        reply = session.generate(prompt, 3, temperature=0, stop_ids=[])
        assert [piece.id for piece in reply] == windowed.greedy(prompt, 3)
        reused.append(reply.stats.reused_tokens)
    assert reused == [0, 0, 40]


def test_an_empty_session_saves_and_restores(llama, tmp_path):
    session = llmc.load(llama.path)
    session.save(tmp_path / "empty")
    session.prefill([1, 2, 3])
    session.restore(tmp_path / "empty")
    assert session.decoder.cached_prefix([1, 2, 3]) == 0


def test_a_file_from_another_bundle_target_or_kind_of_graph_is_refused(llama, saved, tmp_path):
    other = export_tiny(tmp_path, targets=["onnx"], seed=1)
    cases = {"another bundle": llmc.load(other.path), "the target onnx": llmc.load(llama.path, target="openvino")}
    for cause, session in (cases | {"flexible graphs": llmc.load(llama.path, static=True)}).items():
        session.prefill([1, 2, 3])
        with pytest.raises(llmc.InputError, match=cause):
            session.restore(saved)
        assert session.decoder.cached_prefix([1, 2, 3]) == 3


def test_damage_anywhere_is_refused_or_harmless(llama, saved):
    session, data, prompt = llmc.load(llama.path), saved.read_bytes(), [*random_ids(20), 1]
    expected, refused = session.logits(prompt)[-1:], 0
    for place in np.random.default_rng(0).integers(len(data), size=150):
        saved.write_bytes(data[:place] + bytes([data[place] ^ 0x10]) + data[place + 1 :])
        try:
            session.restore(saved)
        except llmc.InputError:
            refused += 1
        np.testing.assert_allclose(session.decoder.logits(prompt, 1), expected, atol=2e-4)
    assert refused > 120
    for content in (data[: len(data) // 2], b"", b"some notes"):
        saved.write_bytes(content)
        with pytest.raises(llmc.InputError, match="damaged, or is not a saved session"):
            session.restore(saved)


@pytest.mark.parametrize("replacement", [np.array([print], object), np.zeros((1, 2, 19, 16), np.float32)])
def test_a_pickle_or_a_wrong_shape_inside_the_file_is_refused(llama, saved, replacement, monkeypatch):
    with zipfile.ZipFile(saved) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(saved, "w") as archive:
        for name, content in members.items():
            with archive.open(name, "w") as file:
                np.save(file, replacement) if name.endswith("key_1.npy") else file.write(content)
    monkeypatch.delattr(pickle, "load")
    with pytest.raises(llmc.InputError, match=r"damaged.*(allow_pickle|belongs)"):
        llmc.load(llama.path).restore(saved)


def test_a_place_that_cannot_be_written_or_read_is_named(llama, tmp_path):
    session = llmc.load(llama.path)
    for call in (session.save, session.restore):
        with pytest.raises(llmc.InputError, match=r"Cannot (read|write) .*absent"):
            call(tmp_path / "absent" / "file")


def run(bundle, prompt, *flags):
    arguments = ["run", str(bundle), prompt, "--system", "Be brief. " * 4, "--max-new-tokens", "25", "--json", *flags]
    result = CliRunner().invoke(main, arguments)
    return json.loads(result.stdout)


def test_prompt_cache_computes_a_system_prompt_once(windowed, tmp_path):
    flags = ["--prompt-cache", str(tmp_path / "prompt.cache")]
    assert run(windowed.path, "A first question, longer than the ring.", *flags)["stats"]["reused_tokens"] == 0
    cached, fresh = run(windowed.path, "Why?", *flags), run(windowed.path, "Why?")
    assert cached["ids"] == fresh["ids"]
    assert cached["stats"]["reused_tokens"] > 25


def test_prompt_cache_never_overwrites_another_file(windowed, tmp_path):
    notes = tmp_path / "notes.txt"
    notes.write_text("mine")
    assert run(windowed.path, "Why?", "--prompt-cache", str(notes))["exit_code"] == 2
    assert notes.read_text() == "mine"
    assert "Cannot write" in run(windowed.path, "Why?", "--prompt-cache", str(tmp_path / "absent" / "file"))["error"]
