"""The output directory of a run: its ownership, its `run.json` and its records."""

import json
import logging
import os
import reprlib
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, Self

from grpojob.errors import UserError
from grpojob.storage.journal import encode_episode_record, encode_record, parse_summary_record, scan_lines
from grpojob.storage.layout import (
    CHECKPOINTS_DIRECTORY,
    EVALUATIONS_FILE,
    METRICS_FILE,
    ROLLOUTS_DIRECTORY,
    RUN_FILE,
    SUPERSEDED_DIRECTORY,
    format_step_name,
    get_rollout_path,
    is_run_directory,
    list_checkpoint_steps,
    list_rollout_steps,
)
from grpojob.storage.local import AtomicWriter, FencingToken
from grpojob.storage.retention import RetentionPolicy
from grpojob.types import Record
from grpojob.utils.weight_files import get_content_id
from grpojob_api.spec.model import ModelSpec

log = logging.getLogger(__name__)
FORMAT_VERSION = 1
_REMEDY = "choose another output directory"


class RunHistory(NamedTuple):
    """The records that a resumed run continues from."""

    step_records: list[Record]
    evaluation_records: list[Record]


@dataclass
class _PartitionedJournal:
    """The lines of `metrics.jsonl` or `eval.jsonl`, each with its newline, divided at the resume step."""

    name: str
    kept_records: list[Record] = field(default_factory=list)
    kept_lines: list[bytes] = field(default_factory=list)
    removed_lines: list[bytes] = field(default_factory=list)


class RunDirectory:
    """One attempt's exclusive access to an output directory.

    Entering the context takes the lock, and raises `UserError` if the directory belongs to anything but this run.
    Nothing else changes before `begin_attempt`, so a rejected run has no effect.
    """

    def __init__(
        self, path: Path, identity: Record, fencing_token: FencingToken | None = None, base_revision: str = ""
    ) -> None:
        """Set `identity` and `base_revision`, the model's pinned revision, which may not change after step 1."""
        self.path = path.absolute()
        self._identity = identity
        self._base_revision = base_revision
        self._subdirectories = [self.path / CHECKPOINTS_DIRECTORY, self.path / ROLLOUTS_DIRECTORY]
        self._writer = AtomicWriter(self.path, fencing_token, self._subdirectories)
        self.retention = RetentionPolicy(self.path, self._writer)
        self._exit_stack = ExitStack()
        self._stored_run: Record = {}

    def __enter__(self) -> Self:
        try:
            self._check_ownership()
            self._exit_stack.enter_context(self._writer)
        except OSError as error:
            raise UserError(f"cannot use {self.path} as the output directory: {error.strerror}") from None
        return self

    def __exit__(self, *_: object) -> None:
        self._exit_stack.close()

    @property
    def has_saved_checkpoint(self) -> bool:
        """Whether the run has ever saved a checkpoint, even if it has since been deleted."""
        return bool(self._stored_run.get("has_saved"))

    def mark_checkpoint_saved(self) -> None:
        """Set `has_saved_checkpoint`, for this attempt and later ones."""
        self._update_run_file(has_saved=True)

    def begin_attempt(self, resume_step: int) -> None:
        """Store the identity of the run, which resumes after `resume_step`."""
        self._update_run_file(
            format=FORMAT_VERSION, identity=self._identity, base_revision=self._base_revision, has_saved=resume_step > 0
        )

    def read_last_evaluation(self) -> Record | None:
        """Return the last valid record of `eval.jsonl`, if there is one."""
        lines = scan_lines(self.path / EVALUATIONS_FILE, parse_summary_record)
        return next((line.record for line in reversed(lines) if line.record), None)

    def truncate_after_step(self, step: int, *, keep_evaluations: bool = True) -> RunHistory:
        """Move invalid lines and the records after `step` to `superseded/`, and return the remaining records.

        The backup is durable before any file is rewritten, so a kill loses no line.
        """
        metrics = self._partition_journal(METRICS_FILE, step)
        evaluations = self._partition_journal(EVALUATIONS_FILE, step if keep_evaluations else -1)
        later_steps = [rollout_step for rollout_step in list_rollout_steps(self.path) if rollout_step > step]
        if later_steps or metrics.removed_lines or evaluations.removed_lines:
            backup_directory = self.retention.create_backup_directory(f"records-after-{format_step_name(step)}")
            for journal in (metrics, evaluations):
                if journal.removed_lines:
                    self.retention.preserve_lines(journal.removed_lines, backup_directory / journal.name)
            for later_step in later_steps:
                self.retention.preserve_file(get_rollout_path(self.path, later_step), backup_directory)
            log.info("the records that this attempt does not continue from are now in %s", backup_directory)
        for journal in (metrics, evaluations):
            self._writer.write_file(self.path / journal.name, journal.kept_lines)
        return RunHistory(step_records=metrics.kept_records, evaluation_records=evaluations.kept_records)

    def append_record(self, file_name: str, record: Record) -> None:
        """Append `record` to a JSON Lines file. It is durable on return, so no checkpoint is ever ahead of it."""
        self._writer.append_line(self.path / file_name, encode_record(record))

    def write_rollouts(self, step: int, records: Iterable[Record]) -> None:
        """Write the rollout file of `step` atomically."""
        path = get_rollout_path(self.path, step)
        if os.path.lexists(path):  # created since `truncate_after_step`, so not by grpojob
            self.retention.preserve_file(path, self.retention.create_backup_directory(ROLLOUTS_DIRECTORY))
        self._writer.write_file(path, map(encode_episode_record, records))

    def _check_ownership(self) -> None:
        for directory in [*self._subdirectories, self.path / SUPERSEDED_DIRECTORY]:
            if os.path.lexists(directory) and not directory.is_dir():
                raise UserError(
                    f"{directory} is not a directory; if it is a symbolic link, check that its disk is mounted"
                )
        if not is_run_directory(self.path):
            if any(path not in self._subdirectories or _list_entries(path) for path in _list_entries(self.path)):
                raise UserError(f"{self.path} contains files and is not a grpojob run; {_REMEDY}")
            return
        self._stored_run = _read_run_file(self.path)
        if _has_trained(self.path):  # before the first step, a changed identity loses nothing
            self._check_identity()

    def _check_identity(self) -> None:
        for name, value in self._identity.items():
            if (stored_value := self._stored_run["identity"].get(name)) != value:
                raise UserError(
                    f"{self.path} contains a run with another {name} ({reprlib.repr(stored_value)}, now "
                    f"{reprlib.repr(value)}); restore that setting, or {_REMEDY}"
                )
        stored_revision = self._stored_run.get("base_revision") or self._base_revision
        if get_content_id(stored_revision) != get_content_id(self._base_revision):
            raise UserError(
                f"model.name: the base model's weights have changed since the run in {self.path} started; "
                f"restore them, or {_REMEDY}"
            )

    def _update_run_file(self, **fields: object) -> None:
        if (run := self._stored_run | fields) != self._stored_run:
            self._writer.write_file(self.path / RUN_FILE, [encode_record(run, indent=2)])
            self._stored_run = run

    def _partition_journal(self, name: str, last_step: int) -> _PartitionedJournal:
        lines = scan_lines(self.path / name, parse_summary_record)
        if invalid_count := sum(line.record is None for line in lines):
            log.warning("%s has %d invalid line(s), which are moved to %s/", name, invalid_count, SUPERSEDED_DIRECTORY)
        journal = _PartitionedJournal(name)
        for line in lines:
            if line.record and line.record["step"] <= last_step:
                journal.kept_records.append(line.record)
                journal.kept_lines.append(line.text + b"\n")
            else:
                journal.removed_lines.append(line.text + b"\n")
        return journal


def read_base_revision(run_directory: Path, model: ModelSpec) -> str | None:
    """Return the revision that `model` was pinned to, if the run in `run_directory` has trained on it."""
    if not (is_run_directory(run_directory) and _has_trained(run_directory)):
        return None
    run = _read_run_file(run_directory)
    stored_model = (run["identity"].get("model.name"), run["identity"].get("model.revision"))
    return run.get("base_revision") if stored_model == (model.name, model.revision) else None


def _read_run_file(run_directory: Path) -> Record:
    path = run_directory / RUN_FILE
    try:
        run: Record = json.loads(path.read_bytes())
        if run["format"] != FORMAT_VERSION:
            raise UserError(
                f"{run_directory} has format {run['format']}, expected {FORMAT_VERSION}; "
                "it was written by a newer grpojob, so upgrade to resume it"
            )
        return run | {"identity": dict(run["identity"])}
    except (ValueError, KeyError, TypeError):
        raise UserError(f"{path} does not describe a grpojob run; {_REMEDY}") from None
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from None


def _has_trained(run_directory: Path) -> bool:
    metrics_path = run_directory / METRICS_FILE
    has_metrics = metrics_path.exists() and metrics_path.stat().st_size > 0
    return has_metrics or bool(list_checkpoint_steps(run_directory))


def _list_entries(directory: Path) -> list[Path]:
    """Return the entries of `directory`, except hidden ones and those that a new file system has."""
    return [path for path in directory.glob("[!.]*") if path.name != "lost+found"]
