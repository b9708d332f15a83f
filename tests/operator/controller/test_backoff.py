"""The delay between failed attempts, and the failure count that `backoffLimit` limits."""

import pytest

from grpojob_api.status import HeadReport, Progress
from tests.utils.fake_cluster import START_TIME, FakeCluster


def crash_head(cluster, **progress):
    cluster.start_pods()
    report = HeadReport(progress=Progress(**progress))
    cluster.terminate_pod(f"{cluster.job_body['status']['attempt']}-head", 1, report.model_dump_json(by_alias=True))
    cluster.reconcile()
    return cluster.remove_deleted_pods()


def test_backoff_delay_doubles_up_to_ten_minutes():
    cluster = FakeCluster(backoffLimit=9)
    assert "nextAttemptTime" not in crash_head(cluster)
    for attempt, expected_delay in enumerate([30, 60, 120, 240, 480, 600, 600], start=3):
        crash_head(cluster)
        assert (
            "backing off" in cluster.advance_time(expected_delay - 1)["message"]
            and f"{attempt}-head" not in cluster.pod_names
        )
        cluster.advance_time(1)
        assert f"{attempt}-head" in cluster.pod_names


@pytest.mark.parametrize(
    ("reports", "expected_phase"),
    [
        ([{"step": 12, "checkpoint_step": 10}, {"step": 22, "checkpoint_step": 20}], "Restarting"),
        ([{"step": 12, "checkpoint_step": 10}, {"step": 19, "checkpoint_step": 10}], "Failed"),
        ([{"step": 12, "checkpoint_step": 12}, {"step": 13, "checkpoint_step": 13}], "Failed"),
        ([{"step": 12}, {"step": 22}], "Restarting"),  # The first release's worker reports no checkpoint.
        ([{"step": 12}, {"step": 12}], "Failed"),
    ],
)
def test_only_checkpointed_progress_resets_the_failure_count(reports, expected_phase):
    cluster = FakeCluster(backoffLimit=1)
    assert [crash_head(cluster, **report) for report in reports][-1]["phase"] == expected_phase


def test_first_release_restart_causes_count_toward_backoff_limit():
    cluster = FakeCluster(backoffLimit=2)
    cluster.status["restartCauses"] = {"Crashed": 2, "Evicted": 5}
    assert crash_head(cluster)["phase"] == "Failed"


def test_incrementing_backoff_limit_allows_exactly_one_more_attempt():
    cluster = FakeCluster(backoffLimit=0)
    crash_head(cluster)
    assert cluster.patch_spec(ttlSecondsAfterFinished=60)["phase"] == "Failed"
    assert cluster.patch_spec(backoffLimit=1)["attempt"] == 2
    assert crash_head(cluster)["phase"] == "Failed"


@pytest.mark.parametrize("field", ["activeDeadlineSeconds", "startupDeadlineSeconds"])
def test_raising_the_deadline_that_failed_the_job_restarts_it(field):
    cluster = FakeCluster(**{field: 100})
    cluster.advance_time(100)
    cluster.remove_deleted_pods()
    cluster.remove_deleted_pods()
    assert cluster.patch_spec(backoffLimit=9)["phase"] == "Failed"
    assert cluster.patch_spec(**{field: 200})["phase"] == "Restarting"
    assert cluster.advance_time(199)["phase"] == "Restarting" and "2-head" in cluster.pod_names


def test_correcting_an_invalid_spec_starts_the_job():
    cluster = FakeCluster(trainer={"steps": 0})
    cluster.patch_spec(trainer={"steps": 1})
    assert cluster.start_pods()["phase"] == "Running"


@pytest.mark.parametrize(
    ("report", "expected_phase"),
    [(HeadReport(), "Restarting"), (HeadReport(progress=Progress()), "Failed")],
)
def test_head_crash_is_attributed_to_a_rollout_eviction_only_during_startup(report, expected_phase):
    cluster = FakeCluster(backoffLimit=0, rollout={"engine": "vllm"})
    cluster.start_pods()
    rollout = cluster.pods["tiny-abcdef-1-rollout-0"]
    rollout["metadata"]["deletionTimestamp"] = START_TIME.isoformat()
    rollout["status"]["conditions"] = [{"type": "DisruptionTarget", "status": "True"}]
    cluster.terminate_pod("1-head", 1, report.model_dump_json(by_alias=True))
    assert cluster.reconcile()["phase"] == expected_phase
