"""The planner's decisions, including states that are hard to produce on the real cluster of tests/e2e."""

from datetime import timedelta

import pytest

from grpojob_api.spec.resources import GPU
from grpojob_api.status import HeadReport, Progress, StorageRequest
from grpojob_operator.controller.spec_edits import find_applied_job
from grpojob_operator.kube.job import Job
from grpojob_operator.kube.pod import Pod
from tests.utils import tiny_models
from tests.utils.fake_cluster import START_TIME, FakeCluster

STORAGE_REQUEST = StorageRequest(required_bytes=284 << 30, available_bytes=93 << 30, claim_gib=313, blocking=True)


def test_job_reports_progress_and_succeeds_with_the_termination_report():
    cluster = FakeCluster()
    assert (cluster.status["phase"], cluster.pod_names) == ("Pending", {"1-head", "1-trainer-0"})
    assert cluster.start_pods()["phase"] == "Running"
    assert cluster.reconcile(Progress(step=2, reward=0.5))["step"] == 2
    assert cluster.reconcile()["step"] == 2
    cluster.terminate_pod("1-head", 0, '{"progress": {"step": 3}}')
    status = cluster.reconcile()
    assert (status["phase"], status["step"], status["conditions"][0]["type"]) == ("Succeeded", 3, "Complete")
    assert (cluster.pod_names, cluster.deleting_pod_names) == ({"1-head"}, {"1-trainer-0"})


def test_next_attempt_waits_for_previous_pods_and_keeps_the_pinned_image():
    cluster = FakeCluster()
    cluster.start_pods()
    cluster.default_image = "worker:2"
    cluster.terminate_pod("1-trainer-0", 137, reason="OOMKilled")
    status = cluster.reconcile()
    assert (status["phase"], status["restarts"]) == ("Restarting", 1)
    assert status["message"].startswith(
        "pod tiny-abcdef-1-trainer-0 terminated: OOMKilled; now waiting for the previous"
    )
    assert cluster.pod_names == {"1-trainer-0"}
    cluster.remove_deleted_pods()
    assert cluster.pod_names == {"1-trainer-0", "2-head", "2-trainer-0"}
    assert {body["spec"]["containers"][0]["image"] for body in cluster.pods.values()} == {"worker:1"}
    assert cluster.start_pods()["phase"] == "Running"
    assert cluster.event_reasons == ["Starting", "Running", "OOMKilled", "Starting", "Running"]


def test_deleted_head_fails_the_attempt_and_is_not_recreated():
    cluster = FakeCluster(backoffLimit=0)
    cluster.start_pods()
    del cluster.pods["tiny-abcdef-1-head"]
    status = cluster.reconcile()
    assert (status["phase"], status["message"]) == ("Failed", "pod tiny-abcdef-1-head was deleted")
    assert status["conditions"][0]["reason"] == "BackoffLimitExceeded"
    assert cluster.pod_names == set()


def test_crash_message_has_the_last_log_line():
    cluster = FakeCluster(backoffLimit=0)
    cluster.terminate_pod("1-head", 1, "Traceback\n  line 1\nMemoryError\n")
    assert cluster.reconcile()["message"] == "pod tiny-abcdef-1-head exited with code 1: MemoryError"


def test_suspension_deletes_the_head_before_the_trainer():
    cluster = FakeCluster()
    cluster.start_pods()
    status = cluster.patch_spec(suspend=True)
    assert (status["phase"], status["reason"], status["conditions"]) == ("Running", "Suspending", [])
    assert cluster.deleting_pod_names == {"1-head"}
    cluster.remove_deleted_pods()
    assert cluster.deleting_pod_names == {"1-trainer-0"}
    status = cluster.remove_deleted_pods()
    assert (status["phase"], status["conditions"][0]["status"]) == ("Suspended", "True")
    status = cluster.patch_spec(suspend=False)
    assert (status["restarts"], status["conditions"][0]["status"]) == (0, "False")
    assert cluster.pod_names == {"2-head", "2-trainer-0"}


def test_job_created_suspended_has_no_pods():
    assert FakeCluster(suspend=True).pods == {}


@pytest.mark.parametrize(
    ("changes", "expected_attempt"), [({"trainer": {"steps": 9}}, 2), ({"backoffLimit": 9}, 1), ({"seed": 0}, 1)]
)
def test_only_an_edit_of_worker_settings_restarts_the_pods(changes, expected_attempt):
    cluster = FakeCluster()
    cluster.start_pods()
    status = cluster.patch_spec(**changes)
    assert (status["attempt"], status["restarts"]) == (expected_attempt, 0)


def test_invalid_stored_spec_fails_with_the_field_path():
    cluster = FakeCluster(trainer={"steps": 0})
    assert (cluster.status["phase"], cluster.pods) == ("Failed", {})
    assert "trainer.steps" in cluster.status["message"]


@pytest.mark.parametrize("is_pod_removed", [False, True])
def test_eviction_does_not_count_toward_backoff_limit_even_if_the_head_crashes(is_pod_removed):
    cluster = FakeCluster(backoffLimit=0)
    cluster.start_pods()
    cluster.terminate_pod("1-head", 1)
    trainer = cluster.pods["tiny-abcdef-1-trainer-0"]
    trainer["metadata"]["deletionTimestamp"] = START_TIME.isoformat()
    trainer["status"]["conditions"] = [
        {"type": "DisruptionTarget", "status": "True", "reason": "PreemptionByScheduler"}
    ]
    cluster.removed_pods = [Pod(cluster.pods.pop("tiny-abcdef-1-trainer-0"))] if is_pod_removed else []
    status = cluster.reconcile()
    assert (status["phase"], status["restartCauses"]) == ("Restarting", {"Evicted": 1})


@pytest.mark.parametrize(
    ("message", "expected_phase"),
    [
        ("The node was low on memory", "Restarting"),
        ("exceeds the limit", "Failed"),
        ("The node was low on resource: ephemeral-storage.", "Failed"),
        ("The node was low on resource: memory. Container head has larger consumption of memory.", "Failed"),
    ],
)
def test_eviction_for_resource_overuse_counts_toward_backoff_limit(message, expected_phase):
    cluster = FakeCluster(backoffLimit=0)
    cluster.start_pods()
    condition = {"type": "DisruptionTarget", "status": "True", "reason": "TerminationByKubelet"}
    pod_status = {"phase": "Failed", "reason": "Evicted", "message": message, "conditions": [condition]}
    cluster.pods["tiny-abcdef-1-head"]["status"] = pod_status
    assert cluster.reconcile()["phase"] == expected_phase


def test_rollout_pod_is_replaced_within_the_attempt_until_its_fourth_crash():
    cluster = FakeCluster(rollout={"engine": "vllm"})
    for suffix in ("", "-1", "-2"):
        cluster.start_pods()
        cluster.terminate_pod(f"1-rollout-0{suffix}", 1)
        assert (cluster.reconcile()["phase"], cluster.status["attempt"]) == ("Running", 1)
    assert cluster.event_reasons.count("PodReplaced") == 3
    cluster.terminate_pod("1-rollout-0-3", 1)
    assert cluster.reconcile()["restartCauses"] == {"Crashed": 1}


def test_pod_stuck_in_termination_is_force_deleted():
    cluster = FakeCluster()
    cluster.start_pods()
    cluster.terminate_pod("1-head", 1)
    cluster.reconcile()
    assert cluster.last_plan.status_builder.seconds_until_deadline == 30 and "2-head" not in cluster.pod_names
    cluster.advance_time(30)
    assert [pod.member_name for pod in cluster.last_plan.pods_to_force_delete] == [
        "trainer-0"
    ] and "2-head" in cluster.pod_names


def test_active_deadline_resets_on_resume():
    cluster = FakeCluster(activeDeadlineSeconds=100, suspend=True)
    cluster.advance_time(500)
    cluster.patch_spec(suspend=False)
    cluster.start_pods()
    assert cluster.advance_time(99)["phase"] == "Running"
    assert (cluster.advance_time(1)["reason"], cluster.deleting_pod_names) == ("DeadlineExceeded", {"1-head"})


def test_finished_job_restarts_only_when_steps_are_raised():
    cluster = FakeCluster(ttlSecondsAfterFinished=60)
    cluster.start_pods()
    cluster.terminate_pod("1-head", 0)
    cluster.reconcile()
    cluster.remove_deleted_pods()
    assert cluster.patch_spec(backoffLimit=9)["phase"] == "Succeeded"
    status = cluster.patch_spec(trainer={"steps": 9})
    assert (status["attempt"], status["conditions"][0]["status"], status.get("completionTime")) == (2, "False", None)
    cluster.advance_time(60)
    assert not cluster.last_plan.is_job_expired


@pytest.mark.parametrize("reason", ["UnexpectedAdmissionError", "OutOfnvidia.com/gpu"])
def test_kubelet_rejection_counts_toward_backoff_limit_after_a_delay(reason):
    cluster = FakeCluster(backoffLimit=1)
    for attempt, expected_phase in ((1, "Restarting"), (2, "Failed")):
        rejection = {"phase": "Failed", "reason": reason, "startTime": cluster.now.isoformat()}
        cluster.pods[f"tiny-abcdef-{attempt}-trainer-0"]["status"] = rejection
        status = cluster.advance_time(59)
        assert (status["reason"], status["attempt"]) == ("Rejected", attempt) and reason in status["message"]
        assert cluster.advance_time(1)["phase"] == expected_phase


def test_drained_kueue_rollout_pod_is_replaced_only_after_it_terminates():
    cluster = FakeCluster(rollout={"engine": "vllm"})
    cluster.start_pods()
    deletion_metadata = {"deletionTimestamp": START_TIME.isoformat(), "finalizers": ["kueue.x-k8s.io/managed"]}
    cluster.pods["tiny-abcdef-1-rollout-0"]["metadata"] |= deletion_metadata
    assert cluster.reconcile()["phase"] == "Running" and "1-rollout-0-1" not in cluster.pod_names
    cluster.terminate_pod("1-rollout-0", 143)
    assert cluster.reconcile()["phase"] == "Running" and "1-rollout-0-1" in cluster.pod_names


@pytest.mark.parametrize("changes", [{"trainer": {"added": 1}}, {"algorithm": {"loss": "added"}}])
def test_unsupported_edit_keeps_the_pods_and_can_be_reverted(changes):
    cluster = FakeCluster()
    spec = cluster.job_body["spec"]
    cluster.start_pods()
    status = cluster.patch_spec(**changes)
    assert (status["phase"], status["observedGeneration"], cluster.deleting_pod_names) == ("Running", 1, set())
    assert "upgrade the operator" in status["message"] and cluster.event_reasons.count("UnsupportedSpec") == 1
    assert cluster.reconcile(Progress(step=5))["step"] == 5
    cluster.job_body["spec"] = spec
    status = cluster.patch_spec()
    assert (status["attempt"], status["message"], status["conditions"]) == (1, "", [])


def test_job_with_an_unsupported_spec_can_be_suspended():
    cluster = FakeCluster()
    cluster.start_pods()
    assert cluster.patch_spec(added=1, suspend=True)["reason"] == "Suspending"
    assert cluster.deleting_pod_names == {"1-head"}
    cluster.remove_deleted_pods()
    assert cluster.remove_deleted_pods()["phase"] == "Suspended"


def test_job_that_an_older_operator_failed_as_invalid_restarts():
    cluster = FakeCluster()
    cluster.start_pods()
    cluster.pods.clear()
    cluster.status.update(phase="Failed", reason="InvalidSpec")
    assert (cluster.reconcile()["restarts"], cluster.pod_names) == (0, {"2-head", "2-trainer-0"})


def test_fields_that_the_pinned_worker_rejects_are_named_with_the_remedy():
    cluster = FakeCluster()
    cluster.default_image = "worker:2"
    log = "grpojob: job.json is not a valid GRPOJob:\nspec.a: unknown field; ...\nspec.judgers[0].b: unknown field\n"
    cluster.terminate_pod("1-head", 2, log)
    assert cluster.reconcile()["message"] == (
        "the job's worker image worker:1 does not support spec.a, spec.judgers[0].b;"
        " revert the setting, or set spec.image to worker:2"
    )


def start_with_claim(size="100Gi", phase="Bound", **storage):
    cluster = FakeCluster(storage=storage)
    cluster.created_claim = {"spec": {"resources": {"requests": {"storage": size}}}, "status": {"phase": phase}}
    cluster.start_pods()
    return cluster


@pytest.mark.parametrize(
    ("settings", "size", "expected_size"),
    [({}, "1T", "1T"), ({}, "107G", None), ({"phase": "Pending"}, "1T", None), ({"claimName": "user"}, "1T", None)],
)
def test_raising_storage_size_expands_a_bound_created_claim_without_a_restart(settings, size, expected_size):
    cluster = start_with_claim(**settings)
    assert cluster.patch_spec(storage={"size": size})["attempt"] == 1
    assert cluster.last_plan.claim_size == expected_size


@pytest.mark.parametrize(
    ("storage", "blocking", "expected_phase", "expected_size"),
    [
        ({}, True, "Running", "313Gi"),
        ({}, False, "Running", "313Gi"),
        ({"claimName": "user"}, True, "Failed", None),
        ({"claimName": "user"}, False, "Running", None),
    ],
)
def test_storage_request_expands_the_claim_or_fails_a_blocked_job(storage, blocking, expected_phase, expected_size):
    cluster = start_with_claim(**storage)
    cluster.storage_request = STORAGE_REQUEST.model_copy(update={"blocking": blocking})
    assert (cluster.reconcile()["phase"], cluster.last_plan.claim_size) == (expected_phase, expected_size)


def test_job_restarts_on_a_size_change_after_the_expansion_timed_out():
    cluster = start_with_claim(claimName="user")
    cluster.terminate_pod(
        "1-head", 2, HeadReport(error="timeout", storage_request=STORAGE_REQUEST).model_dump_json(by_alias=True)
    )
    assert cluster.reconcile()["reason"] == "InsufficientStorage"
    assert cluster.patch_spec(storage={"size": "313Gi"})["attempt"] == 2


def test_job_that_crashed_on_a_full_claim_restarts_when_the_size_is_raised():
    cluster = start_with_claim()
    cluster.patch_spec(backoffLimit=0)
    cluster.terminate_pod("1-head", 1, "No space left on device")
    assert cluster.reconcile()["phase"] == "Failed"
    assert (cluster.patch_spec(storage={"size": "400Gi"})["attempt"], cluster.last_plan.claim_size) == (2, "400Gi")


@pytest.mark.parametrize(
    ("trainer_limits", "rollout_limits", "env", "expected_phase"),
    [
        ({"rdma/ib": 1}, {GPU: 1}, [], "Failed"),
        ({}, {GPU: 1, "vpc.amazonaws.com/efa": 1}, [], "Failed"),
        ({"rdma/ib": 1}, {GPU: 1, "rdma/ib": 1}, [], "Pending"),
        ({"rdma/ib": 1}, {}, [], "Pending"),
        ({"rdma/ib": 1}, {GPU: 1}, [{"name": "NCCL_NET", "value": "Socket"}], "Pending"),
        ({"example.com/default-processor": 1}, {GPU: 1}, [], "Pending"),
    ],
)
def test_rdma_mismatch_between_roles_fails_before_any_pod_is_created(
    trainer_limits, rollout_limits, env, expected_phase
):
    trainer = {"resources": {"limits": {GPU: 8} | trainer_limits}}
    cluster = FakeCluster(trainer=trainer, rollout={"resources": {"limits": rollout_limits}}, pod={"env": env})
    assert (cluster.status["phase"], bool(cluster.pods)) == (expected_phase, expected_phase == "Pending")


@pytest.mark.parametrize(("exit_code", "expected_phase"), [(0, "Succeeded"), (1, "Restarting"), (2, "Failed")])
def test_main_container_exit_code_sets_the_phase_while_a_sidecar_runs(exit_code, expected_phase):
    cluster = FakeCluster()
    cluster.start_pods()
    head = cluster.pods["tiny-abcdef-1-head"]
    cluster.terminate_pod("1-head", exit_code)
    head["spec"]["containers"].insert(0, {"name": "istio-proxy"})
    head["status"]["phase"] = "Running"
    assert cluster.reconcile()["phase"] == expected_phase and Pod(head).has_leftover_sidecars


def test_volume_init_pod_runs_alone_and_once_if_a_user_volume_prevents_fs_group():
    cluster = FakeCluster(pod={"volumes": [{"name": "cache", "persistentVolumeClaim": {"claimName": "team"}}]})
    assert cluster.start_pods()["phase"] == "Pending"
    (pod,) = map(Pod, cluster.pods.values())
    assert (pod.claim_names, pod.body["spec"]["securityContext"]["fsGroup"]) == ({"tiny-abcdef"}, 1000)
    cluster.terminate_pod("1-volume-init", 0)
    cluster.reconcile()
    assert cluster.start_pods()["phase"] == "Running"
    cluster.patch_spec(trainer={"steps": 9})
    cluster.remove_deleted_pods()
    cluster.remove_deleted_pods()
    assert cluster.pod_names == {"1-volume-init", "2-head", "2-trainer-0"}


@pytest.mark.parametrize(("replicas", "expected_delay"), [(1, 0), (2, 120)])
def test_unschedulable_head_is_replaced_by_a_head_without_requests(replicas, expected_delay):
    cluster = FakeCluster(trainer={"replicas": replicas}, head={"resources": {"requests": {"cpu": 4}}})
    condition = {"type": "PodScheduled", "status": "False", "message": "1 Insufficient cpu"}
    cluster.pods["tiny-abcdef-1-head"]["status"] = {
        "conditions": [condition | {"lastTransitionTime": START_TIME.isoformat()}]
    }
    cluster.reconcile()
    assert "1-head-1" not in cluster.pod_names  # The trainers are not scheduled yet.
    cluster.start_pods()
    assert ("1-head-1" in cluster.pod_names) == (expected_delay == 0)
    cluster.advance_time(expected_delay)
    assert cluster.pods["tiny-abcdef-1-head-1"]["spec"]["containers"][0]["resources"]["requests"]["cpu"] == "0"
    assert (cluster.deleting_pod_names, cluster.start_pods()["phase"], cluster.status["attempt"]) == (
        {"1-head"},
        "Running",
        1,
    )


def test_job_with_a_rejected_edit_restarts_with_its_previous_spec():
    cluster = FakeCluster(trainer={"steps": 5})
    cluster.start_pods()
    body = tiny_models.deep_merge(
        cluster.job_body, {"metadata": {"generation": 2}, "spec": {"trainer": {"steps": 9}, "backoffLimit": 7}}
    )
    applied_job = find_applied_job(Job(body), [Pod(pod) for pod in cluster.pods.values()])
    assert (applied_job.spec.trainer.steps, applied_job.spec.backoff_limit, applied_job.has_pending_edit) == (
        5,
        7,
        False,
    )
    cluster.job_body = applied_job.body
    cluster.terminate_pod("1-head", 1)
    status = cluster.reconcile(edit_error="unknown field")
    assert (status["attempt"], status["observedGeneration"], status["conditions"][0]["type"]) == (2, 1, "SpecRejected")


def test_pods_wait_for_a_binding_claim_and_a_single_pod_binds_an_unbound_claim():
    cluster = FakeCluster(suspend=True)
    cluster.job_body["spec"]["suspend"] = False
    unbound_claims = {"tiny-abcdef": {"spec": {"accessModes": ["ReadWriteOnce"]}, "status": {"phase": "Pending"}}}
    cluster.reconcile(is_claim_binding=True)
    assert cluster.pod_names == set()
    cluster.reconcile(head_claims=unbound_claims)
    assert cluster.pod_names == {"1-trainer-0"}
    cluster.now += timedelta(seconds=3)
    cluster.reconcile(head_claims=unbound_claims)
    assert cluster.pod_names == {"1-trainer-0", "1-head"}


@pytest.mark.parametrize(
    ("init_state", "expected_reason"),
    [({"running": {}}, "Starting"), ({"waiting": {"reason": "ErrImagePull"}}, "ErrImagePull")],
)
def test_init_container_is_a_normal_start_unless_it_cannot_run(init_state, expected_reason):
    cluster = FakeCluster(storage={"claimName": "user"})
    cluster.pods["tiny-abcdef-1-trainer-0"]["status"] = {
        "initContainerStatuses": [{"name": "create-directories", "state": init_state}],
        "containerStatuses": [{"name": "trainer", "state": {"waiting": {"reason": "PodInitializing"}}}],
    }
    assert cluster.reconcile()["reason"] == expected_reason
