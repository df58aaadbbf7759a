import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from click.testing import CliRunner

import llmc
from llmc.cli.main import main
from llmc.verification import scoring
from llmc.verification.probe import SAMPLE
from llmc.verification.reference import Reference
from tests.support.models import reference_logits, tiny_model

OPTIONS = {"method": "rtn", "shapes": "16t64c,1t64c", "chunks": 3, "verify": False}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("model"), num_hidden_layers=3, seed=41)


@pytest.fixture(scope="module")
def bundle(model, tmp_path_factory):
    return llmc.export(model, output=tmp_path_factory.mktemp("bundle") / "out", precision="A16W4", **OPTIONS)


def verify(*arguments):
    return CliRunner().invoke(main, ["verify", *map(str, arguments)])


@pytest.mark.parametrize("graphs", ["static", "flexible"])
def test_the_figures_are_those_of_whole_logits(bundle, model, monkeypatch, graphs):
    monkeypatch.setattr(scoring, "_BATCH_TOKENS", 100)
    result = verify(bundle, "--text", SAMPLE, "--windows", 3, "--window", 35, f"--{graphs}", "--json")
    found, session = json.loads(result.stdout), bundle.load()
    windows = torch.tensor(session.tokenizer.encode(SAMPLE.read_text("utf-8"), False)[:105]).view(3, 35)
    p = torch.tensor(np.stack([reference_logits(model, ids) for ids in windows])).log_softmax(-1)
    q = torch.tensor(np.stack([session.logits(ids) for ids in windows])).log_softmax(-1)
    assert (result.exit_code, found["passed"], found["graphs"], found["tokens"]) == (0, True, graphs, 105)
    assert found["kl"] == pytest.approx(float((p.exp() * (p - q)).sum(-1).mean()), rel=1e-3)
    assert found["top1"] == pytest.approx(float((p.argmax(-1) == q.argmax(-1)).float().mean()))
    for name, logits in (("reference_perplexity", p), ("perplexity", q)):
        assert found[name] == pytest.approx(float((-logits[:, :-1].gather(2, windows[:, 1:, None])).mean().exp()), 1e-3)


def test_the_gate_exits_with_3_after_the_figures(bundle):
    result = verify(bundle, "--max-kl", 1e-4, "--json")
    assert (result.exit_code, json.loads(result.stdout)["passed"]) == (3, False)
    assert "over the limit of 0.0001" in result.stderr
    result = verify(bundle, "--max-kl", 5)
    assert result.exit_code == 0
    assert all(label in result.stdout for label in ("KL", "Top-1", "Perplexity", "most enters here"))
    with pytest.raises(llmc.QualityError):
        llmc.verify(bundle, max_kl=1e-4)


@pytest.mark.parametrize("rotate", [False, True])
def test_it_names_the_chunk_where_error_enters(model, tmp_path, rotate):
    overrides = {"layers.1.*": 4}
    out = llmc.export(model, output=tmp_path / "out", precision="FP32", overrides=overrides, rotate=rotate, **OPTIONS)
    found = llmc.verify(out)
    first, second, third = (chunk["error"] for chunk in found["chunks"])
    assert found["error_enters"] == "chunk1"
    assert first < 1e-4
    assert 0.02 < second < 0.4
    assert 0.02 < third < 0.4


def test_another_run_reuses_the_reference(bundle, monkeypatch):
    first = llmc.verify(bundle, windows=2)
    monkeypatch.setattr(Reference, "run", None)
    assert llmc.verify(bundle, windows=2) == first


def test_a_local_source_must_be_named_and_must_match(bundle, model, tmp_path, monkeypatch):
    monkeypatch.setenv("LLMC_CACHE", str(tmp_path / "another machine"))
    result = verify(bundle)
    assert (result.exit_code, "--model" in result.stderr) == (2, True)
    result = verify(bundle, "--model", tiny_model(tmp_path / "tuned", num_hidden_layers=3, seed=1))
    assert (result.exit_code, "model.safetensors has another SHA-256" in result.stderr) == (2, True)
    assert verify(bundle, "--model", shutil.copytree(model, tmp_path / "moved")).exit_code == 0


def test_files_only_needs_no_model_and_no_torch(bundle, tmp_path):
    copy = shutil.copytree(bundle, tmp_path / "copy")
    (copy / "notes.txt").touch()
    script = (
        "import sys; sys.modules['torch'] = sys.modules['transformers'] = None; import llmc.cli.main as m; m.main()"
    )
    command = [sys.executable, "-c", script, "verify", copy, "--files-only", "--json"]
    found = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    assert (found["files"], found["unlisted_files"]) == (len(bundle.manifest.files), ["notes.txt"])
    graph = copy / "onnx" / "model.onnx"
    graph.write_bytes(graph.read_bytes()[::-1])
    result = verify(copy, "--files-only")
    assert (result.exit_code, "model.onnx is damaged" in result.stderr) == (2, True)


def test_a_short_text_is_used_with_a_warning(bundle, tmp_path):
    (tmp_path / "short.txt").write_text("One short line.", "utf-16")
    result = verify(bundle, "--text", tmp_path / "short.txt", "--json")
    assert json.loads(result.stdout)["windows"] == 1
    assert "holds only" in result.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--window", "65"], "cache of 64"),
        (["--windows", "100"], "--text"),
        (["--text", "absent.txt"], "does not exist"),
        (["--text", "empty.txt"], "at least 2"),
        (["--max-kl", "nan"], "must be a number"),
        (["--max-kl", "-1"], "must be a number"),
        (["--files-only", "--max-kl", "1"], "cannot check --max-kl"),
        (["--files-only", "--text", "empty.txt"], "no use for"),
        (["-t", "qnn"], "holds no target"),
        (["--device", "npu"], "no npu device"),
    ],
)
def test_bad_input_gets_one_clear_error(bundle, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty.txt").touch()
    result = verify(bundle, *arguments)
    assert result.exit_code == 2
    assert message in result.stderr
