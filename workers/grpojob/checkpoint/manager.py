"""The checkpoints of a run: saving, loading, validation and pruning.

The trainer ranks write and read the tensors (`tensor_io`), and `storage` commits and deletes directories. This module
decides which checkpoint each of them acts on.
"""

import logging
from pathlib import Path
from typing import Protocol

from grpojob.checkpoint.export_manager import list_exported_names
from grpojob.checkpoint.metadata import (
    CorruptCheckpointError,
    list_unmodified_files,
    read_metadata,
    verify_checkpoint,
    write_metadata,
)
from grpojob.errors import UserError
from grpojob.storage.layout import (
    CHECKPOINTS_DIRECTORY,
    MODEL_DIRECTORY,
    SUPERSEDED_DIRECTORY,
    get_checkpoint_path,
    list_checkpoint_steps,
)
from grpojob.storage.run_directory import RunDirectory
from grpojob.types import Record

log = logging.getLogger(__name__)


class Checkpointable(Protocol):
    """The trainer ranks, as the owner of the tensors in a checkpoint."""

    @property
    def rank_count(self) -> int:
        """The number of ranks, each of which writes one shard of each kind."""

    async def save_checkpoint(self, directory: Path, /) -> None:
        """Write every rank's shards and their checksums into `directory`."""

    async def load_checkpoint(self, directory: Path, /) -> None:
        """Load the weights and the optimizer state from the checkpoint in `directory`."""


class CheckpointManager:
    """Owns the `checkpoints/` directory of a run for one attempt."""

    def __init__(self, run_directory: RunDirectory) -> None:
        self._run_directory = run_directory
        self._retention = run_directory.retention
        self._rejected_checkpoints: dict[int, CorruptCheckpointError] = {}

    def get_path(self, step: int) -> Path:
        """Return the checkpoint directory of `step`, which may not exist."""
        return get_checkpoint_path(self._run_directory.path, step)

    def list_steps(self) -> list[int]:
        """Return the steps that have a checkpoint, valid or not, in ascending order."""
        return list_checkpoint_steps(self._run_directory.path)

    def find_resume_step(self) -> int:
        """Return the step of the latest valid checkpoint, or 0 for a run that has never saved one.

        Raise `UserError` if the run has saved a checkpoint and no valid one remains. No file is modified.
        """
        for step in reversed(self.list_steps()):
            try:
                verify_checkpoint(self.get_path(step), step)
                return step
            except CorruptCheckpointError as error:
                self._rejected_checkpoints[step] = error
        if self._rejected_checkpoints:
            latest_error = self._rejected_checkpoints[max(self._rejected_checkpoints)]
            raise UserError(
                f"{latest_error}, and there is no valid checkpoint before it; restore one, or choose another output "
                "directory to train from step 1"
            )
        run_path = self._run_directory.path
        if self._run_directory.has_saved_checkpoint or list_exported_names(run_path / MODEL_DIRECTORY):
            raise UserError(
                f"{run_path} contains a trained run whose checkpoints are missing from {CHECKPOINTS_DIRECTORY}/, so it "
                "cannot resume; restore one, or choose another output directory to train from step 1"
            )
        return 0

    def quarantine_rejected(self, resume_step: int) -> None:
        """Rename the checkpoints that `find_resume_step` rejected."""
        for step, error in self._rejected_checkpoints.items():
            self._quarantine_checkpoint(step, error)
        if self._rejected_checkpoints:
            log.warning("the run resumes from step %d", resume_step)

    async def save_checkpoint(self, trainer: Checkpointable, step: int, sampler_state: Record) -> None:
        """Save the checkpoint of `step` atomically: after an error or a kill, it is complete or absent."""
        target = self.get_path(step)
        backup_prefix = target.with_name(f"{SUPERSEDED_DIRECTORY}-{target.name}")
        with self._retention.replace_directory(target, backup_prefix) as staging_directory:
            await trainer.save_checkpoint(staging_directory)
            write_metadata(staging_directory, {"step": step, "data": sampler_state, "ranks": trainer.rank_count})
        self._run_directory.mark_checkpoint_saved()

    async def load_checkpoint(self, trainer: Checkpointable, step: int) -> None:
        """Load the checkpoint of `step` into `trainer`, whose rank count may differ from the checkpoint's."""
        await trainer.load_checkpoint(self.get_path(step))

    def read_sampler_state(self, step: int) -> Record:
        """Return the data cursor that was saved with the checkpoint of `step`."""
        sampler_state: Record = read_metadata(self.get_path(step))["data"]
        return sampler_state

    def read_checksum(self, step: int) -> str | None:
        """Return the checksum that identifies the checkpoint of `step`, or None if it was saved without one."""
        return read_metadata(self.get_path(step)).get("checksum")

    def prune_oldest(self, keep_count: int) -> None:
        """Delete all but the latest `keep_count` checkpoints.

        Only the files that a checkpoint's metadata lists are deleted. A modified checkpoint is quarantined instead.
        """
        for step in self.list_steps()[:-keep_count]:
            directory = self.get_path(step)
            if directory.is_symlink():  # its target is the user's copy
                continue
            try:
                paths = list_unmodified_files(directory)
            except CorruptCheckpointError as error:
                self._quarantine_checkpoint(step, error)
            else:
                self._retention.delete_files(directory, paths)

    def _quarantine_checkpoint(self, step: int, error: CorruptCheckpointError) -> None:
        new_path = self._retention.quarantine_directory(self.get_path(step))
        log.warning("%s; it was renamed to %s", error, new_path.name)
