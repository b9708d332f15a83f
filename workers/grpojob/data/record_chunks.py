"""Compressed in-memory storage of a dataset's records.

Each record is parsed once for validation. Afterwards its chunk is kept as a compressed Arrow batch, and the record is
converted again on access. JSONL and CSV rows are stored as their source text: Arrow's readers for those formats infer
one type per column, so they reject or alter a column of mixed types.
"""

import itertools
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple, Self

import pyarrow

CHUNK_ROW_COUNT = 512
CHUNK_BYTES = 8 << 20
_WRITE_OPTIONS = pyarrow.ipc.IpcWriteOptions(compression=pyarrow.Codec("zstd", compression_level=-1), use_threads=False)
_READ_OPTIONS = pyarrow.ipc.IpcReadOptions(use_threads=False)


class RecordChunk(NamedTuple):
    """Consecutive records of a data source."""

    records: list[Any]
    """The parsed records, which `RowDataset` releases after validation."""
    unit: str
    """What `positions` counts: "line" or "row"."""
    positions: Sequence[int]
    """The one-based position of each record in the source, for error messages."""
    fetch_record: Callable[[int], Any]
    """A function that returns the record at an index within the chunk."""


def split_into_chunks[Item: tuple[Any, ...]](items: Iterable[Item]) -> Iterator[list[Item]]:
    """Group tuples of `(line_number, text, ...)` into lists that end at `CHUNK_ROW_COUNT` or `CHUNK_BYTES`."""
    chunk: list[Item] = []
    text_length = 0
    for item in items:
        chunk.append(item)
        text_length += len(item[1])
        if text_length >= CHUNK_BYTES or len(chunk) == CHUNK_ROW_COUNT:
            yield chunk
            chunk = []
            text_length = 0
    if chunk:
        yield chunk


class CompressedBatch:
    """An Arrow record batch, stored as a compressed IPC stream."""

    def __init__(self, batch: pyarrow.RecordBatch) -> None:
        sink = pyarrow.BufferOutputStream()
        with pyarrow.ipc.new_stream(sink, batch.schema, options=_WRITE_OPTIONS) as writer:
            writer.write(batch)
        self._stream = sink.getvalue().to_pybytes()  # a copy, because the sink's buffer keeps its spare capacity

    @classmethod
    def from_texts(cls, texts: Iterable[str]) -> Self:
        """Store `texts` as a batch with the one column `text`."""
        # Built from buffers, because `pyarrow.array` imports pandas, which would slow down startup.
        values = [*map(str.encode, texts)]
        offsets = array("i", itertools.accumulate(map(len, values), initial=0))
        column = pyarrow.StringArray.from_buffers(
            len(values), pyarrow.py_buffer(offsets), pyarrow.py_buffer(b"".join(values))
        )
        return cls(pyarrow.RecordBatch.from_arrays([column], ["text"]))

    def get_row(self, index: int) -> dict[str, Any]:
        """Return the row at `index` as Python values, by column name."""
        row: dict[str, Any] = _decompress_batch(self._stream).slice(index, 1).to_pylist()[0]
        return row


@lru_cache(maxsize=8)
def _decompress_batch(stream: bytes) -> pyarrow.RecordBatch:
    return pyarrow.ipc.open_stream(stream, options=_READ_OPTIONS).read_next_batch()
