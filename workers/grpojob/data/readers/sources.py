"""Selection of the reader for a data source."""

import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

from grpojob.data.readers.csv_files import read_delimited
from grpojob.data.readers.json_files import read_json
from grpojob.data.readers.tables import read_dataset, read_parquet
from grpojob.data.readers.text_files import (
    CODECS,
    DEFAULT_READ_LIMITS,
    ReadLimits,
    check_compressed_file,
    get_format_suffix,
)
from grpojob.data.record_chunks import RecordChunk
from grpojob.errors import UserError
from grpojob_api.spec.data import DataSource

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")


def read_chunks(
    source: DataSource,
    default_split: str,
    expected_columns: Sequence[str] = (),
    limits: ReadLimits = DEFAULT_READ_LIMITS,
) -> Iterator[RecordChunk]:
    """Yield the records of a file, a dataset directory or a hub dataset. Raise UserError if it cannot be read.

    `default_split` applies if `source` names no split. `expected_columns` identifies the header of a CSV file.
    """
    path = Path(source.path).expanduser()
    read_csv = partial(read_delimited, expected_columns=expected_columns)
    readers: dict[str, Callable[[Path, ReadLimits], Iterator[RecordChunk]]] = {
        ".jsonl": read_json,
        ".ndjson": read_json,
        ".json": read_json,
        ".parquet": read_parquet,
        ".csv": read_csv,
        ".tsv": read_csv,
    }
    reader = readers.get(get_format_suffix(path))
    if path.is_dir() or (not (reader or path.exists()) and _HUB_ID.fullmatch(source.path)):
        yield from read_dataset(path, source.name, source.split or default_split)
    elif reader:
        try:
            check_compressed_file(path, limits)
            yield from reader(path, limits)
        except OSError as error:
            raise UserError(f"cannot read {path.absolute()}: {error.strerror or error}") from None
        except UnicodeDecodeError:
            raise UserError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    elif path.exists():
        raise UserError(
            f"{path}: a data file should end in {', '.join(readers)}; "
            f"text formats may be compressed as {' or '.join(CODECS)}"
        )
    else:
        raise UserError(f"there is no file or directory {path.absolute()}")
