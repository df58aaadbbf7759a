import json
import re
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download

from llmc.inputs.calibration_files import Reading, read_records
from llmc.inputs.calibration_text import load_calibration
from llmc.runtime.text import Tokenizer

ROOT = Path(__file__).parents[2]
GENERAL = ROOT / "calibration_data" / "general.jsonl"
HELD_OUT = {ROOT / "llmc/verification/sample.txt": 1024} | {
    ROOT / f"tools/texts/{name}.txt": 2100 for name in ("code", "chat", "maths", "languages")
}


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (folder / name).symlink_to(hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", name))
    template = json.loads((folder / "tokenizer_config.json").read_bytes())["chat_template"]
    (folder / "chat_template.jinja").write_text(template, encoding="utf-8")
    return Tokenizer(folder)


@pytest.fixture(scope="module")
def texts():
    records = [json.loads(line) for line in GENERAL.read_bytes().splitlines()]
    return [record.get("text") or "\n".join(turn["content"] for turn in record["messages"]) for record in records]


def phrases(text):
    words = re.findall(r"[^\W\d]{2,}", text.lower())
    return {tuple(words[start : start + 8]) for start in range(len(words) - 7)}


def test_general_is_large_enough(tokenizer):
    assert sum(map(len, load_calibration("general", tokenizer, preformatter=None, tokens=10**6, window=512))) > 42_000


def test_a_small_part_of_general_is_still_varied(tokenizer):
    sequences = load_calibration("general", tokenizer, preformatter=None, tokens=8192, window=256)
    assert 8000 < sum(map(len, sequences)) <= 8192
    text = "".join(tokenizer.decode(ids, special_tokens=True) for ids in sequences)
    for sign in (
        r"<\|im_start\|>assistant",
        r"\n +return ",
        r"\d = \d",
        r"[^\x00-\u03ff\u2000-\u2bff]{3}",
        r" 1[89]\d\d",
    ):
        assert re.search(sign, text), sign


def test_general_does_not_imitate_wikitext(texts):
    assert not [text for text in texts if re.search(r"@[-,.]@|<unk>|^ ?= .* = ?$|\w , \w+ .* \. ", text, re.MULTILINE)]


def test_no_passage_is_repeated_in_general_or_the_held_out_texts(texts):
    seen = set()
    for text in [*texts, *(path.read_text(encoding="utf-8") for path in HELD_OUT)]:
        assert not seen & phrases(text)
        seen |= phrases(text)


@pytest.mark.parametrize("path", HELD_OUT, ids=lambda path: path.stem)
def test_held_out_texts_are_long_enough(tokenizer, path):
    ids = tokenizer.encode(path.read_text(encoding="utf-8"), special_tokens=False)
    assert len(ids) >= HELD_OUT[path]


def test_reading_the_shipped_set_warns_of_nothing():
    reading = Reading(preformatted=False, chars=10**6, excerpt_chars=10**4)
    assert read_records("general", reading)
    assert reading.warnings == []
