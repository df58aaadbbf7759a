"""Even, repeatable sampling: of a list, of a stream, and of a text file that is too large to read."""

import heapq
import io
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import TextIO, TypeVar

from llmc.errors import InputError
from llmc.inputs.textfile import SAVE_AS_TEXT

T = TypeVar("T")

_GOLDEN_RATIO = 0.6180339887498949


def rank(index: int) -> float:
    """Return a number in [0, 1) such that the indices below any threshold are evenly spread.

    Unlike a fixed stride, golden-ratio steps do not alias with a file whose kinds of text alternate regularly.
    """
    return index * _GOLDEN_RATIO % 1


def spread(items: Sequence[T]) -> list[T]:
    """Return the items reordered so that every prefix is spread over the whole sequence."""
    return [items[index] for index in sorted(range(len(items)), key=rank)]


def spread_groups(groups: Iterable[Sequence[T]]) -> list[T]:
    """Return one item of every group first, then the rest, so that every prefix keeps the groups' proportions."""
    ranked = [(place / len(group), item) for group in groups for place, item in enumerate(spread(group))]
    return [item for _, item in sorted(ranked, key=lambda pair: pair[0])]


def even_sample(items: Iterable[T], size: Callable[[T], int], budget: int) -> list[T]:
    """Return evenly spread items, in order, whose sizes add up to about `budget`. Only those are held in memory."""
    kept: list[tuple[float, int, int, T]] = []
    total, threshold = 0, 1.0
    for index, item in enumerate(items):
        if rank(index) >= threshold:
            continue
        heapq.heappush(kept, (-rank(index), index, item_size := size(item), item))
        total += item_size
        while total - kept[0][2] > budget:
            negated_rank, _, dropped_size, _ = heapq.heappop(kept)
            total, threshold = total - dropped_size, -negated_rank
    return [item for *_, item in sorted(kept, key=lambda entry: entry[1])]


def read_at_even_places(path: Path, encoding: str, places: int, chars: int) -> Iterator[tuple[int, str]]:
    """Yield up to `chars` characters from each of `places` byte offsets, with the offset."""
    for offset, _, stream in _even_places(path, encoding, places):
        yield offset, _checked(stream.read(chars), path, offset)


def lines_at_even_places(path: Path, encoding: str, places: int, chars: int, longest: int) -> Iterator[tuple[int, str]]:
    """Yield whole lines, about `chars` characters of them, from each of `places` byte offsets, with the offset.

    A line is truncated at `longest` characters, which also bounds how much is read at each offset.
    """
    for offset, next_offset, stream in _even_places(path, encoding, places):
        passed = 0
        if offset:
            # Stop at the next offset, so that two offsets never yield the same line.
            rest_of_line = stream.readline(min(longest, next_offset - offset))
            if len(rest_of_line) == longest:
                yield offset, rest_of_line
            if not rest_of_line.endswith("\n"):
                continue
            passed = len(rest_of_line)
        end = min(passed + chars, next_offset - offset + 1)
        while passed < end and (line := stream.readline(longest)):
            passed = passed + len(line) if len(line) < longest else end
            yield offset, _checked(line, path, offset)


def _even_places(path: Path, encoding: str, places: int) -> Iterator[tuple[int, int, TextIO]]:
    """Yield each place's offset, the next one's, and a stream that starts there. For UTF-8 and code pages."""
    size = path.stat().st_size
    with path.open("rb") as file:
        for place in range(places):
            offset, next_offset = (size * index // places // 4 * 4 for index in (place, place + 1))
            file.seek(offset)
            ahead = file.read(3)
            # An offset may fall inside a UTF-8 character, whose later bytes are 0x80 to 0xBF.
            file.seek(offset + len(ahead) - len(ahead.lstrip(bytes(range(0x80, 0xC0)))))
            stream = io.TextIOWrapper(file, encoding, errors="llmc.nul")
            try:
                yield offset, next_offset, stream
            finally:
                stream.detach()


def _checked(text: str, path: Path, offset: int) -> str:
    if "\0" in text:
        raise InputError(f"{path}, after byte {offset}: this is not text. {SAVE_AS_TEXT}")
    return text
