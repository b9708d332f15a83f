"""The operator's liveness check. kopf's own endpoint keeps reporting success after a watch has failed."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from grpojob_api.constants import KIND

# Longer than a watch's client timeout, after which kopf replaces an unresponsive connection.
LIVENESS_TIMEOUT_SECONDS = 360


class HealthMonitor:
    """Detects a watch that does not deliver the operator's own writes, and a reconcile that does not return.

    The event loop and the reconcile threads share one instance. All times are `time.monotonic` values.
    """

    def __init__(self) -> None:
        self._last_event_times = dict.fromkeys((KIND, "Pod"), 0.0)
        self._pending_write_times: dict[str, float] = {}
        self._reconcile_start_times: dict[object, float] = {}

    def record_event(self, kind: str) -> None:
        """Record that the watch on `kind` delivered an event."""
        self._last_event_times[kind] = time.monotonic()

    def expect_event(self, kind: str, write_time: float) -> None:
        """Require an event on `kind` after `write_time`, unless an earlier write is pending or `kind` is unwatched."""
        if kind in self._last_event_times and self._pending_write_times.get(kind, 0) <= self._last_event_times[kind]:
            self._pending_write_times[kind] = write_time

    @contextmanager
    def track_write(self, kind: str) -> Iterator[None]:
        """Require an event on `kind` if the enclosed write succeeds."""
        write_time = time.monotonic()
        yield
        self.expect_event(kind, write_time)

    @contextmanager
    def track_reconcile(self) -> Iterator[None]:
        """Require the enclosed reconcile to return within `LIVENESS_TIMEOUT_SECONDS`."""
        key = object()
        self._reconcile_start_times[key] = time.monotonic()
        try:
            yield
        finally:
            del self._reconcile_start_times[key]

    def get_failure_reason(self) -> str | None:
        """Return why the operator must be restarted, or None if it is healthy."""
        cutoff_time = time.monotonic() - LIVENESS_TIMEOUT_SECONDS
        # Iterate over copies, because other threads modify the dicts.
        for kind, write_time in self._pending_write_times.copy().items():
            if self._last_event_times[kind] < write_time < cutoff_time:
                return f"the {kind} watch delivered no event within {LIVENESS_TIMEOUT_SECONDS} s of a write"
        if any(start_time < cutoff_time for start_time in self._reconcile_start_times.copy().values()):
            return f"a reconcile has been running for over {LIVENESS_TIMEOUT_SECONDS} s"
        return None
