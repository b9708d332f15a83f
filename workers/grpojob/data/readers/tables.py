"""The readers of Arrow data: Parquet files, dataset directories and hub datasets."""

import json
from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow

from grpojob.data.readers.text_files import ReadLimits, check_compression_ratio
from grpojob.data.record_chunks import CHUNK_BYTES, CHUNK_ROW_COUNT, CompressedBatch, RecordChunk
from grpojob.errors import UserError, get_first_line
from grpojob.utils.hub_retry import call_with_retries

type Converter = Callable[[Any], Any]


def read_parquet(path: Path, limits: ReadLimits) -> Iterator[RecordChunk]:
    """Read a Parquet file. Raise UserError if it is invalid, or its metadata indicates a decompression bomb."""
    from pyarrow.parquet import ParquetFile

    try:
        with path.open("rb") as file:
            table = ParquetFile(file, pre_buffer=False, buffer_size=1 << 20)
            row_groups = map(table.metadata.row_group, range(table.num_row_groups))
            decompressed_bytes = sum(group.total_byte_size for group in row_groups)
            check_compression_ratio(path, path.stat().st_size, decompressed_bytes, limits)
            yield from _build_chunks(table.iter_batches(CHUNK_ROW_COUNT))
    except pyarrow.ArrowException as error:
        raise UserError(f"{path} is not a Parquet file: {get_first_line(error)}") from None


def read_dataset(path: Path, name: str | None, split: str) -> Iterator[RecordChunk]:
    """Read `split` of a `datasets` directory or hub id, in the configuration `name`. Failed downloads are retried."""
    load = partial(_load_dataset, path, name, split)
    rows = load() if path.is_dir() else call_with_retries(load, f"the dataset {path}")
    tables = rows.with_format("arrow").iter(CHUNK_ROW_COUNT)
    return _build_chunks(batch for table in tables for batch in table.to_batches())


def _load_dataset(path: Path, name: str | None, split: str) -> Any:
    """Raise UserError for an invalid dataset or setting, and propagate the errors of a download."""
    import datasets
    from datasets.exceptions import DatasetNotFoundError, DatasetsError

    datasets.disable_progress_bars()
    try:
        if (path / "state.json").exists() or (path / "dataset_dict.json").exists():  # from `save_to_disk`
            saved = datasets.load_from_disk(str(path))
            return saved[split] if isinstance(saved, dict) else saved
        return datasets.load_dataset(str(path), name, split=split)
    except (OSError, RuntimeError, ValueError, KeyError, DatasetsError) as error:
        is_content_error = (
            isinstance(error, ValueError | KeyError | DatasetsError | datasets.data_files.EmptyDatasetError)
            or "scripts are no longer supported" in str(error)  # a plain RuntimeError
        )
        if path.is_dir() or (is_content_error and not isinstance(error, DatasetNotFoundError)):
            raise UserError(f"cannot read the dataset {path}: {get_first_line(error.__cause__ or error)}") from None
        raise


def _build_chunks(batches: Iterable[Any]) -> Iterator[RecordChunk]:
    first_row_number = 1
    build_converter = cache(_build_converter)
    for batch in _split_large_batches(batches):
        compressed_rows = CompressedBatch(batch)
        yield RecordChunk(
            records=batch.to_pylist(),
            unit="row",
            positions=range(first_row_number, first_row_number + len(batch)),
            fetch_record=partial(_fetch_record, compressed_rows, build_converter(pyarrow.struct(batch.schema))),
        )
        first_row_number += len(batch)


def _split_large_batches(batches: Iterable[Any]) -> Iterator[Any]:
    """Keep chunks near `CHUNK_BYTES`, because fetching one row decompresses its whole chunk."""
    for batch in batches:
        if batch.get_total_buffer_size() <= CHUNK_BYTES:  # an upper bound, and much faster than `nbytes`
            yield batch
            continue
        row_count = max(1, len(batch) * CHUNK_BYTES // max(batch.nbytes, 1))
        yield from (batch.slice(start, row_count) for start in range(0, len(batch), row_count))


def _fetch_record(batch: CompressedBatch, convert: Converter | None, index: int) -> Any:
    return _apply_converter(convert, batch.get_row(index))


def _build_converter(data_type: Any) -> Converter | None:
    """Return a function that restores the values that `to_pylist` alters in `data_type`, or None if there are none."""
    if pyarrow.types.is_float32(data_type) or pyarrow.types.is_float16(data_type):
        narrow_type = np.dtype(f"float{data_type.bit_width}").type
        return lambda value: float(str(narrow_type(value)))  # 3.14, not 3.140000104904175
    if isinstance(data_type, pyarrow.JsonType):
        return json.loads
    if pyarrow.types.is_struct(data_type):
        converters = {field.name: convert for field in data_type if (convert := _build_converter(field.type))}
        return partial(_convert_fields, converters) if converters else None
    if isinstance(data_type, pyarrow.ListType | pyarrow.LargeListType | pyarrow.FixedSizeListType):
        convert_item = _build_converter(data_type.value_type)
        return convert_item and (lambda items: [_apply_converter(convert_item, item) for item in items])
    return None


def _convert_fields(converters: dict[str, Converter], fields: dict[str, Any]) -> dict[str, Any]:
    return fields | {name: _apply_converter(convert, fields[name]) for name, convert in converters.items()}


def _apply_converter(convert: Converter | None, value: Any) -> Any:
    return value if convert is None or value is None else convert(value)
