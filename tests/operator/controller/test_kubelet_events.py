"""The job reports a failure that the kubelet retries only while that failure blocks a pod."""

from datetime import timedelta

import pytest

from grpojob_operator.kube.pod import WARNING_GRACE_SECONDS
from tests.utils.fake_cluster import START_TIME, FakeCluster

TRAINER_NAME = "tiny-abcdef-1-trainer-0"


def build_event(reason, first_seconds, last_seconds=None):
    """Return a pod Event. The times are offsets from `START_TIME`."""
    return {
        "metadata": {"creationTimestamp": (START_TIME + timedelta(seconds=first_seconds)).isoformat()},
        "lastTimestamp": (START_TIME + timedelta(seconds=last_seconds or first_seconds)).isoformat(),
        "type": "Warning" if reason.startswith("Failed") else "Normal",
        "reason": reason,
        "message": "details",
    }


@pytest.mark.parametrize(
    ("events", "elapsed_seconds", "expected_reason"),
    [
        pytest.param([build_event("FailedMount", 0)], WARNING_GRACE_SECONDS - 1, "Starting", id="retry-pending"),
        pytest.param([build_event("FailedMount", 0, 8)], WARNING_GRACE_SECONDS, "FailedMount", id="repeated"),
        pytest.param([build_event("FailedMount", 0), build_event("Pulling", 0)], 600, "Starting", id="long-image-pull"),
        pytest.param(
            [build_event("FailedAttachVolume", 0), build_event("Scheduled", 0) | {"lastTimestamp": None}],
            600,
            "FailedAttachVolume",
            id="single-blocking-failure",
        ),
        pytest.param(
            [build_event("FailedCreatePodSandBox", 0), build_event("FailedCreatePodSandBox", 15)],
            15,
            "FailedCreatePodSandBox",
            id="new-event-per-retry",
        ),
        pytest.param(
            [build_event("Started", 0), build_event("FailedMount", 1)], 60, "FailedMount", id="after-progress"
        ),
    ],
)
def test_kubelet_warning_is_reported_only_if_it_persists(events, elapsed_seconds, expected_reason):
    cluster = FakeCluster()
    container_status = {"name": "trainer", "state": {"waiting": {"reason": "ContainerCreating"}}}
    cluster.pods[TRAINER_NAME]["status"] = {"containerStatuses": [container_status]}
    cluster.now += timedelta(seconds=elapsed_seconds)
    assert cluster.reconcile(pod_events={TRAINER_NAME: events})["reason"] == expected_reason
    assert set(cluster.event_reasons) == {"Starting", expected_reason}
