"""`timeline.jsonl`: the wall time of each phase of each attempt, and how the attempt ended."""

import json
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from enum import StrEnum
from pathlib import Path

from grpojob.errors import JobError
from grpojob.types import Record
from grpojob.utils.redaction import redact_secrets
from grpojob.utils.signals import ShutdownRequested

TIMELINE_FILE = "timeline.jsonl"
START_UP_PHASE = "start_up"


class AttemptOutcome(StrEnum):
    """How an attempt ended. An attempt is one execution of the driver on a run directory."""

    SUCCEEDED = "succeeded"
    STOPPED = "stopped"
    FAILED = "failed"


class Timeline:
    """Appends one attempt's records, which survive a resume: repeated steps count toward the wall time.

    Each record has `attempt`, the time at which the attempt started, and `elapsed_seconds` since then. A phase's record
    adds `phase` and `seconds`. The last record adds `outcome`, and after a failure `error`. A kill leaves no outcome.
    """

    def __init__(self, run_directory: Path) -> None:
        self._path = run_directory / TIMELINE_FILE
        self._attempt = datetime.now(UTC).isoformat(timespec="milliseconds")
        self._start_time = time.monotonic()
        self._is_starting = True

    @contextmanager
    def record_attempt(self) -> Iterator[None]:
        """Record the start of the attempt, and the outcome of the block."""
        self._append_record({})
        final_fields: Record = {"outcome": AttemptOutcome.SUCCEEDED}
        try:
            yield
        except ShutdownRequested:
            final_fields = {"outcome": AttemptOutcome.STOPPED}
            raise
        except Exception as error:
            final_fields = {"outcome": AttemptOutcome.FAILED, "error": _format_error(error)}
            raise
        except BaseException:  # KeyboardInterrupt, or the cancellation of the driver's task
            final_fields = {"outcome": AttemptOutcome.STOPPED}
            raise
        finally:
            self._end_start_up()
            self._append_record(final_fields)

    @contextmanager
    def measure_phase(self, phase: str) -> Iterator[None]:
        """Record the duration of the block, even if it raises. The first call ends the start-up phase."""
        self._end_start_up()
        start_time = time.monotonic()
        try:
            yield
        finally:
            self._append_phase(phase, start_time)

    def _end_start_up(self) -> None:
        if self._is_starting:
            self._is_starting = False
            self._append_phase(START_UP_PHASE, self._start_time)

    def _append_phase(self, phase: str, start_time: float) -> None:
        self._append_record({"phase": phase, "seconds": round(time.monotonic() - start_time, 4)})

    def _append_record(self, fields: Record) -> None:
        record = {"attempt": self._attempt, "elapsed_seconds": round(time.monotonic() - self._start_time, 4)} | fields
        # A full disk is reported by the next write of metrics, and must not replace the error that is being recorded.
        with suppress(OSError), self._path.open("a") as file:
            file.write(json.dumps(record) + "\n")


def _format_error(error: Exception) -> str:
    return redact_secrets(str(error) if isinstance(error, JobError) else f"{type(error).__name__}: {error}")
