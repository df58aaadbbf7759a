"""Turns a calibration file into sequences of token ids."""

import logging
from pathlib import Path
from typing import Protocol

from llmc.errors import Error, InputError
from llmc.inputs.calibration_files import find_calibration, from_word_start, read_records
from llmc.inputs.calibration_records import Chat, Prompt, Record, Text
from llmc.inputs.preformatter import Preformatter, load_preformatter
from llmc.inputs.sampling import spread_groups

log = logging.getLogger("llmc")

# Well above any tokenizer's average, so that this many characters for each token wanted are enough.
_CHARS_PER_TOKEN = 16
# A tokenizer's working memory is over a hundred times its input.
_CHARS_PER_CALL = 100_000


class Tokenizer(Protocol):
    @property
    def has_chat_template(self) -> bool: ...

    def encode(self, text: str, special_tokens: bool) -> list[int]: ...

    def encode_chat(self, messages: list[dict[str, str]], generation_prompt: bool = True) -> list[int]: ...


def check_calibration(source: str, preformatter: Path | None) -> None:
    """Raises InputError now for a file that `load_calibration` would refuse later. Needs no tokenizer."""
    if preformatter:
        load_preformatter(preformatter)
    read_records(find_calibration(source), preformatted=bool(preformatter), chars=1 << 19, excerpt_chars=1 << 13)


def load_calibration(
    source: str, tokenizer: Tokenizer, *, preformatter: Path | None, tokens: int, window: int
) -> list[list[int]]:
    """Sequences of at most `window` ids and at most `tokens` in all, from a file or a shipped set.

    They are ordered so that any prefix of the list is itself an even sample of the file.
    """
    window = min(window, tokens)
    if window < 2:
        raise InputError("Calibration needs a window, and a total, of at least 2 tokens.")
    template = load_preformatter(preformatter) if preformatter else None
    path = find_calibration(source)
    chars, excerpt_chars = _CHARS_PER_TOKEN * tokens, _CHARS_PER_TOKEN * window
    records = read_records(path, preformatted=bool(template), chars=chars, excerpt_chars=excerpt_chars)
    if template and not any(isinstance(record, Prompt) for record in records):
        log.warning("%s holds no prompts, so the preformatter %s is not used.", source, preformatter)
    if path.suffix.lower() == ".txt":
        log.info("Reading %s as %s.", source, "running text" if isinstance(records[0], Text) else "a prompt a line")
    records = _thinned(records, chars, excerpt_chars)

    encoder = _Encoder(tokenizer, template, window)
    full_windows, leftover = encoder.pack([record for record in records if isinstance(record, Text)])
    prompts = [ids for record in records if isinstance(record, Prompt) for ids in encoder.cut(encoder.prompt(record))]
    chats = [ids for record in records if isinstance(record, Chat) for ids in encoder.cut(encoder.chat(record))]
    chosen = []
    for ids in spread_groups([full_windows, prompts, chats]) + leftover:
        if len(ids) <= tokens:
            chosen.append(ids)
            tokens -= len(ids)
    if not chosen:
        raise InputError(f"{path}: the model's tokenizer finds no tokens in it. Use another calibration file.")
    return chosen


def _thinned(records: list[Record], chars: int, excerpt_chars: int) -> list[Record]:
    """An even sample of about `chars` characters, in file order, so that a large file is never tokenized whole."""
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
        # A model with a start token never sees text without one, and its activations differ greatly if it does.
        bare, marked = self._encode("a"), tokenizer.encode("a", special_tokens=True)
        self._start = marked[: marked.index(bare[0])][: window - 1] if bare and bare[0] in marked else []
        self._room = window - len(self._start)

    def pack(self, texts: list[Text]) -> tuple[list[list[int]], list[list[int]]]:
        """The full windows that the texts fill, and the part of one that is left over, if any."""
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
            return self._plain(f"{prompt.request}\n{prompt.reply}".rstrip())
        reply = (("assistant", prompt.reply),) if prompt.reply else ()
        return self.chat(Chat(prompt.where, (("user", prompt.request), *reply)))

    def chat(self, chat: Chat) -> list[int]:
        if not self._tokenizer.has_chat_template:
            return self._plain("\n\n".join(f"{role.capitalize()}: {content}" for role, content in chat.turns))
        try:
            return self._templated(chat.turns)
        except Error as refusal:
            try:
                return self._templated(_user_and_assistant_only(chat.turns))
            except Error:
                raise InputError(f"{chat.where}: {refusal}") from None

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
    """For templates that refuse system or tool turns, or two turns running from one side."""
    merged: list[tuple[str, str]] = []
    for role, content in turns:
        side = "assistant" if role == "assistant" else "user"
        if merged and merged[-1][0] == side:
            content = f"{merged.pop()[1]}\n\n{content}"
        merged.append((side, content))
    return tuple(merged)
