import re

import pytest
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from tools import model_table, tiny_configs
from tools.model_table import DOCUMENT, END, START, Row, format_table, try_type, with_table


def test_a_type_matches_or_is_refused_with_its_reason():
    assert try_type("gpt_neo").outcome == "matches"
    refused = try_type("roberta")
    assert (refused.outcome, "padding" in refused.detail, "docs/" in refused.detail) == ("refused", True, False)


@pytest.mark.parametrize(("window_of", "outcome"), [(lambda *_: 0, "wrong"), (lambda *_: 1 // 0, "crashed")])
def test_a_broken_tracer_shows(monkeypatch, window_of, outcome):
    monkeypatch.setattr("llmc.compiler.trace.attention.window_of", window_of)
    monkeypatch.setattr(model_table, "TARGETS", ("onnx",))
    assert try_type("mistral").outcome == outcome


def test_a_type_whose_closing_check_fails_is_not_listed_as_matching(monkeypatch):
    monkeypatch.setattr("llmc.verification.export_check.TRACE_TOLERANCE", 0)
    monkeypatch.setattr(model_table, "TARGETS", ("onnx",))
    assert try_type("gptj").outcome == "wrong"


def test_a_config_that_stays_huge_is_never_allocated(monkeypatch):
    monkeypatch.setitem(tiny_configs.TWEAKS, "llama", {"intermediate_size": 2**30})
    row = try_type("llama")
    assert row.outcome == "untested" and "parameters" in row.detail


def test_shrinking_keeps_every_kind_of_layer():
    assert set(tiny_configs.tiny_config("gemma3_text").layer_types) == {"sliding_attention", "full_attention"}


def test_the_table_replaces_only_itself():
    table = format_table([Row("a", "refused", "why"), Row("b", "matches"), Row("c", "refused", "why")])
    assert table.endswith("| matches |  | `b` |\n| refused | why | `a`, `c` |")
    assert with_table(f"x\n{START}\nold\n{END}\ny", table) == f"x\n{START}\n{table}\n{END}\ny"


def test_the_documented_table_has_every_type_and_no_fault():
    table = DOCUMENT.read_text(encoding="utf-8").split(START)[1].split(END)[0]
    assert set(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES) <= set(re.findall(r"`([\w-]+)`", table))
    assert not re.search(r"^\| (wrong|crashed)", table, re.MULTILINE)
