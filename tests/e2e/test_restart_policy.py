"""The operator's decisions to delete, keep and restart a job's pods. These jobs do not train."""

import json
from datetime import datetime
from itertools import pairwise

from tests.e2e import jobs
from tests.e2e.admission import mutate_pods
from tests.e2e.shell_jobs import apply_shell_job
from tests.utils import tiny_models
from tests.utils.processes import wait_until

SIDECAR_PATCH = (
    "[JSONPatch{op: 'add', path: '/spec/containers/0', value: Object.spec.containers{name: 'proxy',"
    " image: object.spec.containers[0].image, command: ['sleep', '3600']}},"
    " JSONPatch{op: 'copy', from: '/spec/containers/1/securityContext', path: '/spec/containers/0/securityContext'}]"
)
DISK_PRESSURE_MESSAGE = "The node was low on resource: ephemeral-storage. Threshold quantity: 10Gi, available: 9Gi. "


def test_job_with_injected_sidecars_succeeds_and_keeps_its_log(cluster):
    with mutate_pods(cluster, "inject", SIDECAR_PATCH):
        apply_shell_job(cluster, "meshed", "echo finished", pod={"labels": {"inject": "true"}})
        assert cluster.wait_for_phase("meshed", "Succeeded", timeout_seconds=90)["restarts"] == 0
    wait_until("the sidecars to stop", lambda: not cluster.list_live_pods("meshed"))
    (head,) = cluster.list_pods("meshed", "head")
    assert len(head["spec"]["containers"]) == 2
    assert cluster.kubectl("logs", head["metadata"]["name"], "--container=head").stdout == "finished\n"


def test_crashing_job_backs_off_exponentially_and_restarts_when_backoff_limit_is_raised(cluster):
    apply_shell_job(cluster, "crashing", "exit 1")
    status = cluster.wait_for_phase("crashing", "Failed", timeout_seconds=120)
    assert (status["reason"], status["attempt"]) == ("BackoffLimitExceeded", 4)
    delays = [
        datetime.fromisoformat(head["metadata"]["creationTimestamp"])
        - datetime.fromisoformat(previous["status"]["containerStatuses"][0]["state"]["terminated"]["finishedAt"])
        for previous, head in pairwise(cluster.list_pods("crashing", "head"))
    ]
    assert delays[1].seconds >= jobs.BACKOFF_SECONDS and delays[2].seconds >= 2 * jobs.BACKOFF_SECONDS
    cluster.patch_spec("crashing", backoffLimit=4)
    wait_until("the fifth attempt", lambda: len(cluster.list_pods("crashing", "head")) == 5)


def test_invalid_edits_keep_the_running_pods_until_the_spec_is_corrected(cluster):
    apply_shell_job(cluster, "edited", "sleep 3600")
    cluster.wait_for_phase("edited", "Running")
    pod_uids = [pod["metadata"]["uid"] for pod in cluster.list_pods("edited")]
    for settings, error in (
        ({"env": [{"name": "A", "valeu": "b"}]}, "valeu"),
        ({"envFrom": [{"secretRef": {"name": "absent"}}]}, "Secret absent does not exist"),
        ({"envFrom": [{"configMapRef": {"name": "absent"}}]}, "ConfigMap absent does not exist"),
    ):
        cluster.patch_spec("edited", trainer={"pod": {"env": None} | settings})
        status = cluster.wait_for_status("edited", lambda status, error=error: error in str(status["conditions"]), 90)
        assert (status["phase"], status["attempt"], status["conditions"][0]["type"]) == ("Running", 1, "SpecRejected")
    pods = cluster.list_pods("edited")
    assert [pod["metadata"]["uid"] for pod in pods if "deletionTimestamp" not in pod["metadata"]] == pod_uids

    cluster.kubectl("create", "secret", "generic", "present")
    cluster.patch_spec("edited", trainer={"pod": {"envFrom": [{"secretRef": {"name": "present"}}]}})
    assert cluster.wait_for_status("edited", lambda status: status["attempt"] == 2, 90)["conditions"] == []


def test_suspended_is_false_with_a_warning_if_the_save_is_killed(cluster):
    report = json.dumps({"progress": {"step": 22, "checkpointStep": 20}})
    apply_shell_job(cluster, "unsaved", f"trap '' TERM; echo '{report}' > /dev/termination-log; echo ready; sleep 3600")
    cluster.wait_for_phase("unsaved", "Running")
    wait_until("the head to ignore SIGTERM", lambda: "] ready" in cluster.read_logs("unsaved"))
    cluster.patch_spec("unsaved", suspend=True)
    status = cluster.wait_for_status("unsaved", lambda status: status["reason"] == "CheckpointNotSaved", 60)
    assert (status["phase"], status["step"], status["checkpointStep"]) == ("Suspended", 22, 20)
    assert [(condition["type"], condition["status"]) for condition in status["conditions"]] == [("Suspended", "False")]
    wait_until(
        "the Event", lambda: "killed before it saved a checkpoint" in " ".join(cluster.get_warning_events("unsaved"))
    )


def test_network_policy_follows_rollout_endpoints(cluster):
    cluster.apply(tiny_models.build_manifest("served", **jobs.UNSCHEDULED_SPEC))
    for attempt, endpoints in enumerate((None, ["http://vllm:8000"], None), start=1):
        if attempt > 1:
            cluster.patch_spec("served", rollout={"engine": "vllm", "endpoints": endpoints})
        cluster.wait_for_status(
            "served", lambda status, attempt=attempt: status.get("launched") and status["attempt"] == attempt
        )
        (policy,) = cluster.get("networkpolicies", "--selector=grpojob.dev/job=served")["items"]
        assert ("matchExpressions" in policy["spec"]["podSelector"]) == bool(endpoints)


def test_disk_pressure_eviction_counts_toward_backoff_limit(cluster):
    """The test writes the status that a kubelet would, because real disk pressure would evict every test's pods."""
    cluster.apply(tiny_models.build_manifest("evicted", **jobs.UNSCHEDULED_SPEC, backoffLimit=0))
    cluster.wait_for_status("evicted", lambda status: status.get("launched"))
    condition = {"type": "DisruptionTarget", "status": "True", "reason": "TerminationByKubelet"}
    status = {"phase": "Failed", "reason": "Evicted", "message": DISK_PRESSURE_MESSAGE, "conditions": [condition]}
    patch = json.dumps({"status": status})
    cluster.kubectl(
        "patch", "pod", cluster.get_pod_name("evicted", "trainer"), "--subresource=status", f"--patch={patch}"
    )
    status = cluster.wait_for_phase("evicted", "Failed", timeout_seconds=90)
    assert status["reason"] == "BackoffLimitExceeded" and "low on resource: ephemeral-storage" in status["message"]
