"""Writes a bundle's tokenizer, chat template and generation settings."""

from __future__ import annotations

import json
import logging
import re
from pathlib import Path
from typing import Any

from llmc.bundle.towers import describe_dropped, other_towers
from llmc.compiler.checkpoint.meta_files import PARAMS_NAME
from llmc.errors import InputError
from llmc.exporter.meta_tokenizer import load_meta_tokenizer
from llmc.runtime import generation_fields as fields
from llmc.runtime.sampling import Sampling
from llmc.runtime.text import (
    CHAT_TEMPLATE_NAME,
    GENERATION_CONFIG_NAME,
    NAMED_TEMPLATES_FOLDER,
    TOKENIZER_CONFIG_NAME,
    TOKENIZER_NAME,
)
from llmc.runtime.text.replies.response_template import ResponseTemplate
from llmc.runtime.text.tokenizer import DEFAULT_TEMPLATE

log = logging.getLogger("llmc")

VOCABULARY_PATTERNS = ("tokenizer.json", "*.model", "*.tiktoken", "vocab.json", "vocab.txt", "tekken.json")
# Where a multimodal model's processor keeps its template. A tokenizer does not read these.
_PROCESSOR_FILES = ("chat_template.json", "processor_config.json")
_TEMPLATE_NAME = re.compile(r"\w[\w .+-]{0,99}")

# A Python tokenizer's conversion is kept only if it encodes these texts exactly as the original does.
_PROBES = (
    "Hello, world! It's 12345.",
    " two  spaces\n\n\tand a tab ",
    "naïve café 日本語 🙂",
    "def f(x):\n    return x",
)


def write_text_files(source_folder: Path, config: dict[str, Any], bundle_folder: Path, trust_remote_code: bool) -> None:
    if towers := other_towers(config):
        log.warning("This model is multimodal: %s.", describe_dropped(towers))
    settings = _generation_settings(source_folder, config)
    tokenizer = _write_tokenizer(source_folder, bundle_folder, trust_remote_code)
    if tokenizer is not None:
        _write_templates(tokenizer, source_folder, bundle_folder)
        # A fine-tune often changes the tokenizer's eos_token, and leaves the base model's id in both configs.
        stop_ids = [settings, {"eos_token_id": getattr(tokenizer, "stop_ids", tokenizer.eos_token_id)}]
        settings["eos_token_id"] = _token_ids(stop_ids, "eos_token_id")
    _write_json(bundle_folder / GENERATION_CONFIG_NAME, settings)


def _write_tokenizer(source_folder: Path, bundle_folder: Path, trust_remote_code: bool) -> Any:
    """Returns transformers' tokenizer, or None if the bundle gets none."""
    if not any(any(source_folder.glob(pattern)) for pattern in VOCABULARY_PATTERNS):
        log.warning("The model has no tokenizer files, so its bundle will take token ids and no text.")
        return None
    tokenizer = _load_tokenizer(source_folder, trust_remote_code)
    # Save the tokenizer that transformers built, since it may differ from what tokenizer.json describes.
    backend = getattr(tokenizer, "backend_tokenizer", None) or _convert(tokenizer, source_folder)
    if backend is None:
        log.warning(
            "%s runs only as Python code, so the bundle will take token ids and no text. "
            "Put a tokenizer.json beside the model to change that.",
            type(tokenizer).__name__,
        )
        return None
    backend.no_truncation()
    backend.no_padding()
    backend.save(str(bundle_folder / TOKENIZER_NAME), pretty=False)
    settings = {name: token for name, token in tokenizer.special_tokens_map.items() if isinstance(token, str)}
    extras = {"tokenizer_class": "PreTrainedTokenizerFast", "split_special_tokens": tokenizer.split_special_tokens}
    if (response_template := getattr(tokenizer, "response_template", None)) is not None:
        try:
            ResponseTemplate(response_template)
            extras["response_template"] = response_template
        except InputError as error:
            log.warning("%s Until then, replies are read by the common markers.", error)
    _write_json(bundle_folder / TOKENIZER_CONFIG_NAME, settings | extras)
    return tokenizer


def _write_templates(tokenizer: Any, source_folder: Path, bundle_folder: Path) -> None:
    """Writes every chat template, where transformers would save it."""
    templates = _named_templates(tokenizer.chat_template, source_folder / TOKENIZER_CONFIG_NAME)
    for path in (source_folder / name for name in _PROCESSOR_FILES):
        if DEFAULT_TEMPLATE not in templates and path.is_file():
            templates = _named_templates(_read_json(path).get("chat_template"), path) | templates
    for name, template in templates.items():
        file = CHAT_TEMPLATE_NAME if name == DEFAULT_TEMPLATE else f"{NAMED_TEMPLATES_FOLDER}/{name}.jinja"
        (bundle_folder / file).parent.mkdir(exist_ok=True)
        (bundle_folder / file).write_bytes(template.encode())
    if templates and DEFAULT_TEMPLATE not in templates:
        log.warning(
            "None of the model's chat templates (%s) is the default, so `llmc run` will take raw text. "
            "Save one as %s beside the model to change that.",
            ", ".join(templates),
            CHAT_TEMPLATE_NAME,
        )
    if templates and tokenizer.sanitize_control_tokens:
        log.warning(
            "This model asks that control tokens inside chat messages be read as plain text, which llmc does not do. "
            "Remove them from text that you do not trust."
        )


def _named_templates(given: Any, path: Path) -> dict[str, str]:
    """Returns templates by name, from one template, a mapping, or a list of `name` and `template` entries."""
    if isinstance(given, list) and all(isinstance(entry, dict) for entry in given):
        given = {str(entry.get("name")): entry.get("template") for entry in given}
    templates = given if isinstance(given, dict) else {DEFAULT_TEMPLATE: given}
    for name, template in templates.items():
        is_text = isinstance(template, str | None) and not re.search("[\ud800-\udfff]", template or "")
        if not is_text or not _TEMPLATE_NAME.fullmatch(str(name)):
            raise InputError(
                f"{path}: chat template {name!r:.60} must be text, with a plain name. Correct or remove it."
            )
    return {name: template for name, template in templates.items() if template}


def _generation_settings(source_folder: Path, config: dict[str, Any]) -> dict[str, Any]:
    """Returns the fields that bear on the reply, and warns of those that llmc does not apply."""
    from transformers import GenerationConfig

    path, text_config = source_folder / GENERATION_CONFIG_NAME, config.get("text_config") or {}
    # Older checkpoints keep these settings in config.json.
    given = _read_json(path) if path.is_file() else text_config | {k: v for k, v in config.items() if v is not None}
    sources = [given, config, text_config]
    # A later transformers may read fields that are on none of llmc's lists.
    unknown = GenerationConfig().to_dict().keys() - fields.HONOURED - fields.HARMLESS - fields.WARNED_OF
    kept = fields.HONOURED | fields.WARNED_OF | unknown
    try:
        settings = fields.active_fields({key: value for key, value in given.items() if key in kept})
        Sampling.resolve(settings)
    except InputError as error:
        raise InputError(f"{path if path.is_file() else 'config.json'}: {error} Correct or remove it.") from error
    if ignored := settings.keys() - fields.HONOURED:
        log.warning("%s", fields.describe_ignored(ignored))
    for key in ("bos_token_id", "pad_token_id"):
        if ids := _token_ids(sources, key):
            settings[key] = ids[0]
    settings["eos_token_id"] = _token_ids(sources, "eos_token_id")
    return settings


def _token_ids(sources: list[dict[str, Any]], key: str) -> list[int]:
    """Returns the distinct ids that the sources give for `key`. Each may give one id or a list."""
    found: list[Any] = []
    for source in sources:
        value = source.get(key)
        found += value if isinstance(value, list) else [value]
    return list(dict.fromkeys(token for token in found if type(token) is int and token >= 0))


def _load_tokenizer(folder: Path, trust_remote_code: bool) -> Any:
    from transformers import AutoTokenizer

    described = any((folder / name).is_file() for name in (TOKENIZER_NAME, TOKENIZER_CONFIG_NAME))
    if (folder / PARAMS_NAME).is_file() and (folder / "tokenizer.model").is_file() and not described:
        return load_meta_tokenizer(folder / "tokenizer.model")
    try:
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code, local_files_only=True)
    except Exception as error:  # each file format's parser raises its own kinds
        if "trust_remote_code" in str(error):
            raise InputError(
                f"The tokenizer in {folder} is code that comes with the model. Read it, then pass --trust-remote-code."
            ) from error
        for name in (TOKENIZER_NAME, TOKENIZER_CONFIG_NAME, "special_tokens_map.json", "vocab.json"):
            if (folder / name).is_file():
                _read_json(folder / name)  # names the file at fault, which the parser's own error does not
        raise InputError(
            f"Cannot load the tokenizer in {folder}: {str(error).strip()}\nDownload the tokenizer's files again."
        ) from error


def _convert(tokenizer: Any, folder: Path) -> Any:
    """Converts a Python tokenizer to a `tokenizers` one. Returns None if that fails or encodes differently."""
    from transformers import TokenizersBackend

    try:
        converted = TokenizersBackend.from_pretrained(
            folder, local_files_only=True, add_bos_token=tokenizer.encode("a")[:1] == [tokenizer.bos_token_id]
        )
    except Exception:
        log.debug("The tokenizer has no conversion.", exc_info=True)
        return None
    probes = [*_PROBES, *(f"a{token} b" for token in tokenizer.all_special_tokens)]
    faithful = all(converted.encode(text) == tokenizer.encode(text) for text in probes)
    return converted.backend_tokenizer if faithful else None


def _read_json(path: Path) -> dict[str, Any]:
    try:
        data = json.loads(path.read_bytes())
        if not isinstance(data, dict):
            raise ValueError("it is not an object")
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"Cannot read {path} as JSON: {error}. Correct it, or download it again.") from error
    return data


def _write_json(path: Path, data: dict[str, Any]) -> None:
    path.write_bytes(json.dumps(data, indent=1, sort_keys=True).encode() + b"\n")
