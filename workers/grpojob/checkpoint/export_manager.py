"""The `model/` directory of a run: whether it is current, and its replacement by a new export.

A record inside the directory stores what the export was made from and which files it consists of.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pydantic import BaseModel

from grpojob.errors import UserError
from grpojob.storage.layout import MODEL_DIRECTORY, SUPERSEDED_DIRECTORY, format_step_name
from grpojob.storage.local import is_external
from grpojob.storage.run_directory import RunDirectory
from grpojob.types import Record

_RECORD_FILE = "grpojob_export.json"
# Without a record, these names show that a directory contains an export. `from_pretrained` selects files by them.
_MODEL_FILE_NAME = re.compile(
    r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?|adapter_model\.safetensors|(adapter_)?config\.json"
)


class ExportRecord(BaseModel):
    """The content of `grpojob_export.json`. The field names are the stored keys."""

    format: int = 1
    step: int
    inputs: Record
    """The checkpoint and the settings that determine the files."""
    files: dict[str, int]
    """The size of each file in bytes, by name."""


class ExportManager:
    """Owns the `model/` directory of a run for one attempt."""

    def __init__(self, run_directory: RunDirectory) -> None:
        self._run_directory = run_directory
        self._path = run_directory.path / MODEL_DIRECTORY

    def is_current(self, step: int, inputs: Record) -> bool:
        """Return whether `model/` has every file of this export. Edited files count; truncated weights do not."""
        record = read_export_record(self._path)
        if not record or (record.step, record.inputs) != (step, inputs):
            return False
        return all(_is_file_complete(self._path / name, size) for name, size in record.files.items())

    def check_replaceable(self) -> None:
        """Raise `UserError` if `stage_export` could not replace `model/` atomically."""
        if is_external(self._path):
            raise UserError(
                f"{self._path} is a symbolic link or a mount point, which the export cannot replace atomically; "
                "remove or rename it"
            )

    @contextmanager
    def stage_export(self, step: int, inputs: Record) -> Iterator[Path]:
        """Yield an empty directory that becomes `model/` after the block. An earlier export moves to `superseded/`."""
        backup_name = MODEL_DIRECTORY
        if previous_record := read_export_record(self._path):
            backup_name += f"-{format_step_name(previous_record.step)}"
        backup_prefix = self._run_directory.path / SUPERSEDED_DIRECTORY / backup_name
        exported_names = list_exported_names(self._path)
        with self._run_directory.retention.replace_directory(self._path, backup_prefix, exported_names) as directory:
            yield directory
            sizes = {path.name: path.stat().st_size for path in sorted(directory.iterdir())}
            record = ExportRecord(step=step, inputs=inputs, files=sizes)
            (directory / _RECORD_FILE).write_text(record.model_dump_json(indent=2))


def read_export_record(directory: Path) -> ExportRecord | None:
    """Return the record of the export in `directory`, or None if it is missing or invalid."""
    try:
        return ExportRecord.model_validate_json((directory / _RECORD_FILE).read_bytes())
    except (OSError, ValueError):
        return None


def list_exported_names(directory: Path) -> set[str]:
    """Return the names in `directory` that belong to an export, as opposed to those that the user added."""
    record = read_export_record(directory)
    recorded_names = {_RECORD_FILE, *(record.files if record else ())}
    names = (path.name for path in directory.glob("*"))
    return {name for name in names if name in recorded_names or _MODEL_FILE_NAME.fullmatch(name)}


def _is_file_complete(path: Path, exported_size: int) -> bool:
    return path.exists() and (path.suffix != ".safetensors" or path.stat().st_size >= exported_size)
