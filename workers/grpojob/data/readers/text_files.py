"""Reading of plain or compressed text files, with limits on row size and compression ratio."""

import io
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TextIO

import pyarrow

from grpojob.errors import UserError

MAX_ROW_CHARACTERS = 64 << 20
MAX_ROW_LINES = 1_000_000
MAX_COMPRESSION_RATIO = 250
RATIO_EXEMPT_BYTES = 64 << 20
CODECS = {".gz": "gzip", ".zst": "zstd"}
_READ_BYTES = 1 << 20


@dataclass(frozen=True)
class ReadLimits:
    """Bounds on the memory that reading a data file can take."""

    max_row_characters: int = MAX_ROW_CHARACTERS
    max_row_lines: int = MAX_ROW_LINES
    """The number of lines that one CSV row may span."""
    ratio_exempt_bytes: int = RATIO_EXEMPT_BYTES
    """The decompressed size up to which any compression ratio is accepted."""


DEFAULT_READ_LIMITS = ReadLimits()


def get_format_suffix(path: Path) -> str:
    """Return the suffix that names the format: `.jsonl` for both `rows.JSONL` and `rows.jsonl.gz`."""
    return (path.with_suffix("") if path.suffix.lower() in CODECS else path).suffix.lower()


def open_text(path: Path) -> TextIO:
    """Open `path` as UTF-8 with an optional byte-order mark, and decompress it if its suffix names a codec."""
    if not (codec := CODECS.get(path.suffix.lower())):
        return path.open(encoding="utf-8-sig")
    return io.TextIOWrapper(pyarrow.CompressedInputStream(path.open("rb"), codec), encoding="utf-8-sig")


def read_lines(path: Path, limits: ReadLimits) -> Iterator[str]:
    """Yield the lines of `path`. Raise UserError for one over `limits.max_row_characters`, without reading it all."""
    max_length = limits.max_row_characters
    with open_text(path) as file:
        for line_number, line in enumerate(iter(partial(file.readline, max_length + 1), ""), 1):
            if len(line) > max_length:
                raise build_row_size_error(path, line_number, limits)
            yield line


def build_row_size_error(path: Path, line_number: int, limits: ReadLimits) -> UserError:
    """Build the error for a row that exceeds `limits.max_row_characters`."""
    return UserError(f"{path}, line {line_number}: the row is over {limits.max_row_characters:,} characters")


def check_compression_ratio(path: Path, compressed_bytes: int, decompressed_bytes: int, limits: ReadLimits) -> None:
    """Raise UserError if the sizes indicate a decompression bomb."""
    if decompressed_bytes > max(limits.ratio_exempt_bytes, MAX_COMPRESSION_RATIO * compressed_bytes):
        raise UserError(
            f"{path} expands to over {MAX_COMPRESSION_RATIO} times its size; if that is intended, store it uncompressed"
        )


def check_compressed_file(path: Path, limits: ReadLimits) -> None:
    """Raise UserError if `path` is a decompression bomb. The data is not parsed, so rejection is fast."""
    if not (codec := CODECS.get(path.suffix.lower())):
        return
    decompressed_bytes = 0
    with path.open("rb") as file, pyarrow.CompressedInputStream(file, codec) as stream:
        while chunk := stream.read(_READ_BYTES):
            decompressed_bytes += len(chunk)
            check_compression_ratio(path, file.tell(), decompressed_bytes, limits)
