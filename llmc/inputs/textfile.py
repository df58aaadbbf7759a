"""Reads text files as editors save them: in UTF-8, UTF-16, UTF-32 or Windows-1252, with any line ends."""

from __future__ import annotations

import codecs
import io
import logging
from collections.abc import Callable
from pathlib import Path
from typing import IO

from llmc.errors import InputError
from llmc.units import format_size

log = logging.getLogger("llmc")

SAVE_AS_TEXT = "Save the file as plain text in UTF-8."
_UNICODE = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be")
_HEAD_BYTES = 4_000_000

# Bytes that do not decode become NULs, so that one check finds them and binary data alike.
codecs.register_error("llmc.nul", lambda error: ("\0", error.end))


def encoding_of(head: bytes) -> str:
    """Return the encoding of a file that starts with `head`, as chardet finds it."""
    import chardet

    # Given more than one code page to choose from, chardet mistakes short Western text for Baltic or Hebrew.
    found = chardet.detect(head, max_bytes=len(head) or 1, include_encodings=("ascii", *_UNICODE, "cp1252"))["encoding"]
    return "utf-8" if found in (None, "ascii") else codecs.lookup(found).name


class TextReader(io.TextIOWrapper):
    """A text stream with `\\n` line ends. Bytes that are not text raise InputError, with their line, when read."""

    def __init__(
        self,
        source: IO[bytes],
        name: str,
        *,
        encoding: str | None = None,
        head_bytes: int = _HEAD_BYTES,
        warn: Callable[[str], None] = log.warning,
    ) -> None:
        buffered = io.BufferedReader(source, head_bytes)  # type: ignore[type-var]
        super().__init__(buffered, encoding or encoding_of(buffered.peek()), errors="llmc.nul")
        self._name, self._line, self.chars_read = name, 1, 0
        if self.encoding == "cp1252":
            warn(f"{name} is not Unicode, so it is read as Windows-1252. If it is anything else, save it in UTF-8.")

    def read(self, size: int | None = -1, /) -> str:
        return self._checked(super().read(size))

    def readline(self, size: int = -1, /) -> str:  # type: ignore[override]
        return self._checked(super().readline(size))

    def _checked(self, text: str) -> str:
        good, bad, _ = text.partition("\0")
        self._line += good.count("\n")
        if bad:
            raise InputError(
                f"{self._name}, line {self._line}: this is not {self.encoding.upper()} text. {SAVE_AS_TEXT}"
            )
        self.chars_read += len(text)
        return text if self.chars_read > len(text) else text.lstrip("\ufeff")


def open_text(path: str | Path) -> TextReader:
    """Open a text file or a pipe for streaming."""
    return TextReader(open_binary(Path(path)), str(path))


def read_text(path: str | Path, limit: int) -> str:
    """Return the whole text of a file of at most `limit` bytes."""
    with open_binary(Path(path)) as source:
        return read_stream(source, path, limit)


def read_stream(source: IO[bytes], path: str | Path, limit: int) -> str:
    """Return the whole text of an open stream of at most `limit` bytes, which messages call `path`."""
    data = read_limited(source, path, limit)
    return TextReader(io.BytesIO(data), str(path), head_bytes=len(data) + 1).read()


def read_limited(source: IO[bytes], path: str | Path, limit: int) -> bytes:
    """Return all the bytes of a stream, or raise InputError as soon as they pass `limit`."""
    data = bytearray()
    while len(data) <= limit and (block := source.read(1 << 16)):
        data += block
    if len(data) > limit:
        raise InputError(f"{path} is over the limit of {format_size(limit)} for such a file. Is it the right one?")
    return bytes(data)


def open_binary(path: Path) -> IO[bytes]:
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
