"""Llama 3's tokenizer from Meta's `tokenizer.model`, which holds only the ordinary tokens' ranks."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any
from unittest.mock import patch

from llmc.errors import InputError

_SPECIAL_COUNT = 256
_NAMED = {0: "begin_of_text", 1: "end_of_text", 4: "finetune_right_pad_id", 6: "start_header_id", 7: "end_header_id"}
_NAMED |= {8: "eom_id", 9: "eot_id", 10: "python_tag"}
_STOPS = ("<|end_of_text|>", "<|eom_id|>", "<|eot_id|>")
_TEMPLATE = (
    "{% macro header(role) %}<|start_header_id|>{{ role }}<|end_header_id|>{{ '\\n\\n' }}{% endmacro %}{{ bos_token }}"
    "{% for turn in messages %}{{ header(turn.role) }}{{ turn.content | trim }}<|eot_id|>{% endfor %}"
    "{% if add_generation_prompt %}{{ header('assistant') }}{% endif %}"
)


def load_meta_tokenizer(path: Path) -> Any:
    """Returns transformers' tokenizer, with the ids that end a reply as its `stop_ids`."""
    from tokenizers.processors import TemplateProcessing
    from transformers import TokenizersBackend
    from transformers.convert_slow_tokenizer import TikTokenConverter

    reserved = (f"reserved_special_token_{number}" for number in range(_SPECIAL_COUNT))
    special = [f"<|{_NAMED.get(index) or next(reserved)}|>" for index in range(_SPECIAL_COUNT)]
    try:
        # tiktoken would cache the file by its path alone, and read the old one after a change.
        with patch.dict(os.environ, TIKTOKEN_CACHE_DIR=""):
            backend = TikTokenConverter(str(path), extra_special_tokens=special).converted()
    except Exception as error:  # a missing package, or any fault in the file
        raise InputError(
            f"Cannot read {path} as Llama 3's tokenizer: {str(error)[:200].rstrip('.')}. "
            "Put the tokenizer.json and tokenizer_config.json of the model's Hugging Face form beside it."
        ) from error
    begin = special[0]
    backend.post_processor = TemplateProcessing(
        single=f"{begin} $A", special_tokens=[(begin, backend.token_to_id(begin))]
    )
    settings = {"bos_token": begin, "eos_token": _STOPS[-1], "chat_template": _TEMPLATE}
    tokenizer: Any = TokenizersBackend(tokenizer_object=backend, **settings)
    tokenizer.stop_ids = [backend.token_to_id(stop) for stop in _STOPS]
    return tokenizer
