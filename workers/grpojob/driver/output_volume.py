"""Checks the size of the head pod's output volume before training starts, and requests its expansion."""

import asyncio
import logging
import math
import shutil
import time
from pathlib import Path

from grpojob.checkpoint.export_manager import read_export_record
from grpojob.errors import UserError
from grpojob.observability.server import JobMonitor
from grpojob.planning.disk import estimate_output_bytes
from grpojob.storage.layout import CHECKPOINTS_DIRECTORY, DAMAGED_PREFIX, MODEL_DIRECTORY, SUPERSEDED_DIRECTORY
from grpojob_api.spec.job import Spec
from grpojob_api.status import StorageRequest

log = logging.getLogger(__name__)
EXPANSION_TIMEOUT_SECONDS = 600
_POLL_INTERVAL_SECONDS = 1
_FILE_SYSTEM_OVERHEAD = 1.1  # ext4 uses about 7% of a volume for metadata and reserved blocks


async def wait_for_capacity(
    spec: Spec, output_directory: Path, monitor: JobMonitor, timeout_seconds: float = EXPANSION_TIMEOUT_SECONDS
) -> None:
    """Report a storage request to the operator, and wait until the volume can hold the checkpoints and the model.

    The request also covers the rollout files. Their estimate is an upper bound, so it does not block training.
    Raise `UserError` if the volume is still too small after `timeout_seconds`.
    """
    if not shutil.disk_usage(output_directory).total:  # some FUSE file systems report no size
        return
    peak_bytes = estimate_output_bytes(spec)
    min_bytes = estimate_output_bytes(_limit_steps(spec, spec.checkpoint.keep + 1))
    existing_bytes = _count_reusable_bytes(spec, output_directory)
    deadline = time.monotonic() + timeout_seconds

    def update_request() -> StorageRequest | None:
        usage = shutil.disk_usage(output_directory)
        available_bytes = usage.free + existing_bytes
        claim_bytes = (max(usage.used - existing_bytes, 0) + peak_bytes) * _FILE_SYSTEM_OVERHEAD
        request = StorageRequest(
            required_bytes=peak_bytes,
            available_bytes=available_bytes,
            claim_gib=math.ceil(claim_bytes / 2**30),
            blocking=available_bytes < min_bytes,
        )
        monitor.storage_request = request if available_bytes < peak_bytes else None
        return monitor.storage_request

    if request := update_request():
        log.warning("%s; requesting a claim of %s", request.format_message(), request.claim_size)
    while request and request.blocking:
        if time.monotonic() >= deadline:
            raise UserError(
                f"{request.format_message()} after waiting {timeout_seconds:g} s for its expansion;"
                f" check the claim's Events, then set spec.storage.size to {request.claim_size} or more to restart"
            )
        monitor.record_progress()  # this wait has its own timeout, and must not count as a stall
        await asyncio.sleep(_POLL_INTERVAL_SECONDS)
        request = update_request()


def _count_reusable_bytes(spec: Spec, output_directory: Path) -> int:
    """Return the size of the existing files, except those that are kept in addition to the estimated output."""
    kept_directories = [
        output_directory / SUPERSEDED_DIRECTORY,
        *output_directory.glob(f"{CHECKPOINTS_DIRECTORY}/{DAMAGED_PREFIX}*"),
    ]
    export_record = read_export_record(output_directory / MODEL_DIRECTORY)
    if not export_record or export_record.step != spec.trainer.steps:
        kept_directories.append(output_directory / MODEL_DIRECTORY)
    return _count_bytes(output_directory) - sum(map(_count_bytes, kept_directories))


def _count_bytes(directory: Path) -> int:
    return sum(path.lstat().st_size for path in directory.rglob("*"))


def _limit_steps(spec: Spec, max_steps: int) -> Spec:
    trainer = spec.trainer.model_copy(update={"steps": min(spec.trainer.steps, max_steps)})
    return spec.model_copy(update={"trainer": trainer})
