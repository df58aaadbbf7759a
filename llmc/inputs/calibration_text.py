"""Turns a calibration file into sequences of token ids."""

import logging
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from llmc.errors import Error, InputError
from llmc.inputs.calibration_files import Reading, from_word_start, read_records
from llmc.inputs.calibration_records import Chat, Prompt, Record, Text
from llmc.inputs.preformatter import Preformatter, load_preformatter
from llmc.inputs.sampling import spread_groups

log = logging.getLogger("llmc")

# Well above any tokenizer's average, so that reading this many characters per wanted token is enough.
_CHARS_PER_TOKEN = 16
# A tokenizer's working memory is over a hundred times its input.
_CHARS_PER_CALL = 100_000
_MOST_WARNINGS = 8


class Tokenizer(Protocol):
    @property
    def has_chat_template(self) -> bool: ...

    def encode(self, text: str, special_tokens: bool) -> list[int]: ...

    def encode_chat(self, messages: list[dict[str, str]], generation_prompt: bool = True) -> list[int]: ...


@dataclass(frozen=True)
class Sample:
    sequences: list[list[int]]
    is_whole_text: bool
    """False if the limit on tokens left some of the text out."""


def check_calibration(source: str, preformatter: Path | None) -> None:
    """Raise InputError now for a file that `load_calibration` would refuse later. Needs no tokenizer."""
    if preformatter:
        load_preformatter(preformatter)
    read_records(source, Reading(bool(preformatter), chars=1 << 19, excerpt_chars=1 << 13, quick=True))


def load_calibration(
    source: str, tokenizer: Tokenizer, *, preformatter: Path | None, tokens: int, window: int
) -> list[list[int]]:
    """Return sequences of at most `window` ids and at most `tokens` in all, from a file, a folder or a shipped set.

    They are ordered so that any prefix of the list is itself an even sample of the file.
    """
    return sample_calibration(source, tokenizer, preformatter=preformatter, tokens=tokens, window=window).sequences


def sample_calibration(
    source: str, tokenizer: Tokenizer, *, preformatter: Path | None, tokens: int, window: int
) -> Sample:
    """Return what `load_calibration` does, and whether that is all of the text."""
    window = min(window, tokens)
    if window < 2:
        raise InputError("Calibration needs a window, and a total, of at least 2 tokens.")
    template = load_preformatter(preformatter) if preformatter else None
    reading = Reading(bool(template), _CHARS_PER_TOKEN * tokens, _CHARS_PER_TOKEN * window)
    found = read_records(source, reading)
    if template and not any(isinstance(record, Prompt) for record in found):
        log.warning("%s holds no prompts, so the preformatter %s is not used.", source, preformatter)
    if template and template.unusable_input_form and any(isinstance(item, Prompt) and item.input for item in found):
        log.warning('%s: "prompt_input" is not used, because it must hold {instruction} and {input}.', preformatter)
    _show(reading.warnings)
    if ".txt" in Path(source.lower()).suffixes:
        log.info("Reading %s as %s.", source, "running text" if isinstance(found[0], Text) else "a prompt a line")
    records = _thinned(found, reading.chars, reading.excerpt_chars)

    encoder = _Encoder(tokenizer, template, window)
    full_windows, leftover = encoder.pack([record for record in records if isinstance(record, Text)])
    prompts = [ids for record in records if isinstance(record, Prompt) for ids in encoder.cut(encoder.prompt(record))]
    chats = [ids for record in records if isinstance(record, Chat) for ids in encoder.cut(encoder.chat(record))]
    offered = spread_groups([full_windows, prompts, chats]) + leftover
    chosen = []
    for ids in offered:
        if len(ids) <= tokens:
            chosen.append(ids)
            tokens -= len(ids)
    if not chosen:
        raise InputError(f"{source}: the model's tokenizer finds no tokens in it. Use another calibration file.")
    return Sample(chosen, is_whole_text=records is found and len(chosen) == len(offered))


def _show(warnings: list[str]) -> None:
    distinct = list(dict.fromkeys(warnings))
    # The last warning, about unused keys, covers all the files of a folder, so it is always shown.
    hidden = distinct[_MOST_WARNINGS:-1]
    for warning in distinct[:_MOST_WARNINGS] + distinct[_MOST_WARNINGS:][-1:]:
        log.warning("%s", warning)
    if hidden:
        log.warning("There are %d more warnings about calibration files. --verbose shows them.", len(hidden))
        log.debug("%s", "\n".join(hidden))


def _thinned(records: list[Record], chars: int, excerpt_chars: int) -> list[Record]:
    """Return an even sample of about `chars` characters, in file order, so that little more is tokenized."""
    if sum(record.chars for record in records) <= chars:
        return records
    pieces = [piece for record in records for piece in _pieces(record, excerpt_chars)]
    kinds = [[index for index, piece in enumerate(pieces) if isinstance(piece, kind)] for kind in (Text, Prompt, Chat)]
    kept: list[int] = []
    for index in spread_groups(kinds):
        if chars <= 0 and len(kept) >= len(kinds):
            break
        kept.append(index)
        chars -= pieces[index].chars
    return [pieces[index] for index in sorted(kept)]


def _pieces(record: Record, chars: int) -> list[Record]:
    if not isinstance(record, Text) or record.chars <= chars:
        return [record.cropped(chars)]
    later = (from_word_start(record.text[start : start + chars]) for start in range(chars, record.chars, chars))
    return [Text(text, excerpt=True) for text in (record.text[:chars], *later)]


class _Encoder:
    """Tokenizes records into sequences of at most `window` ids."""

    def __init__(self, tokenizer: Tokenizer, preformatter: Preformatter | None, window: int) -> None:
        self._tokenizer = tokenizer
        self._preformatter = preformatter
        self._window = window
        # A model with a BOS token is never run without it, and its activations differ greatly if it is missing.
        bare, marked = self._encode("a"), tokenizer.encode("a", special_tokens=True)
        self._start = marked[: marked.index(bare[0])][: window - 1] if bare and bare[0] in marked else []
        self._room = window - len(self._start)

    def pack(self, texts: list[Text]) -> tuple[list[list[int]], list[list[int]]]:
        """Return the full windows that the texts fill, and the partial window that is left over, if any."""
        separator = self._encode("\n\n")
        windows: list[list[int]] = []
        pending: list[int] = []
        for text in texts:
            ids = self._without_start(self._encode(text.text))
            whole = len(ids) - len(ids) % self._room
            windows += self._windows(ids[:whole])
            if whole == len(ids) or (whole and text.excerpt):
                continue
            pending += (separator if pending else []) + ids[whole:]
            while len(pending) >= self._room:
                windows.append(self._start + pending[: self._room])
                del pending[: self._room]
        return windows, self._windows(pending)

    def cut(self, ids: list[int]) -> list[list[int]]:
        return [ids[: self._window], *self._windows(ids[self._window :])] if ids else []

    def prompt(self, prompt: Prompt) -> list[int]:
        if self._preformatter:
            return self._plain(self._preformatter.wrap(prompt))
        if not self._tokenizer.has_chat_template:
            return self._plain(f"{prompt.system}\n\n{prompt.request}\n{prompt.reply}".strip())
        turns = (("system", prompt.system), ("user", prompt.request), ("assistant", prompt.reply))
        return self.chat(Chat(prompt.where, tuple((role, content) for role, content in turns if content)))

    def chat(self, chat: Chat) -> list[int]:
        if not self._tokenizer.has_chat_template:
            return self._plain("\n\n".join(f"{role.capitalize()}: {content}" for role, content in chat.turns))
        with suppress(Error):
            ids = self._templated(chat.turns)
            if not self._leaves_out_a_role(chat.turns, ids):
                return ids
        try:
            return self._templated(_user_and_assistant_only(chat.turns))
        except Error as refusal:
            raise InputError(f"{chat.where}: {refusal}") from None

    def _leaves_out_a_role(self, turns: tuple[tuple[str, str], ...], ids: list[int]) -> bool:
        """Return whether the chat template silently drops a role that it does not know, as many do."""
        for other in {role for role, content in turns if content} - {"user", "assistant"}:
            if self._templated(tuple((role, f"{text}!" if role == other else text) for role, text in turns)) == ids:
                return True
        return False

    def _templated(self, turns: tuple[tuple[str, str], ...]) -> list[int]:
        messages = [{"role": role, "content": content} for role, content in turns]
        return self._tokenizer.encode_chat(messages, generation_prompt=turns[-1][0] != "assistant")

    def _plain(self, text: str) -> list[int]:
        return self._start + self._without_start(self._encode(text))

    def _without_start(self, ids: list[int]) -> list[int]:
        return ids[len(self._start) :] if ids[: len(self._start)] == self._start else ids

    def _windows(self, ids: list[int]) -> list[list[int]]:
        return [self._start + ids[start : start + self._room] for start in range(0, len(ids), self._room)]

    def _encode(self, text: str) -> list[int]:
        ids: list[int] = []
        while len(text) > _CHARS_PER_CALL:
            cut = max(text.rfind(" ", 0, _CHARS_PER_CALL), _CHARS_PER_CALL // 2)
            ids += self._tokenizer.encode(text[:cut], special_tokens=False)
            text = text[cut:]
        return ids + self._tokenizer.encode(text, special_tokens=False)


def _user_and_assistant_only(turns: tuple[tuple[str, str], ...]) -> tuple[tuple[str, str], ...]:
    """Return the turns merged for a template that allows only user and assistant turns, strictly alternating."""
    merged: list[tuple[str, str]] = []
    for role, content in turns:
        side = "assistant" if role == "assistant" else "user"
        if merged and merged[-1][0] == side:
            content = f"{merged.pop()[1]}\n\n{content}"
        merged.append((side, content))
    return tuple(merged)
