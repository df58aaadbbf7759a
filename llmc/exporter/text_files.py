"""Writes a bundle's tokenizer, chat template and generation settings."""

from __future__ import annotations

import json
import logging
from pathlib import Path
from typing import Any

from llmc.errors import InputError
from llmc.runtime.sampling import Sampling
from llmc.runtime.text import CHAT_TEMPLATE_NAME, GENERATION_CONFIG_NAME, TOKENIZER_CONFIG_NAME, TOKENIZER_NAME

log = logging.getLogger("llmc")

VOCABULARY_PATTERNS = ("tokenizer.json", "*.model", "*.tiktoken", "vocab.json", "vocab.txt", "tekken.json")
SAMPLING_KEYS = ("do_sample", "temperature", "top_k", "top_p", "min_p", "repetition_penalty", "stop_strings")

# A tokenizer that is written in Python is kept only if its conversion encodes these as it does.
_PROBES = (
    "Hello, world! It's 12345.",
    " two  spaces\n\n\tand a tab ",
    "naïve café 日本語 🙂",
    "def f(x):\n    return x",
)


def write_text_files(source_folder: Path, config: dict[str, Any], bundle_folder: Path, trust_remote_code: bool) -> None:
    _write_json(bundle_folder / GENERATION_CONFIG_NAME, _generation_settings(source_folder, config))
    if not any(any(source_folder.glob(pattern)) for pattern in VOCABULARY_PATTERNS):
        log.warning("The model has no tokenizer files, so its bundle will take token ids and no text.")
        return
    tokenizer = _load_tokenizer(source_folder, trust_remote_code)
    # transformers may rebuild the pipeline that tokenizer.json describes, so what it built is what is saved.
    backend = getattr(tokenizer, "backend_tokenizer", None) or _convert(tokenizer, source_folder)
    if backend is None:
        log.warning(
            "%s runs only as Python code, so the bundle will take token ids and no text. "
            "Put a tokenizer.json beside the model to change that.",
            type(tokenizer).__name__,
        )
        return
    backend.no_truncation()
    backend.no_padding()
    backend.save(str(bundle_folder / TOKENIZER_NAME), pretty=False)
    settings = {name: token for name, token in tokenizer.special_tokens_map.items() if isinstance(token, str)}
    extras = {"tokenizer_class": "PreTrainedTokenizerFast", "split_special_tokens": tokenizer.split_special_tokens}
    _write_json(bundle_folder / TOKENIZER_CONFIG_NAME, settings | extras)
    template = tokenizer.chat_template
    if isinstance(template, dict):
        template = template.get("default")
    if template:
        (bundle_folder / CHAT_TEMPLATE_NAME).write_bytes(template.encode())
    if template and tokenizer.sanitize_control_tokens:
        log.warning(
            "This model asks that control tokens inside chat messages be read as plain text, which llmc does not do. "
            "Remove them from text that you do not trust."
        )


def _generation_settings(source_folder: Path, config: dict[str, Any]) -> dict[str, Any]:
    path = source_folder / GENERATION_CONFIG_NAME
    # Older checkpoints keep these settings in config.json.
    given = _read_json(path) if path.is_file() else config
    sources = [given, config, config.get("text_config") or {}]
    settings = {key: given[key] for key in SAMPLING_KEYS if given.get(key) is not None}
    try:
        Sampling.resolve(settings)
    except InputError as error:
        raise InputError(f"{path if path.is_file() else 'config.json'}: {error} Correct or remove it.") from error
    for key in ("bos_token_id", "pad_token_id"):
        if ids := _token_ids(sources, key):
            settings[key] = ids[0]
    settings["eos_token_id"] = _token_ids(sources, "eos_token_id")
    return settings


def _token_ids(sources: list[dict[str, Any]], key: str) -> list[int]:
    """Every id that any source gives for `key`, as one id or as a list."""
    found: list[Any] = []
    for source in sources:
        value = source.get(key)
        found += value if isinstance(value, list) else [value]
    return list(dict.fromkeys(token for token in found if type(token) is int and token >= 0))


def _load_tokenizer(folder: Path, trust_remote_code: bool) -> Any:
    from transformers import AutoTokenizer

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
    """The `tokenizers` form of a tokenizer that is written in Python, or None if there is no faithful one."""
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
