"""Encoding and reading of the JSON Lines files of a run directory.

`scan_lines` is the only reader. A resume, the report and `grpojob.notebook` pass it different parsers, because a
resume must keep a line that lacks a key which only the report needs.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import cast

import orjson
from pydantic import BaseModel, ConfigDict

from grpojob.errors import UserError
from grpojob.types import Record
from grpojob_api.enums import StopReason


@dataclass(frozen=True, kw_only=True, slots=True)
class JournalLine[T]:
    """One non-blank line of a JSON Lines file, with the result of parsing it."""

    line_number: int
    """Starts at 1, and counts blank lines."""
    text: bytes
    """The stored bytes, without the newline."""
    is_complete: bool
    """False for a last line without a newline: it is being written, or a kill or `max_bytes` truncated it."""
    record: T | None
    """None if the line is invalid."""
    error: str | None
    """The parser's message, if the line is invalid."""


class _ResumeSchema(BaseModel):
    """The keys of `metrics.jsonl` and `eval.jsonl` that a resumed run reads."""

    model_config = ConfigDict(allow_inf_nan=False)

    step: int
    stop_reasons: dict[StopReason, int]
    reward_mean: float | None = None
    episodes: int = 0
    unscored: int = 0
    dropped_prompts: int = 0
    trained_tokens: int = 0
    skipped_updates: int = 0
    inputs: dict[str, str] = {}


def scan_lines[T](path: Path, parse: Callable[[bytes], T], max_bytes: int = -1) -> list[JournalLine[T]]:
    """Parse each non-blank line within the first `max_bytes` of `path`.

    A line is invalid if `parse` raises `ValueError` or `RecursionError`. A missing file has no lines, since users may
    delete rollout files and a run of an earlier release has no timeline.
    """
    try:
        with path.open("rb") as file:
            texts = file.read(max_bytes).split(b"\n")
    except FileNotFoundError:
        return []
    lines = []
    for line_number, text in enumerate(texts, start=1):
        if not text.strip():
            continue
        try:
            record, message = parse(text), None
        except (ValueError, RecursionError) as error:
            record, message = None, str(error)
        is_complete = line_number < len(texts)
        lines.append(
            JournalLine(line_number=line_number, text=text, is_complete=is_complete, record=record, error=message)
        )
    return lines


def parse_summary_record(text: bytes) -> Record:
    """Parse a line of `metrics.jsonl` or `eval.jsonl`. Raise `ValueError` if a resumed run cannot use it."""
    record: Record = json.loads(text)
    validated_fields = _ResumeSchema.model_validate(record).model_dump(mode="json", exclude_unset=True)
    return record | validated_fields


def read_records(path: Path) -> list[Record]:
    """Return the records on the complete lines of `path`. Raise `UserError` if one of them is not JSON."""
    records: list[Record] = []
    for line in scan_lines(path, json.loads):
        if not line.is_complete:
            continue
        if line.error is not None:
            raise UserError(f"{path} is damaged: line {line.line_number} is not JSON ({line.error}); fix or delete it")
        records.append(cast(Record, line.record))
    return records


def encode_record(record: Record, indent: int | None = None) -> bytes:
    """Return `record` as UTF-8 JSON with a final newline. A lone surrogate, which UTF-8 cannot encode, becomes `?`."""
    return json.dumps(record, ensure_ascii=False, indent=indent, default=str).encode(errors="replace") + b"\n"


def encode_episode_record(record: Record) -> bytes:
    """Encode a line of a rollout file with orjson, which is several times faster than `encode_record`."""
    try:
        return orjson.dumps(record, option=orjson.OPT_APPEND_NEWLINE)
    except TypeError:  # orjson rejects lone surrogates, integers over 64 bits, non-string keys and unknown types
        return encode_record(record)
