"""Faults that a job tolerates without a restart, injected in sequence into one job with vLLM and a judger pod."""

import json
import math
import time

import pytest

from grpojob_api import metrics
from tests.e2e import image, jobs
from tests.utils import tiny_models
from tests.utils.processes import wait_until

JOB_NAME = "tolerant"
RAY_CLIENT_SCRIPT = (
    "import ray; from ray._raylet import GcsClient; print('nodes:', len(GcsClient('{}:6379').get_all_node_info(5)))"
)


@pytest.fixture(scope="module")
def cluster(installed_cluster, files, query_prometheus):
    judger = {"name": "letters", "type": "ray.actor", "handler": {"python": "rewards.py:letters"}}
    rollout = jobs.VLLM | {"agent": {"python": "faults.py:chat"}}
    trainer = {"steps": 1_000_000, "learningRate": 1e-4}
    installed_cluster.apply(
        tiny_models.build_manifest(
            JOB_NAME,
            rollout=rollout,
            judgers=[judger],
            trainer=trainer,
            data={"eval": {"path": "train.jsonl"}},
            files=files,
        )
    )
    installed_cluster.wait_for_status(JOB_NAME, lambda status: status["reason"] == "LoadingModel", timeout_seconds=400)
    yield installed_cluster
    installed_cluster.kubectl("delete", "grpojob", JOB_NAME, "--cascade=foreground")


def assert_training_continues(cluster):
    """Assert that the first attempt trains more than 10 further steps, and return the records of metrics.jsonl."""
    cluster.wait_for_status(JOB_NAME, lambda status: status["reason"] == "Running")
    initial_step = cluster.get_status(JOB_NAME)["step"]
    status = cluster.wait_for_status(JOB_NAME, lambda status: status["step"] > initial_step + 10)
    assert (status["attempt"], status["restarts"], len(cluster.list_live_pods(JOB_NAME))) == (1, 0, 4)
    text = cluster.kubectl("exec", cluster.get_pod_name(JOB_NAME, "head"), "--", "cat", "/output/metrics.jsonl").stdout
    return [json.loads(line) for line in text.split("\n")[:-1]]


def wait_until_step_is_constant(cluster, interval_seconds=8):
    """Return `status.step` once it is unchanged for `interval_seconds`, which exceeds the operator's poll interval."""

    def get_constant_status():
        status = cluster.get_status(JOB_NAME)
        time.sleep(interval_seconds)
        return cluster.get_status(JOB_NAME)["step"] == status["step"] and status

    return wait_until("training to block", get_constant_status)["step"]


def test_rollout_pod_evicted_while_the_model_loads_is_replaced_without_a_restart(cluster):
    pod = cluster.get_pod_name(JOB_NAME, "rollout")
    find_actor_command = ["exec", pod, "--", "pgrep", "--full", "ray::RolloutWorker"]
    wait_until("the engine's actor", lambda: not cluster.kubectl(*find_actor_command, check=False).returncode)
    cluster.evict_pod(pod)
    assert cluster.wait_for_status(JOB_NAME, lambda status: status["step"] > 0, timeout_seconds=400)["attempt"] == 1
    assert "the pod of rollout-0 was lost while the model loaded" in cluster.read_logs(JOB_NAME, line_count=-1)


def test_killed_rollout_pod_is_replaced_and_receives_the_current_weights(cluster):
    cluster.wait_for_status(JOB_NAME, lambda status: status["step"] > 0)
    old_pod = cluster.get_pod_name(JOB_NAME, "rollout")
    cluster.kubectl("exec", old_pod, "--", "pkill", "--signal=KILL", "--full", "bin/grpojob worker", check=False)
    wait_until("the Event", lambda: f"pod {old_pod} exited" in cluster.describe_job(JOB_NAME))
    records = assert_training_continues(cluster)
    assert cluster.get_pod_name(JOB_NAME, "rollout") != old_pod and records[-1]["engine_replacements"] == 1
    assert all(record["logprob_mismatch_max"] < 1e-3 for record in records)
    assert any(record["grad_norm"] for record in records[-5:])


def test_deleted_judger_pod_is_replaced_without_unscored_episodes(cluster):
    cluster.kubectl("delete", "pod", cluster.get_pod_name(JOB_NAME, "judger"))
    assert not any(record["unscored"] for record in assert_training_continues(cluster))


def test_every_panel_has_data_and_every_series_passes_promtool(cluster, query_prometheus):
    for name in ("job", "fleet"):
        dashboard = json.loads((tiny_models.REPOSITORY_ROOT / f"charts/grpojob/files/{name}.json").read_text())
        queries = [target["expr"] for panel in dashboard["panels"] for target in panel.get("targets", [])]
        assert len(queries) >= 10
        for query in queries:
            samples = query_prometheus(query.replace("$namespace", cluster.namespace).replace("$grpojob", JOB_NAME))
            assert any(map(math.isfinite, samples.values())), query
    (operator,) = cluster.get("pods", "--selector=app.kubernetes.io/name=grpojob-operator")["items"]
    pages = [
        cluster.run_command("curl", "--fail", "--silent", f"{pod['status']['podIP']}:9400/metrics").stdout
        for pod in (operator, *cluster.list_live_pods(JOB_NAME, "head"))
    ]
    cluster.run_command("promtool", "check", "metrics", stdin="".join(pages))
    for prefix, names in (
        (metrics.JOB_PREFIX, metrics.JOB_METRICS),
        (metrics.OPERATOR_PREFIX, metrics.OPERATOR_METRICS),
    ):
        assert all(f"\n{prefix}{name}" in "".join(pages) for name in names)


def test_ray_rejects_a_client_without_the_jobs_token(cluster):
    script = RAY_CLIENT_SCRIPT.format(cluster.get("pod", cluster.get_pod_name(JOB_NAME, "head"))["status"]["podIP"])
    exec_prefix = ["exec", cluster.get_pod_name(JOB_NAME, "judger"), "--", "env"]
    assert "nodes:" in cluster.kubectl(*exec_prefix, "python", "-c", script).stdout
    for auth_variable in ("RAY_AUTH_MODE=disabled", "RAY_AUTH_TOKEN=invalid"):
        result = cluster.kubectl(*exec_prefix, auth_variable, "timeout", "30", "python", "-c", script, check=False)
        assert "nodes:" not in result.stdout and "authenticat" in result.stderr.lower()


def test_api_server_restart_does_not_interrupt_the_job(cluster):
    initial_status = cluster.get_status(JOB_NAME)
    cluster.find_sandbox_process("kube-apiserver").kill()
    wait_until("the API server", lambda: not cluster.kubectl("get", "grpojob", JOB_NAME, check=False).returncode)
    assert_training_continues(cluster)
    assert cluster.get_status(JOB_NAME)["startTime"] == initial_status["startTime"]


def test_operator_killed_during_pod_creation_creates_each_pod_once(cluster):
    names = [f"many-{index}" for index in range(40)]
    cluster.apply(
        {
            "apiVersion": "v1",
            "kind": "List",
            "items": [tiny_models.build_manifest(name, **jobs.UNSCHEDULED_SPEC) for name in names],
        }
    )
    cluster.find_sandbox_process("grpojob-operato").kill()  # Linux truncates process names to 15 characters.

    def get_launched_statuses():
        statuses = [
            job.get("status", {}) for job in cluster.get("grpojobs")["items"] if job["metadata"]["name"] in names
        ]
        return all(status.get("launched") for status in statuses) and statuses

    statuses = wait_until("the launch of every job", get_launched_statuses)
    assert {(status["attempt"], status["restarts"]) for status in statuses} == {(1, 0)}
    pods = cluster.get("pods", f"--selector=grpojob.dev/job in ({','.join(names)})")["items"]
    assert len(pods) == 2 * len(names)
    cluster.kubectl("delete", "grpojobs", *names, "--wait=false")
    assert_training_continues(cluster)


def test_helm_upgrade_to_the_built_image_does_not_restart_job_pods(cluster, tmp_path):
    built_image = image.build_operator_image(tmp_path, cluster.find_sandbox_process("containerd"))
    pod_uids = {pod["metadata"]["uid"] for pod in cluster.list_live_pods(JOB_NAME)}
    upgrade_arguments = ["upgrade", "test", tiny_models.REPOSITORY_ROOT / "charts/grpojob", "--reuse-values"]
    assert "imagee" in cluster.helm(*upgrade_arguments, "--set=operator.imagee=typo", check=False).stderr
    cluster.helm(
        *upgrade_arguments, f"--set=operator.image={built_image},worker.image=next,singleNamespace=true", "--wait"
    )
    try:
        import_result = cluster.kubectl(
            "exec", "deployment/test-operator", "--", "python3", "-c", "import torch", check=False
        )
        assert "No module named 'torch'" in import_result.stderr
        assert_training_continues(cluster)
        assert {pod["metadata"]["uid"] for pod in cluster.list_live_pods(JOB_NAME)} == pod_uids
    finally:
        cluster.helm("rollback", "test", "--wait")


def test_partition_during_weight_sync_is_detected_and_suspension_saves_the_step(cluster):
    """Keep this test last, because it suspends the shared job."""
    cluster.wait_for_status(JOB_NAME, lambda status: status["step"] > 0)
    trainer_ip, rollout_ip = (
        cluster.list_live_pods(JOB_NAME, role)[0]["status"]["podIP"] for role in ("trainer", "rollout")
    )
    with cluster.drop_packets() as drop:
        drop(f"ip saddr {trainer_ip} ip daddr {rollout_ip}")  # Only the weight broadcast uses this route.
        blocked_step = wait_until_step_is_constant(cluster)
        drop(f"ip saddr {rollout_ip}")
        message = "a weight update failed: the pod of rollout-0 is unreachable"
        wait_until("the head to detect the partition", lambda: message in cluster.read_logs(JOB_NAME), 20)
        cluster.kubectl("delete", "pod", cluster.get_pod_name(JOB_NAME, "rollout"), "--wait=false")
        cluster.patch_spec(JOB_NAME, suspend=True)
        cluster.wait_for_condition(JOB_NAME, "Suspended", timeout_seconds=60)
    status = cluster.get_status(JOB_NAME)
    assert status["checkpointStep"] == status["step"] == blocked_step + 1
    with cluster.mount_claim(status["claimName"]) as pod:
        checkpoint_names = cluster.kubectl("exec", pod, "--", "ls", f"{JOB_NAME}/checkpoints").stdout
    assert f"step-{status['step']:06d}" in checkpoint_names
