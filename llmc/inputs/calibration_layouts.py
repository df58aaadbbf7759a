"""Turns a JSON value or a table's row into calibration records, in the layouts that datasets commonly have."""

import json
from collections.abc import Iterable, Iterator

from llmc.errors import InputError
from llmc.inputs.calibration_records import Chat, Prompt, Record, Text
from llmc.inputs.json_text import parse_json
from llmc.inputs.values import key_name

LONGEST_BARE_PROMPT = 2000

_CHAT_KEYS = ("history", "messages", "conversations", "conversation", "chat", "dialog", "dialogue")
_SYSTEM_KEYS = ("system", "system_prompt", "tools")
_REQUEST_KEYS = ("instruction", "prompt", "question", "query", "problem", "user", "human")
_INPUT_KEYS = ("input", "inputs", "context", "passage", "choices", "options")
_REPLY_KEYS = ("output", "completion", "response", "solution", "answer", "answers", "target", "targets", "assistant")
_TEXT_KEYS = ("title", "abstract", "text", "content", "body", "document", "article", "sentence", "code", "summary")
_KEYS = {*_CHAT_KEYS, *_SYSTEM_KEYS, *_REQUEST_KEYS, *_INPUT_KEYS, *_REPLY_KEYS, *_TEXT_KEYS, "chosen", "rejected"}

_ROLE_KEYS = ("role", "from", "speaker")
_CONTENT_KEYS = ("content", "value", "text")
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_CALL_KEYS = ("tool_calls", "function_call")
_ROLES = {
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "bot", "ai", "model", "function_call"), "assistant"),
    **dict.fromkeys(("function", "observation"), "tool"),
    "developer": "system",
}
MAIN_KEYS = '"text", "prompt", "instruction", "question" or "messages"'
_LABEL_KEY = "kind"  # the shipped set sorts its records by it

_Turn = tuple[str, str]


def known_key(name: str) -> str | None:
    """Return the key that a column or field stands for, in any case and in the plural too, or None."""
    key = key_name(name[:100].lstrip("\ufeff"))
    return next((form for form in (key, key.removesuffix("s")) if form in _KEYS), None)


def records_of(value: object, where: str, *, preformatted: bool, unused: set[str]) -> list[Record]:
    """Return the records that a value holds, and add to `unused` each key whose text is in none of them."""
    records: list[Record]
    if isinstance(value, str):
        text = _string(value, "the string", where)
        records = [Prompt(where, text) if preformatted or len(text) <= LONGEST_BARE_PROMPT else Text(text)]
    elif isinstance(value, dict):
        records = _Fields(value, where, unused).records()
    elif is_chat(value):
        records = _Fields({"messages": value}, where, unused).records()
    else:
        raise InputError(f"{where}: found {_kind(value)}. A record is a string, or an object with {MAIN_KEYS}.")
    return [record for record in records if record.chars]


def is_chat(value: object) -> bool:
    """Return whether a value is a list of messages."""
    return isinstance(value, list) and bool(value) and all(map(_is_message, value))


def _is_message(value: object) -> bool:
    keys = {key_name(key) for key in value} if isinstance(value, dict) else set()
    return not keys.isdisjoint(_ROLE_KEYS) and not keys.isdisjoint(_CONTENT_KEYS + _CALL_KEYS)


class _Fields:
    """An object's fields. Reading a field removes it, so that the unused ones can be reported at the end."""

    def __init__(self, value: dict[str, object], where: str, unused: set[str]) -> None:
        self._where, self._unused = where, unused
        self._left: dict[str, object] = {}
        for name, item in value.items():
            key = known_key(name) or key_name(name)
            if key in self._left:
                key = f"{name} (repeated)"
            self._left[key] = item

    def records(self) -> list[Record]:
        if _KEYS.isdisjoint(self._left):
            keys = ", ".join(repr(key[:40]) for key in list(self._left)[:8])
            found = f"the keys {keys}" if keys else "an empty object"
            raise InputError(f"{self._where}: found {found}. Put the text under {MAIN_KEYS}.")
        system = self._text(_SYSTEM_KEYS)
        history = self._turns(("history",))
        turns = self._turns(_CHAT_KEYS) + self._turns(_REQUEST_KEYS + _INPUT_KEYS, only_messages=True)
        request = self._text(_REQUEST_KEYS)
        # Instruction sets often add a "text" column that repeats the record in some other model's markup.
        passages = [key for key in _TEXT_KEYS + _CHAT_KEYS if key != "text" or not (request or turns)]
        given = self._text([*_INPUT_KEYS, *passages])
        replies = [reply for keys in (_REPLY_KEYS, ("chosen",), ("rejected",)) if (reply := self._reply(keys))]
        if replies and not request:
            request, given = given, ""

        records: list[Record] = []
        for reply in replies or [[]]:
            if request and not (history or turns) and [role for role, _ in reply] in ([], ["assistant"]):
                records.append(Prompt(self._where, request, given, reply[0][1] if reply else "", system))
            elif history or turns or len(reply) > 1:
                records.append(self._chat(system, history, _joined([request, given]), turns, reply))
            else:
                records.append(Text(_joined([system, request, given, *(content for _, content in reply)])))
        if any(reply[:1] == turns[:1] and reply[: len(turns)] != turns for reply in replies):
            records.append(self._chat(system, history, _joined([request, given]), turns, []))
        self._report_left(records)
        return list(dict.fromkeys(records))

    def _chat(self, system: str, history: list[_Turn], request: str, turns: list[_Turn], reply: list[_Turn]) -> Chat:
        # Preference sets repeat the prompt in the conversation, and the conversation in each reply.
        turns = reply if reply[:1] == turns[:1] else turns + reply
        said = {content for _, content in turns}
        turns = [*history, *([("user", request)] if request and request not in said else []), *turns]
        if system and system not in said:
            opening = turns.pop(0)[1] if turns[0][0] == "system" else ""
            turns.insert(0, ("system", _joined([opening, system])))
        return Chat(self._where, tuple(turns))

    def _reply(self, keys: tuple[str, ...]) -> list[_Turn]:
        turns, text = self._turns(keys, only_messages=True), self._text(keys)
        return [*turns, ("assistant", text)] if text else turns

    def _text(self, keys: Iterable[str]) -> str:
        """Remove these keys and return their text, with a list's items on lines of their own."""
        texts = []
        for key in keys:
            value = self._left.pop(key, None)
            if value and key in ("tools", *_CALL_KEYS) and not isinstance(value, str):
                value = json.dumps(value, ensure_ascii=False, default=str)
            elif isinstance(value, int | float):
                value = json.dumps(value)
            elif isinstance(value, list | dict):
                value = "\n".join(list(_strings(value)) or map(str, value if isinstance(value, list) else ()))
            texts.append(_string(value, f'"{key}"', self._where))
        return _joined(texts)

    def _turns(self, keys: tuple[str, ...], only_messages: bool = False) -> list[_Turn]:
        """Remove those of these keys that hold a conversation, and return its turns."""
        turns: list[_Turn] = []
        for key in keys:
            value = self._left.get(key)
            # A table's cell holds a conversation as JSON.
            if isinstance(value, str) and not only_messages and value.lstrip()[:2] in ("[{", "[[", '["', "[]", "[\n"):
                value = parse_json(value, f'{self._where}, in "{key}"')
            if only_messages and _is_message(value):
                value = [value]
            if isinstance(value, list) and (not only_messages or any(map(_is_message, value))):
                del self._left[key]
                turns += [turn for number, item in enumerate(value, 1) for turn in self._message(item, number)]
            elif value and key == "messages":
                raise InputError(f'{self._where}: "messages" is {_kind(value)}. It must be a list of messages.')
        return turns

    def _message(self, message: object, number: int) -> list[_Turn]:
        """Return the turns of a conversation's item: a message, a bare string, or a request with its reply."""
        name = f"message {number}"
        if isinstance(message, str):
            return [("user" if number % 2 else "assistant", _string(message, name, self._where))]
        if isinstance(message, list) and len(message) == 2:
            return self._message(message[0], 1) + self._message(message[1], 2)
        fields = _Fields(message if isinstance(message, dict) else {}, self._where, self._unused)
        if _is_message(message):
            role = next((role for key in _ROLE_KEYS if (role := fields._text([key]).lower())), "user")
            reasoning, content = fields._text(_REASONING_KEYS), fields._content(f"{name}'s content")
            turns = [(_ROLES.get(role, role), _joined([reasoning, content, fields._text(_CALL_KEYS)]))]
        elif request := fields._text(_REQUEST_KEYS + _INPUT_KEYS):
            turns = [("user", request), *fields._reply(_REPLY_KEYS)]
        else:
            raise InputError(f'{self._where}: {name} must be an object with "role" and "content".')
        fields._report_left([Chat(self._where, tuple(turns))])
        return turns

    def _content(self, name: str) -> str:
        parts = self._left.get("content")
        if isinstance(parts, list):
            if any(isinstance(part, dict) and part.get("text") is None for part in parts):
                raise InputError(f"{self._where}: {name} has a part that is not text. Only text can calibrate a model.")
            self._left["content"] = [part["text"] if isinstance(part, dict) else part for part in parts]
        elif isinstance(parts, dict):
            self._left["content"] = json.dumps(parts, ensure_ascii=False, default=str)
        return self._text(_CONTENT_KEYS)

    def _report_left(self, records: list[Record]) -> None:
        used = {text for record in records for text in record.texts}
        for key, value in self._left.items():
            if key != _LABEL_KEY and any(
                text.strip() not in used and any(map(str.isalpha, text)) for text in _strings(value)
            ):
                self._unused.add(key)


def _joined(texts: Iterable[str]) -> str:
    return "\n\n".join(dict.fromkeys(filter(None, texts)))


def _strings(value: object) -> Iterator[str]:
    """Yield every string inside a value, at any depth."""
    pending = [value]
    while pending:
        item = pending.pop()
        if isinstance(item, str):
            yield item
        elif isinstance(item, dict | list | tuple):
            pending += reversed(item.values() if isinstance(item, dict) else item)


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
    return (names | {int: "a number", float: "a number"}).get(type(value), f"of type {type(value).__name__}")
