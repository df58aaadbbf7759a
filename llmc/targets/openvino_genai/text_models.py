"""Writes the tokenizer, chat template and generation settings in the forms that `LLMPipeline` reads."""

from __future__ import annotations

import json
import logging
import re
import shutil
from pathlib import Path
from typing import Any

from llmc.errors import UnsupportedError
from llmc.runtime.bundle import read_json_object
from llmc.runtime.engines.openvino_import import import_without_telemetry
from llmc.runtime.text import (
    CHAT_TEMPLATE_NAME,
    GENERATION_CONFIG_NAME,
    TOKENIZER_CONFIG_NAME,
    TOKENIZER_NAME,
    Tokenizer,
)

log = logging.getLogger("llmc")

_PROBES = ("Hello, world! It's 12345.", "a  b\n\n\tand a tab", "naïve café 日本語 🙂", "def f(x):\n    return x")
_NUMBERED_NAME = re.compile(r"[A-Za-z0-9]+_\d+")


def write_generation_config(bundle: Path, folder: Path, context: int) -> None:
    """`max_length` keeps the pipeline inside the position tables."""
    settings = read_json_object(bundle / GENERATION_CONFIG_NAME) | {"max_length": context}
    if not settings.get("eos_token_id"):
        settings.pop("eos_token_id", None)
    if isinstance(settings.get("stop_strings"), str):
        settings["stop_strings"] = [settings["stop_strings"]]
    (folder / GENERATION_CONFIG_NAME).write_bytes(json.dumps(settings, indent=1, sort_keys=True).encode() + b"\n")


def write_tokenizer(bundle: Path, folder: Path) -> None:
    if not Tokenizer.exists(bundle):
        return
    from transformers import PreTrainedTokenizerFast

    openvino, converter = map(import_without_telemetry, ("openvino", "openvino_tokenizers"))
    settings = read_json_object(bundle / TOKENIZER_CONFIG_NAME)
    del settings["tokenizer_class"]
    source = PreTrainedTokenizerFast(tokenizer_file=str(bundle / TOKENIZER_NAME), **settings)
    shutil.copyfile(bundle / TOKENIZER_CONFIG_NAME, folder / TOKENIZER_CONFIG_NAME)
    if (bundle / CHAT_TEMPLATE_NAME).is_file():
        source.chat_template = (bundle / CHAT_TEMPLATE_NAME).read_bytes().decode()
        shutil.copyfile(bundle / CHAT_TEMPLATE_NAME, folder / CHAT_TEMPLATE_NAME)
    try:
        encoder, decoder = converter.convert_tokenizer(source, with_detokenizer=True)
    except Exception as error:  # the converter raises whatever its parser meets
        raise UnsupportedError(
            f"openvino-tokenizers cannot convert this model's tokenizer: {error}\n"
            "Use -t openvino, which runs the tokenizer as it is."
        ) from error
    for name, model in (("openvino_tokenizer.xml", encoder), ("openvino_detokenizer.xml", decoder)):
        _renumber(model)
        openvino.save_model(model, folder / name, compress_to_fp16=False)
    _compare(source, openvino.Core().compile_model(encoder, "CPU", {"INFERENCE_NUM_THREADS": 1}))


def _renumber(model: Any) -> None:
    """OpenVINO names nodes from a counter of the whole process, which would make equal exports differ."""
    for number, node in enumerate(model.get_ordered_ops()):
        if _NUMBERED_NAME.fullmatch(node.friendly_name):
            node.friendly_name = f"{node.get_type_name()}_{number}"
        for output in node.outputs():
            output.set_names({node.friendly_name if _NUMBERED_NAME.fullmatch(name) else name for name in output.names})


def _compare(source: Any, encoder: Any) -> None:
    """The conversion rewrites regular expressions and normalizers, and not always faithfully."""
    for text in (*_PROBES, *(f"a{token}b" for token in source.all_special_tokens)):
        if encoder([text])["input_ids"][0].tolist() != source.encode(text):
            log.warning(
                "OpenVINO's form of the tokenizer splits %r differently from the original, so LLMPipeline may answer "
                "worse than `llmc run`. Give it token ids from the original tokenizer to avoid that.",
                text,
            )
            return
