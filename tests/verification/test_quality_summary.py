import pytest

import llmc
from llmc.targets.base import Checking
from llmc.targets.onnx.target import OnnxTarget
from llmc.verification import costs, export_check
from llmc.verification.sample_reply import greedy_by_drafts
from llmc.verification.verdict import verdict
from tests.support.models import tiny_model

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


@pytest.fixture
def export(tmp_path, monkeypatch):
    monkeypatch.setenv("LLMC_CACHE", str(tmp_path / "cache"))
    model = tiny_model(tmp_path / "model")
    options = {"output": tmp_path / "out", "precision": "FP32", "shapes": "16t64c,1t64c", "chunks": 2}
    return lambda **more: llmc.export(model, **options | more)


@pytest.mark.parametrize("way", ["whole", "stages", "interpreter"])
def test_the_sample_is_the_bundle_s_greedy_reply(export, monkeypatch, way):
    monkeypatch.setattr(export_check, "_SAMPLE_SHARE", 1e6)
    with monkeypatch.context() as patch:
        if way != "whole":
            patch.setattr(costs, "_SMALL_MODEL", 0)
            patch.setattr("llmc.runtime.engines.onnx.OnnxEngine.load_flexible", None)
        if way == "interpreter":
            patch.setattr(OnnxTarget, "checking", lambda self: Checking(0.01, max_tokens=8))
        bundle = export()
    sample = bundle.report["verification"]["targets"]["onnx"]["sample"]
    reply = "".join(piece.text for piece in llmc.load(bundle.path).generate(QUESTION, 16, temperature=0))
    assert reply and sample["reply"] == reply
    assert ("interpreter" in sample["by"]) == (way == "interpreter")
    page = (bundle.path / "report.html").read_text("utf-8")
    assert "Sample reply" in page and "Quality is excellent" in page


@pytest.mark.parametrize(("guess", "passes"), [([1, 2, 3, 4, 5], 1), ([1, 2, 9, 3, 4, 5], 2), ([7, 7], 6)])
def test_a_guess_saves_passes_and_never_changes_the_reply(guess, passes):
    calls = []

    def count_up(ids, keep):
        calls.append(ids)
        return [token + 1 for token in ids[-keep:]]

    assert greedy_by_drafts(count_up, [0], guess, 16, {6}, 1e6) == ([1, 2, 3, 4, 5], True)
    assert len(calls) == passes
    assert greedy_by_drafts(count_up, [0], [1, 8], 16, {6}, 0) == ([1, 2], False)


def test_a_cache_too_short_for_the_prompt_gives_no_sample(export):
    assert export(shapes="4t8c").report["verification"]["targets"]["onnx"]["sample"] is None


def test_advice_names_only_what_has_not_been_tried():
    assert verdict(0.07, {"method": "gptq"}, "A8W4")["advice"] == []
    rounded, calibrated = (verdict(0.5, {"method": method}, "A8W4") for method in ("rtn", "gptq"))
    assert rounded["grade"] == "poor" and "--method gptq" in rounded["advice"][0] and "A8W8" in rounded["advice"][-1]
    assert "--method" not in str(calibrated["advice"])
    assert "A16W8" in verdict(0.2, {"method": "rtn"}, "A8W8")["advice"][-1]
