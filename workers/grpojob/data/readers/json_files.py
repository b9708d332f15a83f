"""The reader of JSONL and JSON files."""

import json
import re
from array import array
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from grpojob.data.readers.text_files import ReadLimits, get_format_suffix, open_text, read_lines
from grpojob.data.record_chunks import CompressedBatch, RecordChunk, split_into_chunks
from grpojob.errors import UserError, get_first_line
from grpojob.utils.dicts import MAX_DEPTH_MESSAGE, MAX_JSON_DEPTH, exceeds_max_depth

_PEEK_CHARACTERS = 4096
_decode_prefix = json.JSONDecoder().raw_decode


def read_json(path: Path, limits: ReadLimits) -> Iterator[RecordChunk]:
    """Read a list of objects or one object per line. Both layouts occur with both suffixes, .json and .jsonl."""
    with open_text(path) as file:
        prefix = file.read(_PEEK_CHARACTERS).lstrip()
    if prefix.startswith("["):
        return _read_list(path)
    if get_format_suffix(path) == ".json" and re.match(r"{\s*\n", prefix):
        raise UserError(f"{path} should hold a list of rows, or a row per line")
    return _read_lines(path, limits)


def _read_lines(path: Path, limits: ReadLimits) -> Iterator[RecordChunk]:
    numbered_lines = (item for item in enumerate(read_lines(path, limits), 1) if not item[1].isspace())
    for chunk in split_into_chunks(numbered_lines):
        line_numbers, lines = zip(*chunk, strict=True)
        records = [_parse_line(line, path, line_number) for line_number, line in chunk]
        compressed_lines = CompressedBatch.from_texts(lines)
        yield RecordChunk(
            records=records,
            unit="line",
            positions=array("q", line_numbers),
            fetch_record=partial(_fetch_record, compressed_lines),
        )


def _read_list(path: Path) -> Iterator[RecordChunk]:
    with open_text(path) as file:
        records = _parse_json(file.read(), path)
    if exceeds_max_depth(records, MAX_JSON_DEPTH + 1):
        row_number = next(index for index, record in enumerate(records, 1) if exceeds_max_depth(record))
        raise UserError(f"{path}, row {row_number}: {MAX_DEPTH_MESSAGE}")
    yield RecordChunk(
        records=records, unit="row", positions=range(1, len(records) + 1), fetch_record=records.__getitem__
    )


def _fetch_record(lines: CompressedBatch, index: int) -> Any:
    return json.loads(lines.get_row(index)["text"])


def _parse_line(line: str, path: Path, line_number: int) -> Any:
    try:
        record, end = _decode_prefix(line)  # a third faster than `json.loads`, which also scans for whitespace
    except (ValueError, RecursionError):
        end = 0
    if not end or line[end:] != "\n":
        record = _parse_json(line, path, line_number)
    # Searching for brackets is faster than traversing the record, and rules out deep nesting in nearly every row.
    is_flat = "[" not in line and line.find("{", 1) < 0
    if not is_flat and line.count("[") + line.count("{") > MAX_JSON_DEPTH and exceeds_max_depth(record):
        raise UserError(f"{path}, line {line_number}: {MAX_DEPTH_MESSAGE}")
    return record


def _parse_json(text: str, path: Path, line_number: int | None = None) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise UserError(f"{path}, line {line_number or error.lineno}: not valid JSON: {error.msg}") from None
    except RecursionError:
        raise UserError(f"{path}, line {line_number or 1}: {MAX_DEPTH_MESSAGE}") from None
    except ValueError as error:
        raise UserError(f"{path}, line {line_number or 1}: {get_first_line(error)}") from None
