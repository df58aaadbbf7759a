"""Text to token ids and back, from the tokenizer files in a bundle."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tokenizers

from llmc.bundle.folder import read_json_object
from llmc.errors import InputError
from llmc.runtime.text.chat_options import ChatOptions
from llmc.runtime.text.chat_template import ChatTemplate
from llmc.runtime.text.messages import Messages

TOKENIZER_NAME = "tokenizer.json"
TOKENIZER_CONFIG_NAME = "tokenizer_config.json"
CHAT_TEMPLATE_NAME = "chat_template.jinja"
NAMED_TEMPLATES_FOLDER = "additional_chat_templates"
GENERATION_CONFIG_NAME = "generation_config.json"
DEFAULT_TEMPLATE, TOOL_TEMPLATE = "default", "tool_use"

# Truncating a text changes only the tokens near the cut, so a prefix that is over by this margin proves it too long.
_CUT_MARGIN = 1024
_LOOKAHEAD = 256  # characters, enough for any added token
_WHITESPACE = re.compile(r"\s*")

BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
BROKEN = "\N{REPLACEMENT CHARACTER}"
# A byte-level vocabulary spells a visible Latin-1 byte as itself, and numbers the others from U+0100.
_INVISIBLE = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
_BYTE_OF = {chr(0x100 + _INVISIBLE.index(byte) if byte in _INVISIBLE else byte): byte for byte in range(0x100)}


class Tokenizer:
    def __init__(self, folder: str | os.PathLike[str]) -> None:
        folder = Path(folder)
        config = read_json_object(folder / TOKENIZER_CONFIG_NAME)
        files = {file.stem: file for file in sorted((folder / NAMED_TEMPLATES_FOLDER).glob("*.jinja"))}
        files[DEFAULT_TEMPLATE] = folder / CHAT_TEMPLATE_NAME
        try:
            self._backend = tokenizers.Tokenizer.from_file(str(folder / TOKENIZER_NAME))
            self._sources = {name: file.read_bytes().decode() for name, file in files.items() if file.is_file()}
        except Exception as error:  # the tokenizers library raises plain Exception
            raise InputError(f"Cannot read the tokenizer in {folder}: {error}. Export the bundle again.") from error
        self._backend.no_truncation()
        self._backend.no_padding()
        self._backend.encode_special_tokens = bool(config.get("split_special_tokens"))
        self.special_tokens = {
            name: token for name, token in config.items() if name.endswith("_token") and isinstance(token, str)
        }
        self.response_template = config.get("response_template")
        added = self._backend.get_added_tokens_decoder()
        self._special_ids = {token_id for token_id, token in added.items() if token.special}
        self.vocab_size = max(self._backend.get_vocab_size(with_added_tokens=False), max(added, default=0) + 1)
        self._templates: dict[str, ChatTemplate] = {}

    @staticmethod
    def exists(folder: str | os.PathLike[str]) -> bool:
        return (Path(folder) / TOKENIZER_NAME).is_file()

    @property
    def has_chat_template(self) -> bool:
        return DEFAULT_TEMPLATE in self._sources

    @property
    def eos_id(self) -> int | None:
        """Returns the id of the tokenizer's own `eos_token`."""
        token = self.special_tokens.get("eos_token")
        return self._backend.token_to_id(token) if token else None

    def encode(self, text: str, special_tokens: bool = True) -> list[int]:
        """Returns the text's token ids. `special_tokens` adds those that the model expects around it, such as BOS."""
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InputError(f"The text is not valid Unicode at character {error.start}. Give it as UTF-8.") from error
        return self._backend.encode(text, add_special_tokens=special_tokens).ids

    def surely_exceeds(self, text: str, tokens: int) -> bool:
        """Returns whether a prefix of `text` already has more than `tokens` tokens, encoding as little as possible.

        A characters-per-token ratio cannot decide this, since one token may absorb any amount of whitespace.
        """
        enough = tokens + _CUT_MARGIN
        cut = max(2 * enough, 2**14)
        while cut + _LOOKAHEAD < len(text):
            # A token may absorb the whitespace before it, so skip a run at the cut and keep the text after it.
            run = _WHITESPACE.match(text, cut)
            end = run.end() if run else cut
            if len(self.encode(text[:cut] + text[end : end + _LOOKAHEAD], special_tokens=False)) > enough:
                return True
            cut *= 2
        return False

    def encode_prompt(self, text: str) -> list[int]:
        """Encodes raw text, without doubling the BOS token if the text already starts with it."""
        ids = self.encode(text)
        start = self.special_tokens.get("bos_token")
        if start and text.startswith(start) and ids[:2] == [self._backend.token_to_id(start)] * 2:
            return self.encode(text, special_tokens=False)
        return ids

    def decode(self, ids: Sequence[int], special_tokens: bool = False) -> str:
        return self._backend.decode(list(ids), skip_special_tokens=not special_tokens)

    def render_chat(self, messages: Messages, generation_prompt: bool = True, **options: Any) -> str:
        """Returns the text of a conversation. `options` are the fields of `ChatOptions`."""
        chat = ChatOptions(**options)
        return self.template_for(chat).render(messages, generation_prompt, chat)

    def encode_chat(self, messages: Messages, generation_prompt: bool = True, **options: Any) -> list[int]:
        # The template writes the start token itself, if the model wants one.
        return self.encode(self.render_chat(messages, generation_prompt, **options), special_tokens=False)

    def template_for(self, chat: ChatOptions) -> ChatTemplate:
        """Returns the named template. As in transformers, the default is `tool_use` when there are tools."""
        for_tools = chat.tools is not None and TOOL_TEMPLATE in self._sources
        return self._template(chat.template or (TOOL_TEMPLATE if for_tools else DEFAULT_TEMPLATE))

    def vocabulary(self) -> dict[str, int]:
        return self._backend.get_vocab()

    def to_json(self) -> str:
        return self._backend.to_str()

    def token_bytes(self, token_id: int) -> bytes:
        """Returns what a token adds to a text, which may be part of a character."""
        spelling = self._backend.id_to_token(token_id) or ""
        if match := BYTE_TOKEN.fullmatch(spelling):
            return bytes.fromhex(match[1])
        # After another token, SentencePiece decoders keep the space before a word.
        before = self.encode("a", special_tokens=False)
        text = self.decode([*before, token_id], special_tokens=True)[len(self.decode(before, special_tokens=True)) :]
        if BROKEN in text and all(letter in _BYTE_OF for letter in spelling):
            return bytes(_BYTE_OF[letter] for letter in spelling)
        return text.encode()

    def spelling(self, token_id: int) -> str | None:
        """Returns a token's string in the vocabulary, or None for a special or unknown token, which decoding skips."""
        return None if token_id in self._special_ids else self._backend.id_to_token(token_id)

    def _template(self, name: str) -> ChatTemplate:
        if not self._sources:
            raise InputError("This model has no chat template. Give it raw text, or export an instruction-tuned model.")
        if name not in self._sources:
            raise InputError(
                f"This model has no chat template named {name!r}. Choose from {', '.join(self._sources)}, "
                "or give it raw text."
            )
        if name not in self._templates:
            self._templates[name] = ChatTemplate(self._sources[name], self.special_tokens)
        return self._templates[name]
