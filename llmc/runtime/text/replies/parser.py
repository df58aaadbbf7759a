"""Sorts a reply's text into its parts as it arrives. The result does not depend on how the text is cut."""

from __future__ import annotations

from collections.abc import Iterator
from copy import copy
from dataclasses import dataclass, field
from typing import Any

from llmc.runtime.text.chat_options import Tools
from llmc.runtime.text.replies.calls import typed_calls
from llmc.runtime.text.replies.layout import MATCH_SECONDS, Layout, Match, Pattern, Region, too_slow


@dataclass
class Parts:
    content: str = ""
    reasoning: str = ""
    tool_calls: list[dict[str, Any]] = field(default_factory=list)


class ReplyParser:
    def __init__(self, layout: Layout, tools: Tools = (), written: str = "", inside: Region | None = None) -> None:
        """The prompt may hold the reply's start, which is not returned: the text `written`, or a region's opening."""
        self._layout, self._tools = layout, tools
        self._text = written
        self._reply_start = len(written)
        self._special: set[int] = set()  # the places of special tokens, which markers can match but no part shows
        self._position = 0  # the text before it is sorted
        self._region = inside or layout.outside
        self._opening: Match | None = None
        self._outside_start = 0
        self._begun: set[str] = set()  # the parts that have text
        self._at_region_start = True
        self._spaces = ""  # held back, in case the region ends with them
        self._parts = Parts()
        self._advance()
        self._take()

    def open_region(self) -> Region:
        """Returns the region that the next text belongs to, unless it extends a marker."""
        ahead = copy(self)
        ahead._begun, ahead._parts = set(self._begun), Parts()
        ahead._advance(final=True)
        return ahead._region

    @property
    def undecided(self) -> bool:
        """Returns whether `finish` might still return something."""
        return self._position < len(self._text) or self._region.part == "tool_calls"

    def feed(self, text: str, special: str = "") -> Parts:
        """Returns what is newly decided. `special` is the spelling of a special token that follows `text`."""
        self._append(text, special)
        self._advance()
        return self._take()

    def finish(self, stop_token: str = "") -> Parts:
        end = len(self._text)
        self._append("", stop_token)
        self._advance(final=True)
        self._pass(max(end, self._position))
        self._close(None)
        return self._take()

    def _append(self, text: str, special: str) -> None:
        self._text += text + special
        self._special.update(range(len(self._text) - len(special), len(self._text)))

    def _take(self) -> Parts:
        parts, self._parts = self._parts, Parts()
        return parts

    def _advance(self, final: bool = False) -> None:
        """Follows the markers up to the first that more text could change."""
        visited = set()
        while (state := (self._position, id(self._region))) not in visited:  # a marker may be empty
            visited.add(state)
            found = list(self._markers(final))
            edge = len(self._text)
            settled = min((match.start() for match, _ in found if match.partial or match.end() == edge), default=edge)
            whole = [item for item in found if final or item[0].start() < settled]
            if not whole:
                if not final:
                    self._pass(settled)
                return
            match, opened = min(whole, key=lambda item: (item[0].start(), -item[0].end(), item[1] is None))
            self._pass(match.start())
            self._close(None if opened else match)
            self._position = match.end()
            if opened:
                self._region, self._opening = opened, match

    def _markers(self, final: bool) -> Iterator[tuple[Match, Region | None]]:
        """Yields the next match of each marker that counts here, with the region that it opens, if any."""
        if self._region is self._layout.outside:
            for region in self._layout.regions:
                if region.leading and "content" in self._begun:
                    continue
                if match := self._find(region.open, final, region.leading):
                    yield match, region
        if match := self._find(self._region.close, final, False):
            yield match, None

    def _find(self, pattern: Pattern | None, final: bool, here: bool) -> Match | None:
        if pattern is None:
            return None
        find = pattern.match if here else pattern.search
        try:
            return find(self._text, self._position, partial=not final, timeout=MATCH_SECONDS)
        except TimeoutError:
            raise too_slow() from None

    def _pass(self, end: int) -> None:
        """Gives the text up to `end` to the present region. Calls are read only when their region closes."""
        if self._region.part in ("content", "reasoning"):
            self._write(self._region, self._position, end)
        self._position = end

    def _write(self, region: Region, start: int, end: int) -> None:
        if self._text[start : min(end, self._reply_start)].strip():
            self._at_region_start = False
            self._begun.add(region.part)
        places = range(max(start, self._reply_start), end)
        text = "".join(self._text[place] for place in places if place not in self._special)
        if region.strip:
            text = text.lstrip() if self._at_region_start else self._spaces + text
            text, self._spaces = text.rstrip(), text[len(text.rstrip()) :]
        if text:
            joiner = region.joiner if self._at_region_start and region.part in self._begun else ""
            setattr(self._parts, region.part, getattr(self._parts, region.part) + joiner + text)
            self._at_region_start = False
            self._begun.add(region.part)

    def _close(self, closing: Match | None) -> None:
        region, opening = self._region, self._opening
        if region.read is not None:
            start, body_start = (opening.start(), opening.end()) if opening else (self._outside_start,) * 2
            groups = {k: v for m in (opening, closing) if m for k, v in m.groupdict().items() if v is not None}
            try:
                calls = region.read(self._text[body_start : self._position], groups)
                self._parts.tool_calls += typed_calls(calls, self._tools)
            except TimeoutError:
                raise too_slow() from None
            except (ValueError, RecursionError):  # a call that is malformed or cut short stays in the answer
                self._write(Region("content"), start, closing.end() if closing else self._position)
        self._region, self._opening = self._layout.outside, None
        self._outside_start = closing.end() if closing else self._position
        self._at_region_start, self._spaces = True, ""
