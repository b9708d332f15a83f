"""The `checkpoint.json` file, and the verification of a checkpoint's shards against it."""

import json
from pathlib import Path
from typing import Self

from safetensors import SafetensorError, safe_open

from grpojob.errors import JobError, UserError, get_first_line
from grpojob.storage.layout import CHECKPOINT_METADATA_FILE, SHARD_KINDS, get_shard_path
from grpojob.types import Record
from grpojob.utils.checksums import hash_files, hash_json

FORMAT_VERSION = 1
_CHECKSUM_SUFFIX = ".xxh3"


class CorruptCheckpointError(UserError):
    """A checkpoint has a missing, truncated or modified file."""

    @classmethod
    def from_cause(cls, directory: Path, cause: Exception) -> Self:
        """Return the error for the checkpoint in `directory`, whose read raised `cause`."""
        return cls(f"{directory} is damaged: {get_first_line(cause)}")


def write_shard_checksum(shard_path: Path, checksum: str) -> Path:
    """Store a shard's checksum in a temporary file for `write_metadata` to collect, and return that file's path."""
    path = shard_path.with_suffix(_CHECKSUM_SUFFIX)
    path.write_text(checksum)
    return path


def write_metadata(directory: Path, fields: Record) -> None:
    """Write `checkpoint.json` with `fields`, the shards' checksums and a checksum of its own content.

    Call it after every rank has written its shards.
    """
    shard_checksums = {}
    for path in sorted(directory.glob(f"*{_CHECKSUM_SUFFIX}")):
        shard_checksums[path.with_suffix(".safetensors").name] = path.read_text()
        path.unlink()
    metadata = {"format": FORMAT_VERSION} | fields | {"shard_checksums": shard_checksums}
    (directory / CHECKPOINT_METADATA_FILE).write_text(json.dumps(metadata | {"checksum": hash_json(metadata)}))


def read_metadata(directory: Path) -> Record:
    """Return the content of `checkpoint.json`, whose checksums are optional in format 1.

    Raise `CorruptCheckpointError` if the file is missing or modified, and `UserError` if its format is unknown.
    """
    try:
        metadata: Record = json.loads((directory / CHECKPOINT_METADATA_FILE).read_text())
        if metadata["format"] != FORMAT_VERSION:
            raise UserError(
                f"{directory} has format {metadata['format']}, expected {FORMAT_VERSION}; "
                "it was written by a newer grpojob, so upgrade to load it"
            )
        content = {key: value for key, value in metadata.items() if key != "checksum"}
        if "checksum" in metadata and metadata["checksum"] != hash_json(content):
            raise ValueError(f"checksum mismatch in {CHECKPOINT_METADATA_FILE}")
    except (FileNotFoundError, ValueError, KeyError, TypeError) as error:
        raise CorruptCheckpointError.from_cause(directory, error) from None
    return metadata


def verify_checkpoint(directory: Path, step: int) -> None:
    """Raise `CorruptCheckpointError` unless `directory` is a complete, unmodified checkpoint of `step`."""
    try:
        metadata = read_metadata(directory)
        if metadata["step"] != step:
            raise ValueError(f"{CHECKPOINT_METADATA_FILE} has step {metadata['step']}, expected {step}")
        shard_paths = _list_shards(directory, metadata)
        for path in shard_paths:
            safe_open(path, "numpy")  # detects a truncated file, even without a checksum
        _verify_checksums(shard_paths, metadata)
    except (FileNotFoundError, KeyError, TypeError, ValueError, SafetensorError) as error:
        raise CorruptCheckpointError.from_cause(directory, error) from None
    except OSError as error:  # not evidence of corruption: a retry may succeed
        raise JobError(f"cannot read {directory}: {get_first_line(error)}") from None


def list_unmodified_files(directory: Path) -> list[Path]:
    """Return the checkpoint's remaining files, with `checkpoint.json` last.

    Raise `CorruptCheckpointError` if one was modified. A shard is read only if its inode has changed since
    `checkpoint.json` was written.
    """
    metadata_path = directory / CHECKPOINT_METADATA_FILE
    try:
        metadata = read_metadata(directory)
        shard_paths = [path for path in _list_shards(directory, metadata) if path.exists()]
        commit_time = metadata_path.stat().st_mtime_ns
        _verify_checksums([path for path in shard_paths if path.stat().st_ctime_ns >= commit_time], metadata)
    except (OSError, KeyError, TypeError, ValueError) as error:
        raise CorruptCheckpointError.from_cause(directory, error) from None
    return [*shard_paths, metadata_path]


def _list_shards(directory: Path, metadata: Record) -> list[Path]:
    return [get_shard_path(directory, kind, rank) for kind in SHARD_KINDS for rank in range(metadata["ranks"])]


def _verify_checksums(shard_paths: list[Path], metadata: Record) -> None:
    expected_checksums = metadata.get("shard_checksums", {})
    paths = [path for path in shard_paths if path.name in expected_checksums]
    for path, actual_checksum in zip(paths, hash_files(paths), strict=True):
        if actual_checksum != expected_checksums[path.name]:
            raise ValueError(f"checksum mismatch in {path.name}")
