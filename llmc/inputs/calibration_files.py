"""Reads calibration files as records, sampling what is too large to load."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from llmc.errors import InputError
from llmc.inputs.calibration_layouts import MAIN_KEYS, is_chat, known_key, records_of
from llmc.inputs.calibration_records import Prompt, Record, Text, is_running_text
from llmc.inputs.calibration_sources import SourceFile, find_calibration
from llmc.inputs.calibration_tables import Row, csv_rows, parquet_rows
from llmc.inputs.json_text import parse_json
from llmc.inputs.sampling import even_sample, lines_at_even_places, read_at_even_places
from llmc.inputs.textfile import TextReader
from llmc.units import format_size

WHOLE_FILE_CHARS = 4_000_000
LONGEST_SAMPLED_LINE = 1_000_000
MAX_JSON_BYTES = 32_000_000
MAX_STREAMED_CHARS = 500_000_000
SAMPLED_PLACES = 256

_LEAST_FILE_CHARS = 16_000
_SEEKABLE_ENCODINGS = ("utf-8", "utf-8-sig", "cp1252")
_ONE_VALUE_A_LINE = re.compile(r"\s*(\{.*\}|\[.*\])[ \t]*\n\s*[{\[]")
_ONE_LIST = re.compile(r'\s*\[\s*[{"]')


@dataclass
class Reading:
    """What to read of a calibration source, and the warnings that reading it gave."""

    preformatted: bool
    chars: int
    """The number of characters to sample from a source that is too large to read whole."""
    excerpt_chars: int
    """The length of each excerpt that is sampled from running text."""
    quick: bool = False
    """Stop early in a file that can only be read from start to end."""
    warnings: list[str] = field(default_factory=list)
    unused_keys: set[str] = field(default_factory=set)


def read_records(source: str, reading: Reading) -> list[Record]:
    """Return the records of a file, folder or shipped set: all of them, or an even sample of a large one."""
    with find_calibration(source, reading.warnings.append) as found:
        files = even_sample(found, lambda file: min(file.size, _LEAST_FILE_CHARS), WHOLE_FILE_CHARS)
        total = sum(file.size for file in files) or 1
        records = [record for file in files for record in _FileReader(file, reading, file.size / total).records()]
    keys = ", ".join(repr(key[:40]) for key in sorted(reading.unused_keys)[:12])
    keys += f" and {len(reading.unused_keys) - 12} more" if len(reading.unused_keys) > 12 else ""
    if not records:
        remedy = f"Move the text under {keys} to {MAIN_KEYS}" if keys else "Add some, or use the shipped set `general`"
        raise InputError(f"{source}: found no text to calibrate on. {remedy}.")
    if keys:
        reading.warnings.append(
            f'{source}: the text under {keys} is left out. To calibrate on it, put it under "context" or "response".'
        )
    return records


def from_word_start(text: str) -> str:
    """Return an excerpt without the broken word that it may begin with."""
    space = re.search(r"\s", text[:40])
    return text[space.start() :] if space else text


class _FileReader:
    """Reads one file within its `share` of the limits, so that a folder takes no more memory than a file."""

    def __init__(self, file: SourceFile, reading: Reading, share: float) -> None:
        def part(limit: int) -> int:
            return max(int(limit * share), min(limit, _LEAST_FILE_CHARS))

        self._file, self._name, self._reading = file, file.name, reading
        self._whole_chars, self._chars = part(WHOLE_FILE_CHARS), part(reading.chars)
        self._streamed_chars = part(WHOLE_FILE_CHARS if reading.quick else MAX_STREAMED_CHARS)
        self._places = max(1, round(SAMPLED_PLACES * share))
        self._encoding = file.encoding
        self._head = ""

    def records(self) -> list[Record]:
        if self._file.format == ".parquet":
            with self._file.open() as file:
                return self._sampled_records(parquet_rows(file, self._name, self._streamed_chars))
        if self._file.format in (".csv", ".tsv"):
            return self._sampled_records(self._table_rows())
        with self._open() as stream:
            self._head = stream.read(self._whole_chars + 1)
        if "json" not in self._file.format:
            found = self._text_records()
        elif self._holds_json_lines():
            # Files joined with `cat` keep their byte-order marks.
            values = ((where, parse_json(line.lstrip("\ufeff"), where, one_line=True)) for where, line in self._lines())
            found = self._value_records(values)
        else:
            return self._sampled_records(self._document_values())
        longest = max(self._reading.excerpt_chars, self._chars // self._places)
        return [record if self._is_whole else record.cropped(longest) for record in found]

    @property
    def _is_whole(self) -> bool:
        return len(self._head) <= self._whole_chars

    @property
    def _seekable_path(self) -> Path | None:
        return self._file.path if self._encoding in _SEEKABLE_ENCODINGS and not self._file.compression else None

    @contextmanager
    def _open(self) -> Iterator[TextReader]:
        with self._file.open() as file:
            warn = self._reading.warnings.append
            stream = TextReader(file, self._name, encoding=self._encoding, head_bytes=self._whole_chars + 8, warn=warn)
            self._encoding = stream.encoding
            yield stream

    def _text_records(self) -> Iterator[Record]:
        lines = [line for line in self._head[:200_000].split("\n") if line.strip()]
        if self._file.format == ".txt" and (self._reading.preformatted or not is_running_text(lines)):
            yield from (Prompt(where, line.strip()) for where, line in self._lines())
        elif self._is_whole:
            yield from [Text(self._head.strip())] if lines else []
        else:
            excerpts = ((offset, text) for offset, text in self._excerpts() if text.strip())
            yield from (Text(from_word_start(text) if offset else text, excerpt=True) for offset, text in excerpts)

    def _excerpts(self) -> Iterable[tuple[int, str]]:
        chars = self._reading.excerpt_chars
        if path := self._seekable_path:
            places = min(max(self._chars // chars, 1), self._file.size // chars + 1)
            return read_at_even_places(path, str(self._encoding), places, chars)
        return even_sample(enumerate(self._streamed(chars, by_line=False)), lambda item: len(item[1]), self._chars)

    def _holds_json_lines(self) -> bool:
        start = self._start(LONGEST_SAMPLED_LINE)
        if _ONE_VALUE_A_LINE.match(start) or not start.strip():
            return True
        return self._file.format != ".json" and not _ONE_LIST.match(start)

    def _start(self, chars: int) -> str:
        if self._is_whole or chars <= len(self._head):
            return self._head
        with self._open() as stream:
            return stream.read(chars)

    def _document_values(self) -> Iterator[tuple[str, object]]:
        text = self._start(MAX_JSON_BYTES + 1) if self._file.size <= MAX_JSON_BYTES else ""
        if max(len(text), self._file.size) > MAX_JSON_BYTES:
            raise InputError(
                f"{self._name} is over the limit of {format_size(MAX_JSON_BYTES)} for one JSON document. "
                "Save it as .jsonl, one record a line, which may be of any size."
            )
        items = enumerate(self._document_items(parse_json(text, self._name)), 1)
        return ((f"{self._name}, record {number}", value) for number, value in items)

    def _document_items(self, document: object) -> list[object]:
        """Return a JSON document's records: itself, its items, or those of a wrapper such as {"data": [...]}."""
        if isinstance(document, dict) and not any(map(known_key, document)):
            lists = [key for key, value in document.items() if isinstance(value, list)]
            if len(lists) == 1:
                self._reading.unused_keys |= {key for key, value in document.items() if isinstance(value, str | dict)}
                document = document[lists[0]]
        return document if isinstance(document, list) and not is_chat(document) else [document]

    def _sampled_records(self, values: Iterable[tuple[str, object]]) -> list[Record]:
        sample = even_sample(values, lambda item: len(str(item[1])), max(self._whole_chars, self._chars))
        return list(self._value_records(sample))

    def _value_records(self, values: Iterable[tuple[str, object]]) -> Iterator[Record]:
        for where, value in values:
            yield from records_of(
                value, where, preformatted=self._reading.preformatted, unused=self._reading.unused_keys
            )

    def _lines(self) -> Iterator[tuple[str, str]]:
        """Yield the place and text of each non-blank line, or of a sample of them if the file is large."""
        if self._is_whole:
            # Not splitlines(), which also breaks at characters that a JSON string may hold.
            lines = enumerate(self._head.split("\n"), 1)
            yield from ((f"{self._name}, line {number}", line) for number, line in lines if line.strip())
            return
        found = False
        for place, line in self._sampled_lines():
            if len(line) >= LONGEST_SAMPLED_LINE:
                self._reading.warnings.append(
                    f"{self._name}: lines longer than {LONGEST_SAMPLED_LINE:,} characters are left out."
                )
            elif line.strip():
                found = True
                yield f"{self._name}, {place}", line
        if not found and self._head.strip():
            raise InputError(
                f"{self._name}: its lines are longer than {LONGEST_SAMPLED_LINE:,} characters. Put one prompt or "
                "record on each line, or give running text as a .txt file with no preformatter."
            )

    def _sampled_lines(self) -> Iterator[tuple[str, str]]:
        if path := self._seekable_path:
            chars = self._chars // self._places + 1
            lines = lines_at_even_places(path, str(self._encoding), self._places, chars, LONGEST_SAMPLED_LINE)
            return ((f"a line after byte {offset}", line) for offset, line in lines)
        numbered = enumerate(self._streamed(LONGEST_SAMPLED_LINE, by_line=True), 1)
        # Only the start of a long line is used, so its size is capped. The cap keeps the sample to about 32 such lines.
        most = max(self._reading.excerpt_chars, self._chars // 32)
        sample = even_sample(numbered, lambda item: min(len(item[1]), most), self._chars)
        return ((f"line {number}", line) for number, line in sample)

    def _table_rows(self) -> Iterator[Row]:
        with self._open() as stream:
            for row in csv_rows(stream, self._name, LONGEST_SAMPLED_LINE, self._reading.warnings.append):
                yield row
                if self._is_past_limit(stream):
                    return

    def _streamed(self, chars: int, *, by_line: bool) -> Iterator[str]:
        """Yield pieces of `chars` characters, or lines cut off at that many, up to the limit for streamed files."""
        with self._open() as stream:
            read, inside_line = stream.readline if by_line else stream.read, False
            while not self._is_past_limit(stream) and (piece := read(chars)):
                if not inside_line:
                    yield piece
                inside_line = by_line and not piece.endswith("\n")

    def _is_past_limit(self, stream: TextReader) -> bool:
        if stream.chars_read <= self._streamed_chars:
            return False
        self._reading.warnings.append(
            f"{self._name}: only its first {self._streamed_chars:,} characters are sampled. "
            "An uncompressed .jsonl or .txt file in UTF-8 is sampled to its end."
        )
        return True
