"""The three kinds of calibration record: running text, a prompt and a chat."""

from dataclasses import dataclass
from itertools import pairwise

PARAGRAPH_CHARS = 300


class _Sized:
    __slots__ = ()

    @property
    def texts(self) -> tuple[str, ...]:
        raise NotImplementedError

    @property
    def chars(self) -> int:
        return sum(map(len, self.texts))


@dataclass(frozen=True, slots=True)
class Text(_Sized):
    """Running text. An excerpt ends at an arbitrary place, so its last partial window is dropped."""

    text: str
    excerpt: bool = False

    @property
    def texts(self) -> tuple[str, ...]:
        return (self.text,)

    def cropped(self, chars: int) -> "Text":
        return self if self.chars <= chars else Text(self.text[:chars], excerpt=True)


@dataclass(frozen=True, slots=True)
class Prompt(_Sized):
    """One prompt, with the input, reply and system prompt that instruction datasets may add."""

    where: str
    instruction: str
    input: str = ""
    reply: str = ""
    system: str = ""

    @property
    def request(self) -> str:
        return f"{self.instruction}\n\n{self.input}" if self.input else self.instruction

    @property
    def texts(self) -> tuple[str, ...]:
        return (self.system, self.instruction, self.input, self.reply)

    def cropped(self, chars: int) -> "Prompt":
        return Prompt(self.where, self.instruction[:chars], self.input[:chars], self.reply[:chars], self.system[:chars])


@dataclass(frozen=True, slots=True)
class Chat(_Sized):
    """A conversation, as (role, content) turns."""

    where: str
    turns: tuple[tuple[str, str], ...]

    @property
    def texts(self) -> tuple[str, ...]:
        return tuple(content for _, content in self.turns)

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
    """Return whether a .txt file's non-blank lines are paragraphs, wrapped prose or code, and so not prompts."""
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
