"""The start and the completion of a job on a cluster, and the reasons that it reports while pending."""

import json
import re
import time
from collections import Counter
from contextlib import contextmanager

import pytest
import torch
from safetensors.torch import load_file

from grpojob_api.spec.resources import GPU
from tests.e2e import jobs
from tests.e2e.admission import mutate_pods
from tests.utils import reference, tiny_models
from tests.utils.processes import wait_until

# Kueue's webhook gates each pod and gives it a finalizer.
KUEUE_PATCH = (
    "[JSONPatch{op: 'add', path: '/metadata/finalizers', value: ['kueue.x-k8s.io/managed']},"
    " JSONPatch{op: 'add', path: '/spec/schedulingGates', value: [{'name': 'kueue.x-k8s.io/admission'}]}]"
)


@contextmanager
def advertise_gpus(cluster, count):
    """Add GPU capacity to the node's status, which satisfies the scheduler. The node has no such device."""
    node = cluster.get("nodes")["items"][0]["metadata"]["name"]

    def set_gpu_capacity(value):
        patch = {"status": {"capacity": {GPU: value}, "allocatable": {GPU: value}}}
        cluster.kubectl("patch", "node", node, "--subresource=status", f"--patch={json.dumps(patch)}")

    set_gpu_capacity(str(count))
    try:
        yield
    finally:
        set_gpu_capacity(None)


def test_gpu_job_is_pending_with_the_schedulers_reason_until_a_node_has_gpus(cluster, files):
    if any(GPU in node["status"]["capacity"] for node in cluster.get("nodes")["items"]):
        pytest.skip("this cluster has GPUs")
    gpu = {"resources": {"limits": {GPU: 1}}}
    cluster.apply(tiny_models.build_manifest("gpu", rollout=gpu, trainer=gpu, files=files))
    status = cluster.wait_for_status("gpu", lambda status: f"Insufficient {GPU}" in status["message"])
    assert status["phase"] == "Pending"
    requests = {
        pod["metadata"]["labels"]["grpojob.dev/role"]: pod["spec"]["containers"][0]["resources"].get("requests", {})
        for pod in cluster.list_pods("gpu")
    }
    gpu_requests = {GPU: "1", "cpu": "500m", "memory": "4Gi"}
    assert requests == {"head": {"cpu": "100m", "memory": "1Gi"}, "trainer": gpu_requests, "rollout": gpu_requests}
    with advertise_gpus(cluster, 2):
        cluster.wait_for_phase("gpu", "Running")
        cluster.kubectl("delete", "grpojob", "gpu")
        wait_until("the garbage collection of the pods", lambda: not cluster.list_pods("gpu"))
    assert cluster.get("pvc", status["claimName"])["status"]["phase"] == "Bound"


def test_invalid_input_fails_without_a_restart_and_reports_the_error(cluster, files):
    cluster.apply(tiny_models.build_manifest("typo", data={"train": {"path": "trian.jsonl"}}, files=files))
    status = cluster.wait_for_phase("typo", "Failed")
    assert status["message"] == "cannot read /files/trian.jsonl: No such file or directory"
    assert (status["restarts"], status["conditions"][0]["reason"]) == (0, "InvalidInput")
    wait_until("the workers to terminate", lambda: not cluster.list_live_pods("typo"))


def test_gradient_of_two_trainer_pods_matches_a_single_rank(cluster, files, project, grpojob, tmp_path):
    trainer = {"steps": 1, "promptsPerStep": 3, "replicas": 2}
    cluster.apply(tiny_models.build_manifest("pair", trainer=trainer, files=files))
    cluster.wait_for_status("pair", lambda _: len(cluster.list_pods("pair", "trainer")) == 2)
    cluster.wait_for_phase("pair", "Succeeded")
    cluster.download_output("pair", ["checkpoints"], tmp_path)
    project.write_manifest(trainer=trainer)
    grpojob("run")

    def load_first_moment(output_directory, file_names):
        """Return Adam's first moment, which after one step is 0.1 times the gradient."""
        shards = [load_file(output_directory / "checkpoints/step-000001" / name) for name in file_names]
        names = sorted(name for name in shards[0] if name.endswith(":exp_avg"))
        return torch.cat([shard[name].flatten() for name in names for shard in shards])

    actual = load_first_moment(tmp_path, ["optimizer.safetensors", "optimizer-1.safetensors"])
    expected = load_first_moment(project.output_directory, ["optimizer.safetensors"])
    assert reference.compute_relative_error(actual, expected) < 1e-5


@pytest.mark.parametrize(
    ("changes", "error_pattern"),
    [
        ({"image": "localhost/absent:1"}, 'image "localhost/absent:1"'),
        ({"storage": {"claimName": "absent"}}, 'persistentvolumeclaim "absent" not found'),
        ({"files": {"configMap": "absent"}}, r'configmaps? "absent" not found'),
        ({"pod": {"envFrom": [{"secretRef": {"name": "absent"}}]}}, r'secrets? "absent" not found'),
        ({"pod": {"tolerations": [{"kee": "a"}]}}, r'unknown field "spec\.tolerations\[0\]\.kee"'),
        ({"pod": {"securityContext": {"capabilities": {"add": ["IPC_LOCK"]}}}}, "violates PodSecurity"),
    ],
    ids=["image", "claim", "configmap", "secret", "typo", "rdma"],
)
def test_pod_start_failure_is_reported_in_the_status_and_events(cluster, files, changes, error_pattern):
    """The kubelet names a kind in the singular if it reads from a watch cache, and in the plural otherwise."""
    cluster.apply(tiny_models.build_manifest("blocked", **{"storage": files} | changes))
    status = cluster.wait_for_status("blocked", lambda status: re.search(error_pattern, status["message"]), 90)
    assert status["phase"] == "Pending"
    wait_until("the Event", lambda: re.search(error_pattern, cluster.describe_job("blocked").partition("Events:")[2]))


def test_exceeded_quota_is_reported_and_the_job_launches_after_its_removal(cluster):
    cluster.kubectl("create", "quota", "small", "--hard=pods=1")
    try:
        cluster.apply(tiny_models.build_manifest("quota", **jobs.UNSCHEDULED_SPEC))
        wait_until("the cause", lambda: "exceeded quota: small" in cluster.describe_job("quota"))
    finally:
        cluster.kubectl("delete", "quota", "small")
    cluster.wait_for_status("quota", lambda status: status.get("launched"))


@pytest.mark.parametrize("deadline", ["startupDeadlineSeconds", "activeDeadlineSeconds"])
def test_exceeded_deadline_fails_the_job_and_its_ttl_deletes_it(cluster, deadline):
    cluster.apply(tiny_models.build_manifest("expired", **jobs.UNSCHEDULED_SPEC, **{deadline: 2}))
    cluster.wait_for_condition("expired", "Failed")
    assert cluster.get_status("expired")["reason"] == ("Startup" if "startup" in deadline else "") + "DeadlineExceeded"
    wait_until("the deletion of the pods", lambda: not cluster.list_pods("expired"))
    cluster.patch_spec("expired", ttlSecondsAfterFinished=3)
    cluster.kubectl("wait", "grpojob/expired", "--for=delete", "--timeout=120s")


def test_queue_time_is_excluded_from_the_deadline_and_finalizers_do_not_block_a_restart(cluster):
    job = tiny_models.build_manifest("queued", **jobs.UNSCHEDULED_SPEC, startupDeadlineSeconds=8)
    job["metadata"]["labels"] = {"kueue.x-k8s.io/queue-name": "team"}
    with mutate_pods(cluster, "kueue.x-k8s.io/queue-name", KUEUE_PATCH):
        cluster.apply(job)
        cluster.wait_for_phase("queued", "Queued")
        time.sleep(9)
        assert cluster.get_status("queued")["phase"] == "Queued"
        cluster.kubectl("delete", "pod", cluster.get_pod_name("queued", "head"), "--wait=false")
        cluster.wait_for_status("queued", lambda status: (status["phase"], status["attempt"]) == ("Queued", 2))
        pods = [pod["metadata"] for pod in cluster.list_pods("queued")]
        for pod in pods:
            cluster.kubectl("patch", "pod", pod["name"], "--type=merge", '--patch={"metadata": {"finalizers": null}}')
    assert Counter(pod["labels"]["kueue.x-k8s.io/pod-group-name"][-2:] for pod in pods) == {"-1": 2, "-2": 2}
    group = {"kueue.x-k8s.io/pod-group-total-count": "2", "kueue.x-k8s.io/retriable-in-group": "false"}
    assert all(pod["annotations"].items() >= group.items() for pod in pods)


def test_unshared_claim_is_reported_and_a_pod_on_an_unreachable_node_is_force_deleted(cluster, files):
    node = {"apiVersion": "v1", "kind": "Node", "metadata": {"name": "unreachable", "labels": {"pool": "unreachable"}}}
    cluster.apply(node | {"status": {"capacity": {"cpu": "9", "memory": "9Gi", "pods": "9"}}})
    remote_node = {"nodeSelector": {"pool": "unreachable"}, "tolerations": [{"operator": "Exists"}]}
    sandbox_node = {"nodeSelector": {"kubernetes.io/os": "linux"}}
    try:
        cluster.apply(
            tiny_models.build_manifest(
                "unshared",
                trainer={"pod": remote_node},
                head={"pod": sandbox_node},
                storage=files,
                files=files,
                terminationGracePeriodSeconds=1,
            )
        )
        assert "the claim files, which is not ReadWriteMany" in cluster.wait_for_phase("unshared", "Failed")["message"]
        wait_until(
            "the deletion of the trainer",
            lambda: "deletionTimestamp" in cluster.list_pods("unshared", "trainer")[0]["metadata"],
        )
        wait_until("the forced deletion of the trainer", lambda: not cluster.list_live_pods("unshared"), 60)
    finally:
        cluster.kubectl("delete", "node", "unreachable")


def test_kubectl_explain_accepts_the_short_name(installed_cluster):
    text = installed_cluster.kubectl("explain", "grpo.spec.trainer.pod.sharedMemory").stdout
    assert "The size of /dev/shm" in text
