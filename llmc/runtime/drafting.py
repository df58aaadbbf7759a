"""Prompt-lookup speculative decoding: drafts tokens by copying what followed an earlier match in the text."""

from __future__ import annotations

KEY_LENGTH = 3  # tokens that must match before a place is considered at all
MAX_MATCH = 32
PLACES_TRIED = 8


class Drafter:
    """Proposes drafts. A longer match gives a longer draft, and each miss raises the match length required."""

    def __init__(self) -> None:
        self._places: dict[tuple[int, ...], list[int]] = {}  # a run of tokens -> the positions that follow it
        self._indexed = KEY_LENGTH
        self._needed = KEY_LENGTH

    def propose(self, ids: list[int], limit: int) -> list[int]:
        """Returns at most `limit` tokens that may follow `ids`. Between calls, `ids` may only grow."""
        for position in range(self._indexed, len(ids)):
            self._places.setdefault(tuple(ids[position - KEY_LENGTH : position]), []).append(position)
        self._indexed = max(self._indexed, len(ids))
        places = self._places.get(tuple(ids[-KEY_LENGTH:]))
        if not places:
            return []
        length, place = max((_match_length(ids, place), place) for place in places[-PLACES_TRIED:])
        return ids[place : place + min(length, limit)] if length >= self._needed else []

    def record(self, drafted: int, accepted: int) -> None:
        if 2 * accepted < drafted:
            self._needed = min(self._needed + 2, MAX_MATCH)
        elif accepted == drafted:
            self._needed = max(self._needed - 1, KEY_LENGTH)


def _match_length(ids: list[int], place: int) -> int:
    length, most = KEY_LENGTH, min(place, MAX_MATCH)
    while length < most and ids[place - length - 1] == ids[-length - 1]:
        length += 1
    return length
