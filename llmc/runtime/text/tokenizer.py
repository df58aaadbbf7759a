"""Text to token ids and back, from the tokenizer files in a bundle."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import tokenizers

from llmc.bundle.folder import read_json_object
from llmc.errors import InputError

if TYPE_CHECKING:
    from llmc.runtime.text.chat_template import ChatTemplate

TOKENIZER_NAME = "tokenizer.json"
TOKENIZER_CONFIG_NAME = "tokenizer_config.json"
CHAT_TEMPLATE_NAME = "chat_template.jinja"
GENERATION_CONFIG_NAME = "generation_config.json"

Messages = Sequence[Mapping[str, Any]]

_BYTE_TOKEN = re.compile(r"<0x[0-9A-Fa-f]{2}>")


class Tokenizer:
    def __init__(self, folder: str | os.PathLike[str]) -> None:
        folder = Path(folder)
        config = read_json_object(folder / TOKENIZER_CONFIG_NAME)
        template = folder / CHAT_TEMPLATE_NAME
        try:
            self._backend = tokenizers.Tokenizer.from_file(str(folder / TOKENIZER_NAME))
            self._template_source = template.read_bytes().decode() if template.is_file() else None
        except Exception as error:  # the tokenizers library raises plain Exception
            raise InputError(f"Cannot read the tokenizer in {folder}: {error}. Export the bundle again.") from error
        self._backend.no_truncation()
        self._backend.no_padding()
        self._backend.encode_special_tokens = bool(config.get("split_special_tokens"))
        self.special_tokens = {
            name: token for name, token in config.items() if name.endswith("_token") and isinstance(token, str)
        }
        added = self._backend.get_added_tokens_decoder()
        self._special_ids = {token_id for token_id, token in added.items() if token.special}
        self.vocab_size = max(self._backend.get_vocab_size(with_added_tokens=False), max(added, default=0) + 1)

    @staticmethod
    def exists(folder: str | os.PathLike[str]) -> bool:
        return (Path(folder) / TOKENIZER_NAME).is_file()

    @property
    def has_chat_template(self) -> bool:
        return self._template_source is not None

    def encode(self, text: str, special_tokens: bool = True) -> list[int]:
        """`special_tokens` adds what the model expects around raw text, such as a start token."""
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InputError(f"The text is not valid Unicode at character {error.start}. Give it as UTF-8.") from error
        return self._backend.encode(text, add_special_tokens=special_tokens).ids

    def encode_prompt(self, text: str) -> list[int]:
        """Raw text with one start token, even where the text spells it out already."""
        ids = self.encode(text)
        start = self.special_tokens.get("bos_token")
        if start and text.startswith(start) and ids[:2] == [self._backend.token_to_id(start)] * 2:
            return self.encode(text, special_tokens=False)
        return ids

    def decode(self, ids: Sequence[int], special_tokens: bool = False) -> str:
        return self._backend.decode(list(ids), skip_special_tokens=not special_tokens)

    def render_chat(self, messages: Messages, generation_prompt: bool = True) -> str:
        return self._template.render(messages, generation_prompt)

    def encode_chat(self, messages: Messages, generation_prompt: bool = True) -> list[int]:
        # The template writes the start token itself, if the model wants one.
        return self.encode(self.render_chat(messages, generation_prompt), special_tokens=False)

    def spelling(self, token_id: int) -> str | None:
        """A token as the vocabulary spells it, or None for one that decoding leaves out."""
        return None if token_id in self._special_ids else self._backend.id_to_token(token_id)

    @cached_property
    def _template(self) -> ChatTemplate:
        from llmc.runtime.text.chat_template import ChatTemplate  # raw prompts need no Jinja

        if self._template_source is None:
            raise InputError("This model has no chat template. Give it raw text, or export an instruction-tuned model.")
        return ChatTemplate(self._template_source, self.special_tokens)


class Detokenizer:
    """Decodes a token at a time. Its results, joined, equal the decoding of all the tokens at once."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._context: list[int] = []  # the tokens last written, because a decoder treats a first token differently
        self.waiting: list[int] = []  # tokens whose text is not settled yet

    def push(self, token_id: int) -> str:
        spelling = self._tokenizer.spelling(token_id)
        if spelling is None:
            return ""
        self.waiting.append(token_id)
        # A run of byte tokens decodes as a whole: one bad byte at its end changes all of it.
        if _BYTE_TOKEN.fullmatch(spelling):
            return ""
        text = self._tokenizer.decode(self._context + self.waiting)
        return "" if text.endswith("\N{REPLACEMENT CHARACTER}") else self._settle(text)

    def flush(self) -> str:
        return self._settle(self._tokenizer.decode(self._context + self.waiting))

    def _settle(self, text: str) -> str:
        written = len(self._tokenizer.decode(self._context))
        self._context, self.waiting = self.waiting, []
        return text[written:]
