"""Writes the tokenizer, chat template and generation settings in the forms that `LLMPipeline` reads."""

from __future__ import annotations

import json
import re
import shutil
from pathlib import Path
from typing import Any

from llmc.bundle.folder import read_json_object
from llmc.errors import UnsupportedError
from llmc.runtime.engines.openvino_import import import_without_telemetry
from llmc.runtime.text import (
    CHAT_TEMPLATE_NAME,
    GENERATION_CONFIG_NAME,
    TOKENIZER_CONFIG_NAME,
    TOKENIZER_NAME,
)
from llmc.targets.stock_text import applied_settings
from llmc.units import MIB

RUNTIME = "LLMPipeline"

_NUMBERED_NAME = re.compile(r"[A-Za-z0-9]+_\d+(\.\d+)?")
# `max_new_tokens` is left out, because the pipeline would then ignore `max_length`.
_APPLIED = (
    *("do_sample", "temperature", "top_k", "top_p", "min_p", "repetition_penalty"),
    *("min_new_tokens", "max_length", "stop_strings", "eos_token_id"),
)


def conversion_memory(vocabulary: int) -> int:
    """Returns the memory to convert a tokenizer. Fitted to BPE vocabularies of 49,152 and 128,000 tokens."""
    return max(165 * MIB, 2900 * vocabulary)


def stop_tokens(text_folder: Path) -> list[int]:
    ids = read_json_object(text_folder / GENERATION_CONFIG_NAME).get("eos_token_id")
    return [ids] if isinstance(ids, int) else ids or []


def write_generation_config(bundle: Path, folder: Path, context: int) -> None:
    """Writes the settings that the pipeline applies, with the context as `max_length`."""
    settings = applied_settings(bundle, RUNTIME, _APPLIED)
    settings["max_length"] = min(settings.get("max_length", context), context)
    if not settings.get("eos_token_id"):
        settings.pop("eos_token_id", None)
    if isinstance(settings.get("stop_strings"), str):
        settings["stop_strings"] = [settings["stop_strings"]]
    (folder / GENERATION_CONFIG_NAME).write_bytes(json.dumps(settings, indent=1, sort_keys=True).encode() + b"\n")


def write_tokenizer(bundle: Path, folder: Path) -> None:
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


def _renumber(model: Any) -> None:
    """Renumbers the nodes from 0. OpenVINO numbers them across the process, which would make equal exports differ."""
    for number, node in enumerate(model.get_ordered_ops()):
        if _NUMBERED_NAME.fullmatch(node.friendly_name):
            node.friendly_name = f"{node.get_type_name()}_{number}"
        for output in node.outputs():
            output.set_names({node.friendly_name if _NUMBERED_NAME.fullmatch(name) else name for name in output.names})
