"""Reads text files as editors save them: any Unicode encoding, with any line ends."""

from __future__ import annotations

import codecs
import io
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, TextIO

from llmc.errors import InputError
from llmc.units import format_size

_SAMPLE_BYTES = 4096
_BLOCK_BYTES = 1 << 16

# UTF-32 comes first, because its little-endian mark starts with UTF-16's.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32-le"),
    (codecs.BOM_UTF32_BE, "utf-32-be"),
    (codecs.BOM_UTF8, "utf-8"),
    (codecs.BOM_UTF16_LE, "utf-16-le"),
    (codecs.BOM_UTF16_BE, "utf-16-be"),
)


def detect_encoding(head: bytes) -> tuple[str, int]:
    """The encoding of a file that starts with `head`, and the length of its byte-order marks."""
    for mark, encoding in _MARKS:
        if head.startswith(mark):
            length = len(mark)
            while head.startswith(mark, length):
                length += len(mark)
            return encoding, length
    if b"\0" not in head:
        return "utf-8", 0
    # Text has no NUL characters, so zero bytes are the high bytes of a wider encoding.
    orders = ("le", "be") if head[1::2].count(0) >= head[::2].count(0) else ("be", "le")
    for encoding in (f"utf-{width}-{order}" for width in (32, 16) for order in orders):
        try:
            text = codecs.getincrementaldecoder(encoding)().decode(head)
        except UnicodeDecodeError:
            continue
        # Spaces and line ends keep far more ASCII in real text than chance puts in binary data.
        if "\0" not in text and sum(map(str.isascii, text)) * 50 >= len(text) > 0:
            return encoding, 0
    return "utf-8", 0


@contextmanager
def open_text(path: str | Path) -> Iterator[TextIO]:
    """Streams a text file, with every line end turned into `\\n`. Pipes work too.

    Bytes that are not text raise InputError, with their line, when the reader reaches them.
    """
    with _open_binary(Path(path)) as source, _as_text(source, Path(path)) as text:
        yield text


def read_text(path: str | Path, limit: int) -> str:
    """The whole text of a file of at most `limit` bytes."""
    with _open_binary(Path(path)) as source:
        return read_stream(source, path, limit)


def read_stream(source: BinaryIO, path: str | Path, limit: int) -> str:
    """The same for an open stream, which messages call `path`."""
    data = bytearray()
    while len(data) <= limit and (block := source.read(_BLOCK_BYTES)):
        data += block
    if len(data) > limit:
        raise InputError(f"{path} is over the limit of {format_size(limit)} for such a file. Is it the right one?")
    return _as_text(io.BytesIO(data), Path(path)).read()


def _open_binary(path: Path) -> io.BufferedReader:
    try:
        return path.open("rb")
    except FileNotFoundError:
        raise InputError(f"{path} does not exist. Check the path.") from None
    except IsADirectoryError:
        raise InputError(f"{path} is a folder. Name a file.") from None
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path and its permissions.") from None
    except ValueError:
        raise InputError(f"{str(path)!r} is not a valid path.") from None


def _as_text(source: io.BufferedIOBase, path: Path) -> TextIO:
    return io.TextIOWrapper(io.BufferedReader(_CleanUtf8(source, path)), encoding="utf-8", newline="\n")


class _CleanUtf8(io.RawIOBase):
    """Recodes a stream to UTF-8, counting lines so that an error can name its own."""

    def __init__(self, source: io.BufferedIOBase, path: Path) -> None:
        self._source, self._path = source, path
        head = source.read(_SAMPLE_BYTES)
        self._encoding, mark = detect_encoding(head)
        # Bad bytes become NULs, so that one check finds them and binary data alike.
        decoder = codecs.getincrementaldecoder(self._encoding)("llmc.nul")
        self._decoder = io.IncrementalNewlineDecoder(decoder, translate=True)
        self._line = 1
        self._finished = False
        self._ready = self._recode(head[mark:])

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        while not self._ready and not self._finished:
            block = self._source.read(_BLOCK_BYTES)
            self._finished = not block
            self._ready = self._recode(block)
        piece, self._ready = self._ready[: len(buffer)], self._ready[len(buffer) :]
        buffer[: len(piece)] = piece
        return len(piece)

    def _recode(self, block: bytes) -> bytes:
        text = self._decoder.decode(block, final=self._finished)
        good, bad, _ = text.partition("\0")
        self._line += good.count("\n")
        if bad:
            raise InputError(
                f"{self._path}, line {self._line}: this is not {self._encoding.upper()} text. "
                "Save the file as plain text in UTF-8."
            )
        return text.encode()


codecs.register_error("llmc.nul", lambda error: ("\0", error.end))
