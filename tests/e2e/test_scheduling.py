"""The placement of a job's pods by the real scheduler. The GPU nodes are API objects without a kubelet."""

import pytest

from grpojob_api.spec.resources import GPU
from tests.e2e import jobs
from tests.e2e.shell_jobs import apply_shell_job
from tests.utils import tiny_models
from tests.utils.processes import wait_until

NODE_RESOURCES = {"cpu": "64", "memory": "512Gi", GPU: "8"}


@pytest.fixture
def gpu_nodes(cluster):
    names = [f"gpu-{index}" for index in range(3)]
    for name in names:
        metadata = {"name": name, "labels": {"pool": "gpu", "kubernetes.io/hostname": name}}
        capacity = NODE_RESOURCES | {"pods": "9"}
        cluster.apply({"apiVersion": "v1", "kind": "Node", "metadata": metadata, "status": {"capacity": capacity}})
    cluster.kubectl("create", "priorityclass", "training", "--value=1000")
    yield names
    cluster.kubectl("delete", "grpojobs", "--all")
    cluster.kubectl("delete", "pods", "--selector=grpojob.dev/job=full", "--force", "--ignore-not-found")
    cluster.kubectl("delete", "priorityclass/training", *(f"node/{name}" for name in names))


@pytest.mark.parametrize(("replicas", "expected_cpu_request"), [(3, "250m"), (1, "0")], ids=["shared", "single-node"])
def test_head_is_scheduled_with_the_trainers_priority_when_trainers_fill_their_nodes(
    cluster, gpu_nodes, replicas, expected_cpu_request
):
    pod = {"nodeSelector": {"pool": "gpu"}, "tolerations": [{"operator": "Exists"}], "priorityClassName": "training"}
    trainer = {"replicas": replicas, "resources": {"limits": NODE_RESOURCES}, "pod": pod}
    apply_shell_job(cluster, "full", "sleep 3600", trainer=trainer, head={"resources": {"requests": {"cpu": "250m"}}})

    def get_scheduled_pods(role):
        pods = [pod["spec"] for pod in cluster.list_pods("full", role)]
        return all("nodeName" in pod for pod in pods) and pods

    (head,) = wait_until("the head's node", lambda: get_scheduled_pods("head"), 60)
    trainer_nodes = [
        pod["nodeName"] for pod in wait_until("the trainers' nodes", lambda: get_scheduled_pods("trainer"))
    ]
    assert (head["priority"], head["containers"][0]["resources"]["requests"]["cpu"]) == (1000, expected_cpu_request)
    assert (head["nodeName"] in trainer_nodes) == (replicas == 1)
    assert cluster.get_status("full")["attempt"] == 1


@pytest.mark.parametrize("name", ["qwen2.5-7b", "7b"])
def test_model_name_fractional_cpu_and_labels_are_accepted_and_no_pod_is_best_effort(cluster, name):
    trainer = {"resources": {"limits": {GPU: 8}}}
    head = {"resources": {"requests": {"cpu": 0.5}}}
    job = tiny_models.build_manifest(name, **jobs.UNSCHEDULED_SPEC, trainer=trainer, head=head)
    job["metadata"]["labels"] = {"cost-center": "research"}
    cluster.apply(job)
    cluster.wait_for_status(name, lambda status: status.get("launched"), 90)
    pods = cluster.list_pods(name)
    assert [pod["spec"]["containers"][0]["resources"]["requests"] for pod in pods] == [
        {"cpu": "500m", "memory": "1Gi"},
        {"cpu": "4", "memory": "32Gi", GPU: "8"},
    ]
    assert {(pod["status"]["qosClass"], pod["metadata"]["labels"]["cost-center"]) for pod in pods} == {
        ("Burstable", "research")
    }


@pytest.mark.parametrize("quantity", [True, {}, {"cores": 1}, [], [1]])
def test_api_server_rejects_a_quantity_that_is_neither_number_nor_string(installed_cluster, quantity):
    job = tiny_models.build_manifest(head={"resources": {"limits": {"cpu": quantity}}})
    assert "spec.head.resources.limits.cpu" in installed_cluster.apply(job, "--dry-run=server", check=False).stderr
