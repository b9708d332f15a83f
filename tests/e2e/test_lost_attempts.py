"""Faults and edits that end an attempt, injected in sequence into one job with a tiny model."""

import json
import re

import pytest

from tests.utils import tiny_models
from tests.utils.processes import wait_until

JOB_NAME = "restarted"


@pytest.fixture(scope="module")
def cluster(installed_cluster, files):
    job = tiny_models.build_manifest(
        JOB_NAME,
        rollout={"agent": {"python": "faults.py:chat"}},
        trainer={"steps": 1_000_000},
        checkpoint={"everySteps": 5},
        head={"resources": {"limits": {"memory": "2Gi"}}},
        files=files,
        progressDeadlineSeconds=70,
        terminationGracePeriodSeconds=15,
        backoffLimit=9,
    )
    installed_cluster.apply(job)
    installed_cluster.wait_for_status(JOB_NAME, lambda status: status["step"] > 5)
    yield installed_cluster
    installed_cluster.kubectl("delete", "grpojob", JOB_NAME, "--cascade=foreground")


def run_in_head(cluster, *command):
    cluster.kubectl("exec", cluster.get_pod_name(JOB_NAME, "head"), "--", *command, check=False)


def wait_for_recovery(cluster, previous_status):
    """Wait until the next attempt trains. Return the step that it resumed from, and the new restart causes."""

    def find_resume_message():
        pods = cluster.list_live_pods(JOB_NAME)
        assert len({pod["metadata"]["labels"]["grpojob.dev/attempt"] for pod in pods}) <= 1
        next_attempt = previous_status["attempt"] + 1
        head_selector = f"grpojob.dev/job={JOB_NAME},grpojob.dev/role=head,grpojob.dev/attempt={next_attempt}"
        log = cluster.kubectl("logs", "--selector", head_selector, "--tail=-1", check=False).stdout
        return re.search(r"resuming after step (\d+)", log)

    step = int(wait_until("the next attempt", find_resume_message, 240)[1])
    # The status keeps the previous attempt's last step until the new driver reports.
    max_step = max(step, previous_status["step"], cluster.get_status(JOB_NAME)["step"])
    current_status = cluster.wait_for_status(
        JOB_NAME, lambda status: status["phase"] == "Running" and status["step"] > max_step
    )
    assert step > previous_status["step"] - 5 and current_status["attempt"] == previous_status["attempt"] + 1
    return step, [
        cause
        for cause, count in current_status["restartCauses"].items()
        if count != previous_status["restartCauses"].get(cause)
    ]


def test_evicted_trainer_saves_a_checkpoint_and_does_not_count_toward_backoff_limit(cluster):
    cluster.patch_spec(JOB_NAME, backoffLimit=0)
    previous_status = cluster.wait_for_status(JOB_NAME, lambda status: status["step"] % 5)
    pod = cluster.get_pod_name(JOB_NAME, "trainer")
    cluster.evict_pod(pod)
    step, causes = wait_for_recovery(cluster, previous_status)
    cluster.patch_spec(JOB_NAME, backoffLimit=9)
    assert step >= previous_status["step"] and causes == ["Evicted"]
    assert f"pod {pod} was evicted" in cluster.describe_job(JOB_NAME)
    run_log = cluster.kubectl("exec", cluster.get_pod_name(JOB_NAME, "head"), "--", "cat", "/output/run.log").stdout
    assert "stopped by SIGTERM" in run_log


def test_killed_head_starts_a_new_attempt_and_keeps_its_log(cluster):
    previous_status = cluster.get_status(JOB_NAME)
    head = cluster.get_pod_name(JOB_NAME, "head")
    run_in_head(cluster, "pkill", "--signal=KILL", "--full", "bin/grpojob head")
    assert wait_for_recovery(cluster, previous_status)[1] == ["Crashed"]
    assert f"step {previous_status['step']}/" in cluster.kubectl("logs", head).stdout


def test_head_out_of_memory_is_recorded_as_oom_killed(cluster):
    previous_status = cluster.get_status(JOB_NAME)
    run_in_head(cluster, "touch", "/home/grpojob/allocate")
    assert wait_for_recovery(cluster, previous_status)[1] == ["OOMKilled"]


def test_stalled_driver_is_restarted_and_counted(cluster):
    previous_status = cluster.get_status(JOB_NAME)
    run_in_head(cluster, "touch", "/home/grpojob/block")
    assert wait_for_recovery(cluster, previous_status)[1] == ["Stalled"]
    assert "made no progress for 70 s" in cluster.describe_job(JOB_NAME)
    (operator,) = cluster.get("pods", "--selector=app.kubernetes.io/name=grpojob-operator")["items"]
    metrics_text = cluster.run_command("curl", "--silent", f"{operator['status']['podIP']}:9400/metrics").stdout
    assert f'restarts_total{{cause="Stalled",grpojob="{JOB_NAME}",namespace="{cluster.namespace}"}} 1.0' in metrics_text


def test_suspension_saves_the_last_step_and_deletes_every_pod(cluster):
    previous_status = cluster.wait_for_status(JOB_NAME, lambda status: status["step"] % 5)
    cluster.patch_spec(JOB_NAME, suspend=True)
    cluster.wait_for_condition(JOB_NAME, "Suspended")
    suspended = cluster.get_status(JOB_NAME)
    assert not cluster.list_live_pods(JOB_NAME)
    cluster.patch_spec(JOB_NAME, suspend=False)
    step, causes = wait_for_recovery(cluster, previous_status)
    assert step == suspended["checkpointStep"] == suspended["step"] >= previous_status["step"] and not causes


@pytest.mark.parametrize(
    ("changes", "field"),
    [
        ({"seed": 1}, "spec.seed"),
        ({"model": {"name": "other"}}, "spec.model.name"),
        ({"data": {"train": {"path": "other.jsonl"}}}, "spec.data.train"),
        ({"trainer": {"lora": {}}}, "spec.trainer.lora.rank"),
        ({"storage": {"subPath": "elsewhere"}}, "spec.storage.subPath"),
    ],
)
def test_api_server_rejects_an_edit_of_an_immutable_field(cluster, changes, field):
    stderr = cluster.patch_spec(JOB_NAME, check=False, **changes).stderr
    assert f"{field}: Invalid value" in stderr and "once the job has trained a step" in stderr


def test_edit_of_steps_and_replicas_resumes_from_a_checkpoint_and_records_each_step_once(cluster, tmp_path):
    previous_status = cluster.get_status(JOB_NAME)
    steps = previous_status["step"] + 40
    cluster.patch_spec(JOB_NAME, trainer={"steps": steps, "replicas": 2})
    assert cluster.wait_for_phase(JOB_NAME, "Succeeded")["restarts"] == previous_status["restarts"]
    wait_until("the workers to terminate", lambda: not cluster.list_live_pods(JOB_NAME))
    cluster.download_output(JOB_NAME, ["metrics.jsonl", "checkpoints"], tmp_path)
    records = tiny_models.read_jsonl(tmp_path / "metrics.jsonl")
    assert [record["step"] for record in records] == list(range(1, steps + 1))
    assert json.loads((tmp_path / f"checkpoints/step-{steps:06d}/checkpoint.json").read_text())["ranks"] == 2
