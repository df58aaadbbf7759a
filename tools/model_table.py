"""Exports a tiny model of every causal LM type in the installed transformers, and writes the table in docs/models.md.

    python -m tools.model_table              # every type; rewrites the table
    python -m tools.model_table gptj falcon  # only these; prints their rows

It exits with 1 if any type is wrong or crashes.
"""

from __future__ import annotations

import argparse
import logging
import os
import re
import sys
import tempfile
import warnings
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, models
from transformers import AutoModelForCausalLM
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import llmc
from llmc.errors import QualityError, UnsupportedError
from llmc.runtime.engines.native.library import kernel_sets
from tools.tiny_configs import VOCABULARY, tiny_config

DOCUMENT = Path(__file__).parent.parent / "docs" / "models.md"
START, END = "<!-- table: written by tools/model_table.py -->", "<!-- end of table -->"
TARGETS = ("onnx", "openvino", "native")
SHAPES = ("8t32c", "1t32c")
TOLERANCE = 2e-4  # of the largest logit
MAX_PARAMETERS = 50_000_000


@dataclass(frozen=True)
class Row:
    model_type: str
    outcome: str  # matches, refused, untested, wrong or crashed
    detail: str = ""
    error: float = 0.0


def probe_ids(config: transformers.PreTrainedConfig) -> list[int]:
    """27 tokens: three windows and a part. They include those that a model may treat apart, such as padding."""
    settings = config.to_dict() | config.get_text_config().to_dict()
    special = {value for name, value in settings.items() if re.search("token_(id|index)$", name) and type(value) is int}
    ids = np.random.default_rng(0).integers(VOCABULARY, size=27).tolist()
    for place, token in zip(range(3, 27, 2), sorted({0} | special & set(range(VOCABULARY))), strict=False):
        ids[place] = token
    return ids


@torch.no_grad()
def save_tiny_model(model_type: str, folder: Path) -> tuple[list[int], np.ndarray]:
    """Returns some ids, and the logits that transformers gives for them after loading the files."""
    with torch.device("meta"):
        size = AutoModelForCausalLM.from_config(tiny_config(model_type)).num_parameters()
    if size > MAX_PARAMETERS:
        raise ValueError(f"the shrunk config still has {size:,} parameters")
    torch.manual_seed(0)
    config = tiny_config(model_type)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    parameters = dict(model.named_parameters(remove_duplicate=False))
    for name, tensor in model.state_dict().items():
        if name in parameters and tensor.ndim >= 2 and tensor.is_floating_point():
            tensor.normal_(0, 1 / 8)
        elif tensor.ndim < 2 and tensor.is_floating_point():
            tensor.add_(torch.randn_like(tensor), alpha=0.2 * (float(tensor.abs().mean()) or 1))
        if name.endswith("A_log"):  # a recurrent state must last for many tokens, or a fault in it would not show
            tensor.uniform_(-5, -2)
    model.generation_config = transformers.GenerationConfig()
    model.save_pretrained(folder)
    if model.config.model_type != config.model_type:  # a text tower saves only its own part
        config.save_pretrained(folder)
    words = Tokenizer(models.WordLevel({str(number): number for number in range(VOCABULARY)}, "0"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager").eval()
    ids = probe_ids(model.config)
    logits = model(input_ids=torch.tensor([ids]), use_cache=False).logits[0].numpy()
    if not np.isfinite(logits).all():
        raise ValueError("its logits are not finite")
    return ids, logits


def largest_error(folder: Path, ids: list[int], expected: np.ndarray) -> float:
    """Returns the worst over each target and kernel set, in steps of 8 and of 1. Each export runs its closing check."""
    errors = []
    for shape in SHAPES:
        output = folder.with_name(f"{folder.name}-{shape}")
        llmc.export(folder, output=output, targets=TARGETS, precision="FP32", shapes=shape, chunks=2)
        for target, kernels in ((x, name) for x in TARGETS for name in (kernel_sets() if x == "native" else [""])):
            with patch.dict(os.environ, LLMC_NATIVE_KERNELS=kernels):
                errors.append(np.abs(llmc.load(output, target=target).logits(ids) - expected).max())
    return float(np.max(errors) / np.abs(expected).max())


def try_type(model_type: str) -> Row:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "model")
        try:
            ids, expected = save_tiny_model(model_type, folder)
        except Exception as error:
            return Row(model_type, "untested", _one_line(error))
        try:
            difference = largest_error(folder, ids, expected)
        except QualityError as error:
            return Row(model_type, "wrong", _one_line(error))
        except UnsupportedError as error:
            # A refusal that only passes on a Python exception gives no reason, and counts as a crash.
            return Row(model_type, "crashed" if error.__cause__ else "refused", reason_of(error))
        except Exception as error:
            return Row(model_type, "crashed", _one_line(error))
    if difference <= TOLERANCE:
        return Row(model_type, "matches", error=difference)
    return Row(model_type, "wrong", f"off by {difference:.2g} of the largest logit", difference)


def _one_line(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:160]}"


def reason_of(error: UnsupportedError) -> str:
    """The message without the type, the module and the remedy, so that like reasons share a row."""
    found = re.match(
        r"llmc cannot export this \S+ model: (?:its module \S+|its top level|it) (.*?)\. docs/", str(error)
    )
    return found[1] if found else str(error)


def format_table(rows: list[Row]) -> str:
    groups: dict[tuple[str, str], list[str]] = defaultdict(list)
    for row in rows:
        why = "no tiny model of it runs in transformers" if row.outcome == "untested" else row.detail
        groups[row.outcome, why].append(f"`{row.model_type}`")
    outcomes = ("matches", "refused", "untested", "wrong", "crashed")
    counts = {outcome: sum(row.outcome == outcome for row in rows) for outcome in outcomes}
    worst = max((row.error for row in rows if row.outcome == "matches"), default=0)
    lines = [
        f"Of {len(rows)} types in transformers {transformers.__version__}, {counts['matches']} match, "
        f"{counts['refused']} are refused and {counts['untested']} are untested; {counts['wrong']} are wrong and "
        f"{counts['crashed']} crash.",
        f"The largest error among the matches is {worst:.0e} of the largest logit.",
        "",
        "| result | why | model types |",
        "| --- | --- | --- |",
    ]
    for (outcome, detail), names in sorted(
        groups.items(), key=lambda item: (outcomes.index(item[0][0]), -len(item[1]))
    ):
        lines.append(f"| {outcome} | {detail.replace('|', '/')} | {', '.join(names)} |")
    return "\n".join(lines)


def with_table(document: str, table: str) -> str:
    before, rest = document.split(START)
    return f"{before}{START}\n{table}\n{END}{rest.split(END)[1]}"


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("types", nargs="*", help="model types; all of them if none is given")
    chosen = parser.parse_args(arguments).types
    if unknown := [name for name in chosen if name not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES]:
        parser.error(f"transformers has no causal LM of type {unknown[0]}")
    rows = []
    for model_type in chosen or sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES):
        rows.append(try_type(model_type))
        print(model_type, rows[-1].outcome, rows[-1].detail, file=sys.stderr)
    if chosen:
        print(format_table(rows))
    else:
        DOCUMENT.write_text(with_table(DOCUMENT.read_text(encoding="utf-8"), format_table(rows)), encoding="utf-8")
    return int(any(row.outcome in ("wrong", "crashed") for row in rows))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.getLogger("llmc").setLevel(logging.ERROR)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    sys.exit(main())
