"""The status fields for the start-up stage, and for the final checkpoint of a deleted head."""

import pytest

from grpojob_api.status import HeadReport, Progress, StartupStage, Status
from grpojob_operator.controller.progress import get_startup_stage
from grpojob_operator.kube.pod import Pod
from tests.utils.fake_cluster import FakeCluster

LOADING_STAGE = StartupStage(reason="LoadingModel", message="loading tiny")


def stop_pods(cluster, exit_code, final_progress):
    """Remove the head before the operator lists the pods, so that only the watch delivers its final report."""
    cluster.terminate_pod(
        "1-head", exit_code, HeadReport(progress=final_progress).model_dump_json() if final_progress else ""
    )
    cluster.removed_pods = [Pod(cluster.pods["tiny-abcdef-1-head"])]
    cluster.remove_deleted_pods()
    return cluster.remove_deleted_pods()


@pytest.mark.parametrize(
    ("checkpoint_step", "exit_code", "final_progress", "expected"),
    [
        (20, 143, Progress(step=23, checkpoint_step=23), ("Suspended", "True", 23)),
        (20, 137, None, ("CheckpointNotSaved", "False", 20)),
        (20, 1, Progress(step=22, checkpoint_step=20), ("CheckpointNotSaved", "False", 20)),
        (None, 143, Progress(step=23), ("Suspended", "True", None)),  # The first release's worker.
        (None, 137, None, ("CheckpointNotSaved", "False", None)),
    ],
)
def test_suspended_condition_is_true_only_once_saved(checkpoint_step, exit_code, final_progress, expected):
    cluster = FakeCluster()
    cluster.start_pods()
    cluster.reconcile(Progress(step=22, checkpoint_step=checkpoint_step))
    cluster.patch_spec(suspend=True)
    stop_pods(cluster, exit_code, final_progress)
    cluster.removed_pods = []  # Simulate a restart of the operator.
    status = cluster.reconcile()
    assert (status["reason"], status["conditions"][0]["status"], status.get("checkpointStep")) == expected
    assert cluster.event_reasons[-2:] == ["Suspending", expected[0]]


def test_checkpoint_killed_after_an_edit_creates_a_single_warning():
    cluster = FakeCluster()
    cluster.start_pods()
    cluster.reconcile(Progress(step=22, checkpoint_step=20))
    cluster.patch_spec(trainer={"steps": 99})
    assert "raise terminationGracePeriodSeconds" in stop_pods(cluster, 137, None)["conditions"][0]["message"]
    cluster.start_pods()
    assert cluster.reconcile(Progress(step=20, checkpoint_step=20))["conditions"] == []
    assert cluster.event_reasons.count("CheckpointNotSaved") == 1


def test_startup_stage_is_the_reason_until_training_starts():
    cluster = FakeCluster()
    cluster.start_pods()
    assert cluster.reconcile(startup_stage=LOADING_STAGE)["message"] == "loading tiny"
    cluster.reconcile()
    assert cluster.event_reasons[-2:] == ["LoadingModel", "Running"]


@pytest.mark.parametrize(
    ("status", "report", "expected_reason"),
    [
        (Status(), HeadReport(), "Initializing"),
        (Status(phase="Running", reason="LoadingModel"), HeadReport(), "LoadingModel"),
        (Status(phase="Running", reason="LoadingModel"), HeadReport(progress=Progress()), None),
        (Status(phase="Running", reason="Running"), HeadReport(), None),
    ],
)
def test_unresponsive_head_keeps_its_startup_stage(status, report, expected_reason):
    assert getattr(get_startup_stage(status, report), "reason", None) == expected_reason
