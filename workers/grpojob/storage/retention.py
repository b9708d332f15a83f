"""The rule for deleting or replacing anything in a run directory.

A file is deleted only if grpojob wrote it, it is unmodified, and a newer checkpoint makes it redundant. A file that
grpojob did not write keeps its path unless grpojob needs that path. Everything else that is displaced is renamed.
"""

import itertools
import logging
import os
import shutil
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from grpojob.storage.layout import DAMAGED_PREFIX, SUPERSEDED_DIRECTORY
from grpojob.storage.local import AtomicWriter, fsync_path

log = logging.getLogger(__name__)


class RetentionPolicy:
    """Deletes, renames and replaces entries of a run directory. Every method raises `JobError` in a stale attempt."""

    def __init__(self, run_directory: Path, writer: AtomicWriter) -> None:
        self._run_directory = run_directory
        self._writer = writer

    def delete_files(self, directory: Path, paths: Iterable[Path]) -> None:
        """Delete `paths` in order, and then `directory` if it is empty.

        The caller must have verified that grpojob wrote each file and that it is unmodified.
        """
        for path in paths:
            self._writer.delete_file(path)
        with suppress(OSError):  # the user's files remain
            directory.rmdir()

    def quarantine_directory(self, directory: Path) -> Path:
        """Rename `directory` to an unused `damaged-...` name, and return the new path."""
        return self._move_to_unused_path(directory, directory.with_name(f"{DAMAGED_PREFIX}{directory.name}"))

    def create_backup_directory(self, name: str) -> Path:
        """Return a new, empty directory in `superseded/`."""
        directory = _find_unused_path(self._run_directory / SUPERSEDED_DIRECTORY / name)
        with self._writer.guard_write():
            directory.mkdir(parents=True)
        return directory

    def preserve_file(self, path: Path, backup_directory: Path) -> None:
        """Move `path` into `backup_directory`."""
        with self._writer.guard_write():
            shutil.move(path, backup_directory / path.name)

    def preserve_lines(self, lines: list[bytes], backup_path: Path) -> None:
        """Write `lines` durably to `backup_path`, so that their source file can be rewritten without them."""
        with self._writer.guard_write():
            backup_path.write_bytes(b"".join(lines))
            fsync_path(backup_path)

    @contextmanager
    def replace_directory(
        self, target: Path, backup_prefix: Path, generated_names: Collection[str] = ()
    ) -> Iterator[Path]:
        """Yield an empty directory that becomes `target` after the block.

        An existing `target` is renamed to `backup_prefix` with a numeric suffix. Its entries then return to `target`,
        except `generated_names` and names that the new directory uses. A kill leaves each entry in one of the two.
        """
        with self._writer.stage_directory(target) as staging_directory:
            yield staging_directory
            for path in [*staging_directory.rglob("*"), staging_directory]:
                fsync_path(path)
            backup_path = self._move_to_unused_path(target, backup_prefix) if os.path.lexists(target) else None
            self._writer.commit_directory(staging_directory, target)
            if backup_path:
                _restore_user_files(backup_path, target, generated_names)

    def _move_to_unused_path(self, source: Path, destination_prefix: Path) -> Path:
        with self._writer.guard_write():
            destination_prefix.parent.mkdir(exist_ok=True)
            return Path(shutil.move(source, _find_unused_path(destination_prefix)))


def _restore_user_files(backup_path: Path, target: Path, generated_names: Collection[str]) -> None:
    if backup_path.is_dir() and not backup_path.is_symlink():
        for path in sorted(backup_path.iterdir()):
            if path.name not in generated_names and not os.path.lexists(target / path.name):
                kept_path = shutil.move(path, target / path.name)
                log.warning("%s is kept, as grpojob did not write it; the files beside it are newer", kept_path)
        with suppress(OSError):  # not empty
            backup_path.rmdir()
    if os.path.lexists(backup_path):
        log.info("the previous contents of %s are now in %s", target, backup_path)


def _find_unused_path(prefix: Path) -> Path:
    candidates = (prefix.with_name(f"{prefix.name}-{index}") for index in itertools.count(1))
    return next(path for path in candidates if not os.path.lexists(path))
