"""Reads a calibration file as records, sampling one that is too large to load."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from llmc.errors import InputError
from llmc.inputs.calibration_records import Prompt, Record, Text, is_running_text, record_from_json
from llmc.inputs.json_text import parse_json
from llmc.inputs.sampling import lines_at_even_places, read_at_even_places
from llmc.inputs.textfile import open_text, read_text
from llmc.shipped_files import shipped_folder
from llmc.units import format_size

WHOLE_FILE_CHARS = 4_000_000
LONGEST_SAMPLED_LINE = 1_000_000
MAX_JSON_BYTES = 32_000_000
SAMPLED_PLACES = 256

_JSON_LINES_SUFFIXES = (".jsonl", ".ndjson")
_SUFFIXES = (".txt", ".json", *_JSON_LINES_SUFFIXES)
_ONE_OBJECT_A_LINE = re.compile(r"\s*\{.*\}[ \t]*\n\s*\{")
_ONE_LIST = re.compile(r'\s*\[\s*[{"]')


def find_calibration(source: str) -> Path:
    """The file that `source` names: a path, or else a shipped set."""
    path = Path(source)
    shipped = {file.stem: file for file in shipped_folder("calibration_data").glob("*.jsonl")}
    if path.suffix.lower() in _SUFFIXES and path.is_file():
        return path
    if source.lower() in shipped:
        return shipped[source.lower()]
    if not path.exists():
        problem = "no such calibration file"
    elif not path.is_file():
        problem = "not a regular file"
    else:
        problem = "not a kind of file that llmc calibrates on"
    raise InputError(
        f"{source}: {problem}. Give a .txt, .jsonl or .json file, or a shipped set ({', '.join(sorted(shipped))})."
    )


def read_records(path: Path, *, preformatted: bool, chars: int, excerpt_chars: int) -> list[Record]:
    """A file's records. Of a huge file, about `chars` characters or more, running text in `excerpt_chars` pieces."""
    if path.suffix.lower() == ".json":
        found = _json_records(path, preformatted)
    else:
        with open_text(path) as stream:
            head = stream.read(WHOLE_FILE_CHARS + 1)
        if path.suffix.lower() == ".txt":
            found = _txt_records(path, head, preformatted, chars, excerpt_chars)
        elif _ONE_LIST.match(head):
            found = _json_records(path, preformatted)
        else:
            found = _json_line_records(_lines(path, head, chars), preformatted)
        if len(head) > WHOLE_FILE_CHARS:
            longest = max(excerpt_chars, chars // SAMPLED_PLACES)
            found = (record and record.cropped(longest) for record in found)
    records = [record for record in found if record]
    if not records:
        raise InputError(f"{path}: found no text to calibrate on. Add some, or use the shipped set `general`.")
    return records


def _txt_records(path: Path, head: str, preformatted: bool, chars: int, excerpt_chars: int) -> Iterator[Record | None]:
    if preformatted or not is_running_text([line for line in head[:200_000].split("\n") if line.strip()]):
        yield from (Prompt(where, line.strip()) for where, line in _lines(path, head, chars))
    elif len(head) <= WHOLE_FILE_CHARS:
        yield Text(head.strip())
    else:
        places = min(max(chars // excerpt_chars, 1), path.stat().st_size // excerpt_chars + 1)
        for offset, text in read_at_even_places(path, places, excerpt_chars):
            yield Text(from_word_start(text) if offset else text, excerpt=True) if text.strip() else None


def from_word_start(text: str) -> str:
    """An excerpt without the broken word that it may begin with."""
    space = re.search(r"\s", text[:40])
    return text[space.start() :] if space else text


def _lines(path: Path, head: str, chars: int) -> Iterator[tuple[str, str]]:
    """The place and text of each non-blank line, or of a sample of them if `head` is not the whole file."""
    if len(head) <= WHOLE_FILE_CHARS:
        yield from _numbered_lines(path, head)
        return
    found = False
    for offset, line in lines_at_even_places(path, SAMPLED_PLACES, chars // SAMPLED_PLACES + 1, LONGEST_SAMPLED_LINE):
        if line.strip():
            found = True
            yield f"{path}, a line after byte {offset}", line
    if not found and head.strip():
        raise InputError(
            f"{path}: its lines are longer than {LONGEST_SAMPLED_LINE:,} characters. Put one prompt or record "
            "on each line, or give running text as a .txt file with no preformatter."
        )


def _numbered_lines(path: Path, text: str) -> Iterator[tuple[str, str]]:
    # Not splitlines(), which also breaks at characters that a JSON string may hold.
    for number, line in enumerate(text.split("\n"), 1):
        if line.strip():
            yield f"{path}, line {number}", line


def _json_line_records(lines: Iterable[tuple[str, str]], preformatted: bool) -> Iterator[Record | None]:
    for where, line in lines:
        # Files joined with `cat` keep their byte-order marks.
        value = parse_json(line.lstrip("\ufeff"), where, one_line=True)
        yield record_from_json(value, where, preformatted=preformatted)


def _json_records(path: Path, preformatted: bool) -> Iterator[Record | None]:
    if path.stat().st_size > MAX_JSON_BYTES:
        raise InputError(
            f"{path} is over the limit of {format_size(MAX_JSON_BYTES)} for one JSON document. "
            "Save it as .jsonl, one record a line, which may be of any size."
        )
    text = read_text(path, MAX_JSON_BYTES)
    if not text.strip() or _ONE_OBJECT_A_LINE.match(text):
        yield from _json_line_records(_numbered_lines(path, text), preformatted)
        return
    document = parse_json(text, str(path))
    for number, value in enumerate(document if isinstance(document, list) else [document], 1):
        yield record_from_json(value, f"{path}, record {number}", preformatted=preformatted)
