"""The reader of CSV and TSV files. Every cell is text, so a row's types do not depend on the other rows."""

import csv
import io
import itertools
import logging
import re
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from grpojob.data.columns import normalize_name
from grpojob.data.readers.csv_numbers import AmbiguousNumberChecker, convert_cell, normalize_number
from grpojob.data.readers.text_files import (
    ReadLimits,
    build_row_size_error,
    get_format_suffix,
    open_text,
    read_lines,
)
from grpojob.data.record_chunks import CompressedBatch, RecordChunk, split_into_chunks
from grpojob.errors import UserError

log = logging.getLogger(__name__)
MAX_LINES_BEFORE_HEADER = 20
MAX_CSV_COLUMNS = 16_384  # as in Excel


@dataclass(frozen=True)
class _Header:
    names: list[str]
    delimiter: str
    line_number: int
    is_padded: bool
    """Whether spaces follow its delimiters. Otherwise, spaces at the start of a cell are part of the value."""


def read_delimited(path: Path, limits: ReadLimits, expected_columns: Sequence[str]) -> Iterator[RecordChunk]:
    """Read the rows below the header, which is the first line that has one of `expected_columns`."""
    csv.field_size_limit(limits.max_row_characters)
    if not (header := _find_header(path, limits, expected_columns)):
        return
    # A quoted name may continue on the next lines.
    header_lines = itertools.islice(
        read_lines(path, limits), header.line_number - 1, header.line_number + limits.max_row_lines
    )
    try:
        header = replace(header, names=_parse_names(header_lines, header.delimiter))
    except csv.Error as error:
        raise UserError(f"{path}, line {header.line_number}: the row has unbalanced quotes: {error}") from None
    name_counts = Counter(name.casefold() for name in header.names)
    if duplicates := [name for name in header.names if name and name_counts[name.casefold()] > 1]:
        raise UserError(f"{path}: two columns are named {duplicates[0]!r}; rename one")
    number_checker = AmbiguousNumberChecker(path)
    for chunk in split_into_chunks(_read_rows(path, limits, header)):
        line_numbers, texts, table = zip(*chunk, strict=True)
        if header.delimiter == ";":
            number_checker.check_rows(line_numbers, table)
        records = [*map(dict, map(zip, itertools.repeat(header.names), table))]
        compressed_texts = CompressedBatch.from_texts(texts)
        yield RecordChunk(
            records=records,
            unit="line",
            positions=array("q", line_numbers),
            fetch_record=partial(_fetch_record, compressed_texts, header),
        )


def _find_header(path: Path, limits: ReadLimits, expected_columns: Sequence[str]) -> _Header | None:
    """Skip titles and Excel's `sep=` line. Return the first line if no line has the expected columns."""
    delimiters = "\t,;" if get_format_suffix(path) == ".tsv" else ",;\t"
    expected_names = set(map(normalize_name, expected_columns))
    numbered_lines = (item for item in enumerate(read_lines(path, limits), 1) if item[1].strip(f" \n{delimiters}"))
    skipped: list[_Header] = []
    for line_number, line in itertools.islice(numbered_lines, MAX_LINES_BEFORE_HEADER + 1):
        if not skipped and (declaration := re.fullmatch(r'"?sep=(.)"?[,;\s]*', line, re.IGNORECASE)):
            delimiters = declaration[1]
            continue
        delimiter = max(delimiters, key=line.count)
        if line.count(delimiter) >= MAX_CSV_COLUMNS:
            raise UserError(f"{path}, line {line_number}: it has over {MAX_CSV_COLUMNS:,} columns")
        names = _parse_names([line], delimiter)
        header = _Header(names=names, delimiter=delimiter, line_number=line_number, is_padded=f"{delimiter} " in line)
        match_count = len(expected_names & set(map(normalize_name, names)))
        # A data row may have a cell that equals a column's name, but it is no wider than its header.
        is_widest = all(_count_names(header) > _count_names(title) for title in skipped)
        if match_count > 1 or (match_count and is_widest):
            if skipped:
                log.warning("%s: the header is on line %d; the lines above it are skipped", path, line_number)
            return header
        skipped.append(header)
    return next((header for header in skipped if _count_names(header) > 1), skipped[0] if skipped else None)


def _parse_names(lines: Iterable[str], delimiter: str) -> list[str]:
    return [name.strip() for name in next(csv.reader(lines, delimiter=delimiter, skipinitialspace=True))]


def _count_names(header: _Header) -> int:
    return sum(map(bool, header.names))


def _read_rows(path: Path, limits: ReadLimits, header: _Header) -> Iterator[tuple[int, str, list[str]]]:
    """Yield each row's line number, its source text, and its cells without leading spaces."""
    row_lines: list[str] = []
    line_number = header.line_number
    row_length = 0
    column_count = len(header.names)
    is_tab_separated = header.delimiter == "\t"
    max_row_characters = limits.max_row_characters
    max_row_lines = limits.max_row_lines

    def record_lines() -> Iterator[str]:
        nonlocal row_length
        with open_text(path) as file:
            for _ in range(header.line_number - 1):
                file.readline()
            while line := file.readline(max_row_characters + 1):
                row_lines.append(line)
                row_length += len(line)
                if row_length > max_row_characters:
                    raise build_row_size_error(path, line_number, limits)
                yield line
                # If the reader asks for more and `row_lines` has not been cleared, the row continues.
                if row_lines and len(row_lines) >= max_row_lines:
                    raise csv.Error(f"a cell is still open after {max_row_lines:,} lines")

    try:
        for cells in csv.reader(record_lines(), delimiter=header.delimiter, skipinitialspace=True, strict=True):
            if line_number > header.line_number and cells and (cells[0].strip() or any(map(str.strip, cells))):
                needs_check = len(cells) != column_count or is_tab_separated
                if needs_check and (error_message := _find_row_error(cells, row_lines, header)):
                    raise UserError(f"{path}, line {line_number}: {error_message}")
                yield line_number, "".join(row_lines), cells
            line_number += len(row_lines)
            row_length = 0
            row_lines.clear()
    except csv.Error as error:
        raise UserError(f"{path}, line {line_number}: the row has unbalanced quotes: {error}") from None


def _find_row_error(cells: list[str], lines: list[str], header: _Header) -> str | None:
    """Describe why the row that was parsed from `lines` is invalid or ambiguous."""
    column_count = len(header.names)
    if len(cells) != column_count and (len(cells) < column_count or any(cells[column_count:])):
        return f"it has {len(cells)} cells, and the header has {column_count}"
    if header.delimiter == "\t" and len(lines) > 1 and column_count > 1:
        # Many programs write TSV without quoting, so a quote at the start of a cell may be part of its text.
        ends = (lines[0], lines[-1])
        if all(line.count("\t") >= column_count - 1 for line in ends) and not lines[-1].startswith("\t"):
            return (
                f"a quoted cell spans {len(lines)} lines that could each be a row; if they are rows, enclose each cell "
                "that has a quote in quotes and double its own quotes, and otherwise save the file as CSV or JSONL"
            )
    return None


def _fetch_record(texts: CompressedBatch, header: _Header, index: int) -> dict[str, str]:
    text = texts.get_row(index)["text"]
    cells = next(csv.reader([text], delimiter=header.delimiter, skipinitialspace=True))
    if not header.is_padded:
        cells = _restore_indentation(cells, text, header.delimiter)
    if header.delimiter == ";":  # spreadsheets use semicolons where the comma is the decimal mark
        cells = [*map(normalize_number, cells)]
    return dict(zip(header.names, map(convert_cell, cells), strict=False))


def _restore_indentation(cells: list[str], text: str, delimiter: str) -> list[str]:
    """Restore the leading spaces of unquoted cells. Spaces before an opening quote remain padding."""
    verbatim_cells = next(csv.reader(io.StringIO(text), delimiter=delimiter))
    return [
        verbatim if verbatim.lstrip(" ") == cell else cell
        for cell, verbatim in itertools.zip_longest(cells, verbatim_cells[: len(cells)], fillvalue="")
    ]
