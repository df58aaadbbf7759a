"""The tokenizer files that MediaTek's runner reads, and the text around a user's message."""

from __future__ import annotations

import json
import logging
import shutil
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from llmc.bundle.folder import read_json_object
from llmc.errors import InputError
from llmc.runtime.text import GENERATION_CONFIG_NAME, ChatOptions, Tokenizer
from llmc.runtime.text.tokenizer import TOKENIZER_CONFIG_NAME, TOKENIZER_NAME

log = logging.getLogger("llmc")

_MARKER = "llmcMessageMarker"
_USER_TURN = {"role": "user", "content": _MARKER}


@dataclass(frozen=True)
class Wrapping:
    """What the chat template puts around one user message, less a start token that encoding adds."""

    before: str = ""
    after: str = ""
    dates: Mapping[str, str] = field(default_factory=dict)  # today as the template writes it, and its strftime pattern


def write_tokenizer(bundle: Path, folder: Path, tokenizer: Tokenizer, vocabulary: int) -> dict[str, int]:
    """Writes the two files, and returns the runner's flags that describe them."""
    described = read_json_object(bundle / TOKENIZER_NAME)
    # The runner looks for the best token among as many logits as its tokenizer has tokens.
    added = [token for token in described.get("added_tokens", []) if token["id"] < vocabulary]
    if len(added) == len(described.get("added_tokens", [])):
        shutil.copyfile(bundle / TOKENIZER_NAME, folder / TOKENIZER_NAME)
    else:
        fitted = json.dumps(described | {"added_tokens": added}, ensure_ascii=False, indent=2)
        (folder / TOKENIZER_NAME).write_text(fitted, "utf-8")

    spellings = {token["id"]: token["content"] for token in added}
    ids = {spelling: token_id for token_id, spelling in spellings.items()}
    end = next((token_id for token_id in _stop_ids(bundle, tokenizer) if token_id in spellings), None)
    if end is None:
        log.warning("The model has no special token that ends a reply, so MediaTek's runner may not stop in time.")
    start = ids.get(tokenizer.special_tokens.get("bos_token"), end)
    chosen = {name: token_id for name, token_id in (("bos_token", start), ("eos_token", end)) if token_id is not None}
    config = {name: spellings[token_id] for name, token_id in chosen.items()}
    (folder / TOKENIZER_CONFIG_NAME).write_text(json.dumps(config, indent=2))
    return {"vocab_size": min(tokenizer.vocab_size, vocabulary), **chosen}


def chat_wrapping(tokenizer: Tokenizer) -> Wrapping:
    if not tokenizer.has_chat_template:
        return Wrapping()
    parts = _rendered(tokenizer, [_USER_TURN], generation_prompt=True)
    if len(parts) != 2:
        log.warning("The chat template does not wrap a lone user message, so run.sh passes its text on unchanged.")
        return Wrapping()
    start = tokenizer.decode(tokenizer.encode(""), special_tokens=True)
    patterns = sorted(tokenizer.template_for(ChatOptions()).date_patterns, key=len, reverse=True)
    return Wrapping(parts[0].removeprefix(start), parts[1], {time.strftime(pattern): pattern for pattern in patterns})


def _stop_ids(bundle: Path, tokenizer: Tokenizer) -> list[int]:
    """Returns the model's stop tokens. The runner knows only one, so the one that ends a chat's reply comes first."""
    listed = read_json_object(bundle / GENERATION_CONFIG_NAME).get("eos_token_id")
    given = [tokenizer.eos_id, *(listed if isinstance(listed, list) else [listed])]
    stops = [token_id for token_id in given if token_id is not None]
    parts = _rendered(tokenizer, [_USER_TURN, _USER_TURN | {"role": "assistant"}], generation_prompt=False)
    after_reply = tokenizer.encode(parts[-1], special_tokens=False) if parts else []
    return [*(token_id for token_id in after_reply if token_id in stops), *stops]


def _rendered(tokenizer: Tokenizer, messages: list[dict[str, str]], generation_prompt: bool) -> list[str]:
    """Returns the text between the messages, or nothing if there is no template or it refuses them."""
    try:
        return tokenizer.render_chat(messages, generation_prompt).split(_MARKER)
    except InputError:
        return []
