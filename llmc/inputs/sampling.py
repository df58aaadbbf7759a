"""Even, repeatable sampling: of a list, and of a text file that is too large to read."""

import codecs
import io
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TextIO, TypeVar

from llmc.errors import InputError
from llmc.inputs.textfile import detect_encoding

T = TypeVar("T")

_GOLDEN_RATIO = 0.6180339887498949


def spread(items: Sequence[T]) -> list[T]:
    """The items reordered so that every prefix is spread over the whole sequence.

    Golden-ratio steps, unlike a fixed stride, do not fall in step with a file whose kinds of text take turns.
    """
    return [items[index] for index in sorted(range(len(items)), key=lambda index: index * _GOLDEN_RATIO % 1)]


def spread_groups(groups: Iterable[Sequence[T]]) -> list[T]:
    """One item of every group first, then the rest, so that every prefix keeps the groups' proportions."""
    ranked = [(rank / len(group), item) for group in groups for rank, item in enumerate(spread(group))]
    return [item for _, item in sorted(ranked, key=lambda pair: pair[0])]


def read_at_even_places(path: Path, places: int, chars: int) -> Iterator[tuple[int, str]]:
    """Up to `chars` characters from each of `places` byte offsets, with the offset."""
    for offset, _, stream in _even_places(path, places):
        yield offset, _checked(stream.read(chars), path, offset)


def lines_at_even_places(path: Path, places: int, chars: int, longest: int) -> Iterator[tuple[int, str]]:
    """Whole lines, about `chars` characters of them, from each of `places` byte offsets, with the offset.

    Lines over `longest` characters are passed over, and no place reads much more than that.
    """
    for offset, next_offset, stream in _even_places(path, places):
        passed = 0
        if offset:
            # Stopping at the next place keeps the two from finding the same line.
            rest_of_line = stream.readline(min(longest, next_offset - offset))
            if not rest_of_line.endswith("\n"):
                continue
            passed = len(rest_of_line)
        end = min(passed + chars, next_offset - offset + 1)
        while passed < end and 0 < len(line := stream.readline(longest)) < longest:
            passed += len(line)
            yield offset, _checked(line, path, offset)


def _even_places(path: Path, places: int) -> Iterator[tuple[int, int, TextIO]]:
    size = path.stat().st_size
    with path.open("rb") as file:
        encoding, mark_length = detect_encoding(file.read(4096))
        for place in range(places):
            # Multiples of four suit UTF-16 and UTF-32.
            offset, next_offset = (size * index // places // 4 * 4 for index in (place, place + 1))
            start = file.seek(max(offset, mark_length))
            file.seek(start + _bytes_before_character(file.read(8), encoding))
            # textfile's error handler, which turns bad bytes into NULs.
            stream = io.TextIOWrapper(file, encoding, errors="llmc.nul")
            try:
                yield offset, next_offset, stream
            finally:
                stream.detach()


def _bytes_before_character(data: bytes, encoding: str) -> int:
    """How many bytes at the start of `data` are the end of an earlier character."""
    for skipped in range(0, 4, 2 if encoding.startswith("utf-16") else 1):
        try:
            codecs.getincrementaldecoder(encoding)().decode(data[skipped:])
        except UnicodeDecodeError:
            continue
        return skipped
    return 0


def _checked(text: str, path: Path, offset: int) -> str:
    if "\0" in text:
        raise InputError(f"{path}, after byte {offset}: this is not text. Save the file as plain text in UTF-8.")
    return text
