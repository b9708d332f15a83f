"""The operator's liveness check."""

from contextlib import suppress
from unittest.mock import patch

import pytest

from grpojob_operator.health import LIVENESS_TIMEOUT_SECONDS, HealthMonitor


@pytest.fixture
def clock():
    with patch("grpojob_operator.health.time") as time:
        time.monotonic.return_value = 1.0
        yield time.monotonic


def simulate_write(health, clock):
    with health.track_write("Pod"):
        clock.return_value += 1


def test_watch_that_misses_the_operators_writes_fails_the_liveness_check(clock):
    health = HealthMonitor()
    simulate_write(health, clock)
    clock.return_value += LIVENESS_TIMEOUT_SECONDS
    simulate_write(health, clock)
    assert health.get_failure_reason() == "the Pod watch delivered no event within 360 s of a write"
    health.record_event("Pod")
    assert health.get_failure_reason() is None


def test_stuck_reconcile_fails_the_liveness_check_and_a_rejected_write_does_not(clock):
    health = HealthMonitor()
    with suppress(OSError), health.track_write("Pod"):
        raise OSError
    with health.track_reconcile():
        clock.return_value += 2 * LIVENESS_TIMEOUT_SECONDS
        assert health.get_failure_reason() == "a reconcile has been running for over 360 s"
    assert health.get_failure_reason() is None
