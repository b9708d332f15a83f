"""The paths inside a run directory. They are part of the stored format, which `docs/running.md` describes."""

import re
from pathlib import Path
from typing import Literal

RUN_FILE = "run.json"
METRICS_FILE = "metrics.jsonl"
EVALUATIONS_FILE = "eval.jsonl"
LOG_FILE = "run.log"
CHECKPOINT_METADATA_FILE = "checkpoint.json"

CHECKPOINTS_DIRECTORY = "checkpoints"
ROLLOUTS_DIRECTORY = "rollouts"
MODEL_DIRECTORY = "model"
SUPERSEDED_DIRECTORY = "superseded"
DAMAGED_PREFIX = "damaged-"

type ShardKind = Literal["weights", "optimizer"]
SHARD_KINDS: tuple[ShardKind, ...] = ("weights", "optimizer")

_STEP_NAME_PATTERN = r"step-([0-9]{6}|[1-9][0-9]{6,})"
_ROLLOUT_SUFFIX = ".jsonl"


def format_step_name(step: int) -> str:
    """Return the name of `step` in paths, such as `step-000020`."""
    return f"step-{step:06d}"


def is_run_directory(path: Path) -> bool:
    """Return whether a run has started in `path`."""
    return (path / RUN_FILE).exists()


def get_checkpoint_path(run_directory: Path, step: int) -> Path:
    """Return the checkpoint directory of `step`, which may not exist."""
    return run_directory / CHECKPOINTS_DIRECTORY / format_step_name(step)


def get_shard_path(checkpoint_directory: Path, kind: ShardKind, rank: int) -> Path:
    """Return the file with the weights or the optimizer state of `rank`. The name has no suffix for rank 0."""
    return checkpoint_directory / (f"{kind}-{rank}.safetensors" if rank else f"{kind}.safetensors")


def get_rollout_path(run_directory: Path, step: int) -> Path:
    """Return the file with the episodes of `step`, which may not exist."""
    return run_directory / ROLLOUTS_DIRECTORY / f"{format_step_name(step)}{_ROLLOUT_SUFFIX}"


def list_checkpoint_steps(run_directory: Path) -> list[int]:
    """Return the steps that have a checkpoint, valid or not, in ascending order.

    A directory in which pruning has left only the user's files is not a checkpoint.
    """
    steps = _list_steps(run_directory / CHECKPOINTS_DIRECTORY)
    return [step for step in steps if _has_checkpoint_files(get_checkpoint_path(run_directory, step))]


def list_rollout_steps(run_directory: Path) -> list[int]:
    """Return the steps that have a rollout file, in ascending order."""
    return _list_steps(run_directory / ROLLOUTS_DIRECTORY, _ROLLOUT_SUFFIX)


def _has_checkpoint_files(directory: Path) -> bool:
    return (directory / CHECKPOINT_METADATA_FILE).exists() or get_shard_path(directory, "weights", 0).exists()


def _list_steps(directory: Path, suffix: str = "") -> list[int]:
    """Return the steps of the entries that are named exactly as grpojob names them."""
    matches = (re.fullmatch(_STEP_NAME_PATTERN + re.escape(suffix), path.name) for path in directory.glob("step-*"))
    return sorted(int(match[1]) for match in matches if match)
