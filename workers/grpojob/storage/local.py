"""Atomic, fenced writes to a local or network file system.

A kill or a full disk cannot leave a partial file at its final path, and a stale attempt cannot write at all.
"""

import os
import re
import secrets
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple, Self

from filelock import FileLock, Timeout
from safetensors import SafetensorError

from grpojob.errors import JobError, get_first_line

_STAGING_PREFIX = ".writer-"
_STAGING_NAME = re.compile(rf"{re.escape(_STAGING_PREFIX)}(?P<job_id>.+)-(?P<attempt>[0-9]+)")
_LOCK_FILE = "lock"
_WRITE_BUFFER_BYTES = 1 << 20


class FencingToken(NamedTuple):
    """The identity of a writer. Among the attempts of one job, the highest has the right to write."""

    job_id: str
    attempt: int = 0


class AtomicWriter:
    """Commits each change by a rename into or out of a per-attempt staging directory.

    Entering the context takes the lock and removes the staging directories of earlier attempts, so that their writes
    raise `JobError`. This class is the mechanism only; `RetentionPolicy` decides what may be deleted or replaced.
    """

    def __init__(
        self, root: Path, fencing_token: FencingToken | None = None, subdirectories: Iterable[Path] = ()
    ) -> None:
        """Create a staging directory in `root`, and in each of `subdirectories` that may be on another file system."""
        self._root = root
        self._token = fencing_token or FencingToken(secrets.token_hex(8))
        self._staging_name = f"{_STAGING_PREFIX}{self._token.job_id}-{self._token.attempt}"
        self._external_directories = [path for path in subdirectories if is_external(path)]
        self._lock = FileLock(root / self._staging_name / _LOCK_FILE, thread_local=False)

    def __enter__(self) -> Self:
        (self._root / self._staging_name).mkdir(parents=True, exist_ok=True)
        try:
            self._lock.acquire(timeout=0)
            for directory in self._external_directories:
                (directory / self._staging_name).mkdir(exist_ok=True)
            for path in set(self._root.glob(f"{_STAGING_PREFIX}*")) - {self._root / self._staging_name}:
                self._fence_writer(path)
        except Timeout:
            self.__exit__()
            raise JobError(
                f"another process is training in {self._root}; stop it or choose another output directory"
            ) from None
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        if self._lock.is_locked:
            self._lock.release()
            for directory in [*self._external_directories, self._root]:
                shutil.rmtree(directory / self._staging_name, ignore_errors=True)

    @contextmanager
    def guard_write(self) -> Iterator[None]:
        """Raise `JobError` if this attempt is stale, or if the block fails to write."""
        self._check_not_fenced()
        try:
            with translate_write_errors(self._root):
                yield
        except JobError:
            self._check_not_fenced()  # a removed staging directory is the more likely cause
            raise

    @contextmanager
    def stage_directory(self, target: Path) -> Iterator[Path]:
        """Yield an empty directory on the file system of `target`. It is deleted unless the block commits it."""
        staging_directory = self._get_staging_path(target)
        try:
            with self.guard_write():
                staging_directory.mkdir()
                yield staging_directory
        finally:
            shutil.rmtree(staging_directory, ignore_errors=True)

    def commit_directory(self, staging_directory: Path, target: Path) -> None:
        """Rename `staging_directory` to `target`, which must not exist, and make the rename durable."""
        with self.guard_write():
            target.parent.mkdir(exist_ok=True)
            staging_directory.rename(target)
            fsync_path(target.parent)

    def write_file(self, target: Path, lines: Iterable[bytes]) -> None:
        """Create or replace `target` atomically."""
        staging_path = self._get_staging_path(target)
        with self.guard_write():
            with staging_path.open("wb", _WRITE_BUFFER_BYTES) as file:
                file.writelines(lines)
            fsync_path(staging_path)
            target.parent.mkdir(exist_ok=True)
            staging_path.replace(target)

    def append_line(self, target: Path, line: bytes) -> None:
        """Append `line` durably. The file is opened on each call, since an editor or a sync tool may replace it."""
        with translate_write_errors(self._root), target.open("ab", buffering=0) as file:
            # A later attempt fences this one before it replaces the file, so a file opened before the check is not its.
            self._check_not_fenced()
            while line:  # a nearly full disk accepts a partial write
                line = line[file.write(line) :]
            os.fsync(file.fileno())

    def delete_file(self, path: Path) -> None:
        """Delete `path` by way of the staging directory, so that a stale attempt cannot delete it."""
        with self.guard_write():
            self._move_to_staging(path).unlink()

    def _fence_writer(self, staging_directory: Path) -> None:
        """Remove another writer's staging directories, or raise `Timeout` if that writer takes precedence.

        The lock of an earlier attempt of this job is ignored: its node may be partitioned and still hold it.
        """
        if not (match := _STAGING_NAME.fullmatch(staging_directory.name)):
            return
        if match["job_id"] == self._token.job_id:
            if int(match["attempt"]) > self._token.attempt:
                raise Timeout(str(staging_directory))
        elif (staging_directory / _LOCK_FILE).exists():
            with FileLock(staging_directory / _LOCK_FILE, timeout=0):
                pass
        else:  # a user's directory with a similar name
            return
        for directory in [*self._external_directories, self._root]:
            with suppress(FileNotFoundError):
                shutil.rmtree(self._move_to_staging(directory / staging_directory.name), ignore_errors=True)

    def _check_not_fenced(self) -> None:
        if not Path(self._lock.lock_file).exists():
            raise JobError(f"a later attempt has taken over {self._root}")

    def _move_to_staging(self, path: Path) -> Path:
        self._check_not_fenced()
        return path.rename(self._get_staging_path(path).with_name(f"old-{path.name}"))

    def _get_staging_path(self, path: Path) -> Path:
        directory = next((parent for parent in self._external_directories if parent in path.parents), self._root)
        return directory / self._staging_name / path.name


def is_external(path: Path) -> bool:
    """Return whether a rename between `path` and its parent may cross file systems."""
    return path.is_symlink() or path.is_mount()


@contextmanager
def translate_write_errors(output_directory: Path) -> Iterator[None]:
    """Convert an I/O error in the block to a `JobError` that names `output_directory` and the remedy."""
    try:
        yield
    except (OSError, SafetensorError) as error:
        cause = getattr(error, "strerror", None) or get_first_line(error)
        raise JobError(
            f"cannot write to output directory {output_directory}: {cause}. "
            "Fix the error and rerun the command to resume from the latest checkpoint"
        ) from None


def fsync_path(path: Path) -> None:
    """Flush a file or a directory to its storage device."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
