"""The three kinds of calibration record, and how JSON values and lines of text become them."""

from dataclasses import dataclass
from itertools import pairwise

from llmc.errors import InputError

PARAGRAPH_CHARS = 300
LONGEST_BARE_PROMPT = 2000

_FORMS = 'a string, or an object with "text", "prompt", "instruction" or "messages"'
_REPLY_KEYS = ("output", "completion", "response")


@dataclass(frozen=True, slots=True)
class Text:
    """Running text. An excerpt ends at an arbitrary place, so its last part-window is of no use."""

    text: str
    excerpt: bool = False

    @property
    def chars(self) -> int:
        return len(self.text)

    def cropped(self, chars: int) -> "Text":
        return self if self.chars <= chars else Text(self.text[:chars], excerpt=True)


@dataclass(frozen=True, slots=True)
class Prompt:
    """One request, with the further input and the reply that instruction sets may give."""

    where: str
    instruction: str
    input: str = ""
    reply: str = ""

    @property
    def request(self) -> str:
        return f"{self.instruction}\n\n{self.input}" if self.input else self.instruction

    @property
    def chars(self) -> int:
        return len(self.instruction) + len(self.input) + len(self.reply)

    def cropped(self, chars: int) -> "Prompt":
        return Prompt(self.where, self.instruction[:chars], self.input[:chars], self.reply[:chars])


@dataclass(frozen=True, slots=True)
class Chat:
    """A conversation, as (role, content) turns."""

    where: str
    turns: tuple[tuple[str, str], ...]

    @property
    def chars(self) -> int:
        return sum(len(content) for _, content in self.turns)

    def cropped(self, chars: int) -> "Chat":
        kept = []
        for role, content in self.turns:
            kept.append((role, content[:chars]))
            chars -= len(content)
            if chars <= 0 and role != "system":
                break
            chars = max(chars, 1)
        return Chat(self.where, tuple(kept))


Record = Text | Prompt | Chat


def is_running_text(lines: list[str]) -> bool:
    """Whether a .txt file's non-blank lines are paragraphs, wrapped prose or code, and so not prompts."""
    in_paragraphs = sum(len(line) for line in lines if len(line) > PARAGRAPH_CHARS)
    if 2 * in_paragraphs > sum(map(len, lines)):
        return True
    if len(lines) < 8:
        return False
    wrapped = sum(_continues(line.strip(), following.strip()) for line, following in pairwise(lines))
    indented = sum(line.startswith(("  ", "\t")) for line in lines)
    return wrapped > 0.4 * len(lines) or 0.25 * len(lines) < indented < len(lines)


def _continues(line: str, following: str) -> bool:
    return len(line) >= 60 and line[-1] not in ".?!" and following[0].islower()


def record_from_json(value: object, where: str, *, preformatted: bool) -> Record | None:
    """The record that a JSON value stands for, or None if it holds no text."""
    record: Record
    if isinstance(value, str):
        text = _string(value, "the string", where)
        record = Prompt(where, text) if preformatted or len(text) <= LONGEST_BARE_PROMPT else Text(text)
    elif isinstance(value, dict):
        record = _from_object({key.strip().lower(): item for key, item in value.items()}, where)
    else:
        raise InputError(f"{where}: found {_kind(value)}. A record is {_FORMS}.")
    return record if record.chars else None


def _from_object(fields: dict[str, object], where: str) -> Record:
    def field(key: str) -> str:
        return _string(fields.get(key), f'"{key}"', where)

    if fields.get("messages"):
        return _chat(fields["messages"], where)
    if isinstance(fields.get("prompt"), list):
        return _chat(fields["prompt"], where)
    # Instruction sets often add a "text" column in some other model's format, so the instruction wins.
    if instruction := field("instruction") or field("prompt"):
        reply = next(filter(None, map(field, _REPLY_KEYS)), "")
        return Prompt(where, instruction, field("input"), reply)
    if fields.keys() & {"text", "prompt", "instruction", "messages"}:
        return Text(field("text"))
    found = f"the keys {', '.join(repr(key[:40]) for key in list(fields)[:8])}" if fields else "an empty object"
    raise InputError(f"{where}: found {found}. A record is {_FORMS}.")


def _chat(messages: object, where: str) -> Chat:
    if not isinstance(messages, list):
        raise InputError(f'{where}: "messages" is {_kind(messages)}. It must be a list of messages.')
    turns = []
    for number, message in enumerate(messages, 1):
        fields = {key.strip().lower(): item for key, item in message.items()} if isinstance(message, dict) else {}
        role = _string(fields.get("role"), f"message {number}'s role", where).lower()
        if not role or not fields.keys() & {"content", "tool_calls"}:
            raise InputError(f'{where}: message {number} must be an object with "role" and "content".')
        turns.append((role, _content(fields.get("content"), f"message {number}'s content", where)))
    return Chat(where, tuple(turns))


def _content(content: object, name: str, where: str) -> str:
    if not isinstance(content, list):
        return _string(content, name, where)
    if not all(isinstance(part, dict) and "text" in part for part in content):
        raise InputError(f"{where}: {name} has a part that is not text. Only text can calibrate a model.")
    return "\n".join(_string(part["text"], name, where) for part in content)


def _string(value: object, name: str, where: str) -> str:
    if value is None:
        return ""
    if not isinstance(value, str):
        raise InputError(f"{where}: {name} is {_kind(value)}. It must be a string.")
    try:
        value.encode()
    except UnicodeEncodeError as error:
        escape = f"\\u{ord(value[error.start]):04x}"
        raise InputError(f"{where}: {name} holds half of a character ({escape}). Remove it.") from None
    return value.replace("\r\n", "\n").strip()


def _kind(value: object) -> str:
    names = {type(None): "null", bool: "true or false", str: "a string", list: "a list", dict: "an object"}
    return names.get(type(value), "a number")
