"""Reads the rows of CSV, TSV and Parquet files as objects, a few at a time."""

import csv
from collections.abc import Callable, Iterator
from itertools import chain, count, islice
from typing import IO, Any

from llmc.errors import InputError
from llmc.inputs.calibration_layouts import MAIN_KEYS, known_key
from llmc.inputs.sampling import rank, spread

Row = tuple[str, dict[str, Any]]
"""A row's location for messages, and its cells by column."""

_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"
_HEADER_SEARCH_LINES = 50
_BATCH_BYTES = 1 << 20
_SAMPLED_ROWS = 50_000


def csv_rows(stream: IO[str], name: str, longest_cell: int, warn: Callable[[str], None]) -> Iterator[Row]:
    """Yield the rows below the header, which is the first line with the most column names that llmc knows."""
    lines = _lines(stream, name, longest_cell)
    head = list(islice(lines, _HEADER_SEARCH_LINES))
    if not any(line.strip() for line in head):
        return
    if head[0].startswith("```"):
        raise InputError(f"{name}, line 1: remove the Markdown fence (```) around the table.")
    start, delimiter, header = _find_header(head, name)
    if any(any(map(str.isalpha, line)) and not line.lower().lstrip('"').startswith("sep=") for line in head[:start]):
        warn(f"{name}: the header is on line {start + 1}, and the text above it is left out.")
    columns = [cell or f"column {number}" for number, cell in enumerate(header, 1)]
    columns = [cell if cell not in columns[:index] else f"{cell} ({index + 1})" for index, cell in enumerate(columns)]
    reader = csv.reader(chain(head[start + 1 :], lines), delimiter=delimiter, skipinitialspace=True, strict=True)
    usual_limit = csv.field_size_limit(longest_cell)
    try:
        while True:
            where = f"{name}, line {start + reader.line_num + 2}"
            if (cells := next(reader, None)) is None:
                return
            if any(cell.strip() for cell in cells[len(columns) :]):
                raise InputError(
                    f"{where}: the row has {len(cells)} cells, and the header {len(columns)}. "
                    f"Put a cell that holds {delimiter!r} in double quotes."
                )
            if any(cells) and _names(cells) != header:
                yield where, dict(zip(columns, chain(cells, [""] * len(columns)), strict=False))
    except csv.Error as error:
        raise InputError(
            f"{where}: a cell's double quotes do not pair up, or it has over {longest_cell:,} characters ({error}). "
            'Put the whole cell in double quotes, and write each one inside it twice ("").'
        ) from None
    finally:
        csv.field_size_limit(usual_limit)


def _lines(stream: IO[str], name: str, longest: int) -> Iterator[str]:
    for number in count(1):
        if not (line := stream.readline(longest)):
            return
        if len(line) == longest:
            raise InputError(
                f"{name}, line {number} is longer than {longest:,} characters. Split it, or save it as a .txt file."
            )
        yield line


def _find_header(lines: list[str], name: str) -> tuple[int, str, list[str]]:
    """Return the header's line index, its delimiter and its cells."""
    candidates = [
        (index, delimiter, _names(next(csv.reader([line[:10_000]], delimiter=delimiter, skipinitialspace=True), [])))
        for index, line in enumerate(lines)
        for delimiter in _DELIMITERS
    ]
    index, delimiter, cells = max(candidates, key=lambda found: (_known(found[2]), -found[0], len(found[2])))
    if not _known(cells):
        first = next(line.strip() for line in lines if line.strip())
        raise InputError(
            f"{name}: no header names a column of text; the first line is {first[:80]!r}. "
            f"Start with a header row, and call the column {MAIN_KEYS}."
        )
    # In a one-column file, commas in the text are often left unquoted.
    return index, delimiter if len(cells) > 1 else _NO_DELIMITER, cells


def _names(cells: list[str]) -> list[str]:
    return [cell.lstrip("\ufeff").strip() for cell in cells]


def _known(cells: list[str]) -> int:
    return len({known_key(cell) for cell in cells} - {None})


def parquet_rows(file: IO[bytes], name: str, most_bytes: int) -> Iterator[Row]:
    """Yield evenly spread rows, from as many evenly spread row groups as hold about `most_bytes` uncompressed."""
    import pyarrow
    import pyarrow.parquet

    try:
        # Without a buffer size, each column of a row group is read whole.
        table = pyarrow.parquet.ParquetFile(file, buffer_size=_BATCH_BYTES, pre_buffer=False)
        groups = [table.metadata.row_group(index) for index in range(table.num_row_groups)]
        chosen: list[int] = []
        for index in spread(range(len(groups))):
            if most_bytes > 0 and groups[index].num_rows:
                chosen.append(index)
                most_bytes -= groups[index].total_byte_size
        share = _SAMPLED_ROWS / max(1, sum(groups[index].num_rows for index in chosen))
        for index in sorted(chosen):
            first = sum(group.num_rows for group in groups[:index])
            batch_rows = min(max(_BATCH_BYTES * groups[index].num_rows // (groups[index].total_byte_size + 1), 1), 1024)
            for batch in table.iter_batches(batch_rows, row_groups=[index], use_threads=False):
                for row in range(len(batch)):
                    if rank(first + row) < share:
                        yield f"{name}, row {first + row + 1}", batch.slice(row, 1).to_pylist()[0]
                first += len(batch)
    except (pyarrow.ArrowException, UnicodeDecodeError) as error:
        raise InputError(f"{name} is cut short, damaged, or not a Parquet file ({error}). Get it again.") from None
