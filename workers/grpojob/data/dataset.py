"""Random access to the rows of one data source."""

import bisect
import hashlib
import logging
from collections.abc import Iterator
from typing import Any

from pydantic import ValidationError

from grpojob.data.columns import is_missing
from grpojob.data.readers.sources import read_chunks
from grpojob.data.readers.text_files import DEFAULT_READ_LIMITS, ReadLimits
from grpojob.data.record_chunks import RecordChunk
from grpojob.data.schema import InvalidRowError, Row, RowSchema, find_unused_inputs
from grpojob.errors import UserError
from grpojob_api.enums import Split
from grpojob_api.spec.data import DataSource, DataSpec
from grpojob_api.spec.sampling import EvalSamplingSpec, SamplingSpec
from grpojob_api.validation import format_validation_error

log = logging.getLogger(__name__)


class RowDataset:
    """The rows of one source, with ids from `first_id`. A `Row` is built only when it is accessed.

    The constructor validates every record, and raises UserError with the location of the first invalid one.
    """

    def __init__(
        self,
        data: DataSpec,
        source: DataSource,
        split: Split,
        *,
        first_id: int = 0,
        needs_prompt: bool = True,
        limits: ReadLimits = DEFAULT_READ_LIMITS,
    ) -> None:
        self.path = source.path
        self.data_sources: dict[str | None, int] = {}
        """The index of the first row of each `data_source`."""
        self.missing_label_errors: dict[str | None, str] = {}
        """For each `data_source` that has rows without a label, the error message about the first."""
        self.max_new_tokens = 0
        """The largest `maxNewTokens` among the rows' sampling overrides."""
        self.first_image_location: str | None = None
        """The location of the first row that has images."""
        self.unused_inputs: dict[str, str] = {}
        """The first location of each column that looks like model input but is not sent to the model."""
        self._first_id = first_id
        self._schema = RowSchema(data, source, needs_prompt=needs_prompt)
        self._base_sampling = SamplingSpec(maxNewTokens=1) if split is Split.TRAIN else EvalSamplingSpec(maxNewTokens=1)
        self._chunks: list[RecordChunk] = []
        self._chunk_offsets = [0]
        self._digest = hashlib.sha256()

        default_split = "train" if split is Split.TRAIN else "test"
        for chunk in read_chunks(source, default_split, self._schema.expected_columns, limits):
            self._validate_chunk(chunk)
            self._chunks.append(chunk._replace(records=[]))
            self._chunk_offsets.append(self._chunk_offsets[-1] + len(chunk.records))
        if not len(self):
            raise UserError(f"{source.path} has no rows")
        if needs_prompt:
            for name, location in self.unused_inputs.items():
                log.warning("%s: %r looks like model input, but is not sent to the model", location, name)

    def __len__(self) -> int:
        return self._chunk_offsets[-1]

    def __getitem__(self, index: int) -> Row:
        chunk_index = bisect.bisect(self._chunk_offsets, index) - 1
        chunk = self._chunks[chunk_index]
        offset = index - self._chunk_offsets[chunk_index]
        location = self._format_location(chunk, offset)
        try:
            return self._schema.build_row(chunk.fetch_record(offset), self._first_id + index, location)
        except (InvalidRowError, ValueError) as error:
            raise UserError(f"{location}: {error}") from None

    def __iter__(self) -> Iterator[Row]:
        return map(self.__getitem__, range(len(self)))

    def sample_evenly(self, max_count: int) -> Iterator[Row]:
        """Yield up to `max_count` evenly spaced rows."""
        row_count = min(max_count, len(self))
        return (self[index * len(self) // row_count] for index in range(row_count))

    @property
    def fingerprint(self) -> str:
        """The SHA-256 of the prompts and labels. It excludes tokens, because some chat templates render the date.

        Run directories store it, so it covers the values before decoding and must not change for the same file.
        """
        return self._digest.hexdigest()

    def _validate_chunk(self, chunk: RecordChunk) -> None:
        """Validate the records of `chunk`, and add them to the fingerprint and the dataset's statistics."""
        extract_fields = self._schema.extract_fields
        digest_inputs: list[str] = []
        for offset, record in enumerate(chunk.records):
            try:
                fields = extract_fields(record)
                if fields.sampling:
                    self._validate_sampling(fields.sampling)
                if fields.has_images:
                    row = self._schema.build_row(record, 0, self._format_location(chunk, offset))
                    self.first_image_location = self.first_image_location or row.location
                if fields.names.possible_inputs or fields.names.gym:
                    for name in find_unused_inputs(record, fields, self.unused_inputs):
                        self.unused_inputs.setdefault(name, self._format_location(chunk, offset))
            except (InvalidRowError, ValueError) as error:
                raise UserError(f"{self._format_location(chunk, offset)}: {error}") from None
            data_source = fields.data_source
            if data_source not in self.data_sources:
                self.data_sources[data_source] = len(self) + offset
            if is_missing(fields.label) and data_source not in self.missing_label_errors:
                location = self._format_location(chunk, offset)
                self.missing_label_errors[data_source] = f"{location}: {self._schema.describe_missing_label(record)}"
            prompt = fields.stored_prompt
            digest_inputs += (prompt if isinstance(prompt, str) else _serialize_prompt(prompt), str(fields.label))
        self._digest.update("\0".join([*digest_inputs, ""]).encode(errors="replace"))

    def _validate_sampling(self, overrides: dict[str, Any]) -> None:
        try:
            sampling = self._base_sampling.with_overrides(overrides)
        except ValidationError as error:
            raise InvalidRowError(f"sampling.{format_validation_error(error, type(self._base_sampling))}") from None
        self.max_new_tokens = max(self.max_new_tokens, sampling.max_new_tokens)

    def _format_location(self, chunk: RecordChunk, offset: int) -> str:
        return f"{self.path}, {chunk.unit} {chunk.positions[offset]}"


def _serialize_prompt(prompt: Any) -> str:
    if not isinstance(prompt, list):
        return "" if prompt is None else str(prompt)
    try:
        return "\0".join([f"{message['role']}\0{message.get('content')}" for message in prompt])
    except (KeyError, TypeError):  # Responses items, or messages as JSON text
        return str(prompt)
