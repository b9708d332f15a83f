"""Fixtures of the end-to-end tests: the cluster, the operator, the input files and Prometheus."""

import json
import os
import shutil
import uuid
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import datasets
import pytest
from transformers import Qwen2Config

from grpojob.utils.hub import resolve_model_directory
from grpojob_api.spec.model import ModelSpec
from tests.e2e import jobs
from tests.e2e.cluster import Cluster
from tests.e2e.sandbox.launcher import start_sandbox
from tests.utils import docs, tiny_models
from tests.utils.processes import find_free_ports

_QWEN_7B_SHAPE = {
    "vocab_size": 152064,
    "hidden_size": 3584,
    "intermediate_size": 18944,
    "num_hidden_layers": 28,
    "num_attention_heads": 28,
    "num_key_value_heads": 4,
}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Run all cluster tests in one xdist worker, and each other module in any one worker."""
    for item in items:
        if Path(__file__).parent in item.path.parents:
            group = "cluster" if "base_cluster" in item.fixturenames else item.path.stem
            item.add_marker(pytest.mark.xdist_group(group))
            item.add_marker(pytest.mark.e2e)


@pytest.fixture(scope="session")
def base_cluster():
    """Yield the cluster of GRPOJOB_E2E_KUBECONFIG, or else a sandbox, with a new namespace for the tests."""
    if kubeconfig := os.environ.get("GRPOJOB_E2E_KUBECONFIG"):
        external_cluster = Cluster(
            kubeconfig=Path(kubeconfig),
            operator_image=os.environ["GRPOJOB_E2E_OPERATOR_IMAGE"],
            worker_image=os.environ["GRPOJOB_E2E_WORKER_IMAGE"],
        )
        cluster_context = nullcontext(external_cluster)
    else:
        cluster_context = start_sandbox()
    with cluster_context as source_cluster:
        cluster = replace(source_cluster, namespace=f"grpojob-test-{uuid.uuid4().hex[:6]}")
        cluster.kubectl("create", "namespace", cluster.namespace)
        cluster.kubectl("label", "namespace", cluster.namespace, "pod-security.kubernetes.io/enforce=restricted")
        yield cluster
        cluster.kubectl("delete", "namespace", cluster.namespace, "--wait=false")


@pytest.fixture(scope="session")
def installed_cluster(base_cluster, tmp_path_factory):
    """Yield the cluster after installing the chart in the tests' namespace, with the documented commands."""
    cluster = base_cluster
    directory = tmp_path_factory.mktemp("chart")
    (directory / "charts").symlink_to(tiny_models.REPOSITORY_ROOT / "charts")
    # --take-ownership adopts the CRD of an earlier test run, which `helm uninstall` keeps.
    install_arguments = f"install test --take-ownership --set=operator.backoffSeconds={jobs.BACKOFF_SECONDS}"
    script = docs.read_shell_blocks("kubernetes.md", "Install")[1].replace("install grpojob", install_arguments)
    images = f"OPERATOR_IMAGE={cluster.operator_image} WORKER_IMAGE={cluster.worker_image}"
    cluster.run_command(
        *docs.build_bash_command(f"cd {directory}", images, script.replace("grpojob-system", cluster.namespace))
    )
    rollout_result = cluster.kubectl("rollout", "status", "deployment/test-operator", "--timeout=90s", check=False)
    assert rollout_result.returncode == 0, cluster.kubectl("logs", "deployment/test-operator", check=False)
    yield cluster
    cluster.helm("uninstall", "test")


@pytest.fixture
def cluster(installed_cluster):
    """Yield the cluster, and delete all jobs after the test."""
    yield installed_cluster
    installed_cluster.kubectl("delete", "grpojobs", "--all", "--cascade=foreground")


@pytest.fixture(scope="session")
def files(installed_cluster, tiny_llama, tmp_path_factory):
    """Create a claim with the models, data and reward code, so that pods need no network. Return it as `spec.files`."""
    directory = tiny_models.Project(tmp_path_factory.mktemp("claim") / "files", tiny_llama).directory
    (directory / "smollm").symlink_to(resolve_model_directory(ModelSpec(name=jobs.SMOLLM)))
    Qwen2Config(**_QWEN_7B_SHAPE).save_pretrained(directory / "config-7b")
    tiny_models.build_tokenizer().save_pretrained(directory / "config-7b")
    (directory / "brevity.py").write_text(jobs.BREVITY_REWARD_SOURCE)
    (directory / "faults.py").write_text(jobs.FAULT_INJECTION_SOURCE)
    if path := os.environ.get("GRPOJOB_E2E_GSM8K"):
        shutil.copy(path, directory / "gsm8k.jsonl")
    else:
        tiny_models.write_jsonl(directory / "gsm8k.jsonl", datasets.load_dataset("openai/gsm8k", "main", split="train"))
    spec = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "2Gi"}}}
    installed_cluster.apply(
        {"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"name": "files"}, "spec": spec}
    )
    with installed_cluster.mount_claim("files") as pod:
        installed_cluster.upload_directory(directory, pod)
    return {"claimName": "files"}


@pytest.fixture(scope="module")
def query_prometheus(installed_cluster, tmp_path_factory):
    """Yield a function that runs a PromQL query.

    Prometheus discovers pods by their annotations, and scrapes them through the API server's proxy.
    """
    cluster = installed_cluster
    tmp_path = tmp_path_factory.mktemp("prometheus")
    proxy, server = (f"127.0.0.1:{port}" for port in find_free_ports(2))
    pod_prefix = "__meta_kubernetes_pod"
    scrape_config = {
        "job_name": "pods",
        "honor_labels": True,
        "kubernetes_sd_configs": [
            {"role": "pod", "api_server": f"http://{proxy}", "namespaces": {"names": [cluster.namespace]}}
        ],
        "relabel_configs": [
            {"source_labels": [f"{pod_prefix}_annotation_prometheus_io_scrape"], "regex": "true", "action": "keep"},
            {
                "source_labels": [f"{pod_prefix}_name", f"{pod_prefix}_annotation_prometheus_io_port"],
                "regex": "(.+);(.+)",
                "replacement": f"/api/v1/namespaces/{cluster.namespace}/pods/$1:$2/proxy/metrics",
                "target_label": "__metrics_path__",
            },
            {"source_labels": ["__meta_kubernetes_namespace"], "target_label": "namespace"},
            {"replacement": proxy, "target_label": "__address__"},
        ],
    }
    config = tmp_path / "prometheus.yml"
    config.write_text(json.dumps({"global": {"scrape_interval": "8s"}, "scrape_configs": [scrape_config]}))
    flags = [f"--config.file={config}", f"--storage.tsdb.path={tmp_path}/tsdb", f"--web.listen-address={server}"]

    def run_query(expression):
        request = ["curl", "--fail", "--silent", "--data-urlencode", f"query={expression}", f"{server}/api/v1/query"]
        results = json.loads(cluster.run_command(*request).stdout)["data"]["result"]
        return {",".join(series["metric"].values()): float(series["value"][1]) for series in results}

    with (
        cluster.run_in_background(
            "kubectl", "proxy", f"--port={proxy.partition(':')[2]}", log_path=tmp_path / "proxy.log"
        ),
        cluster.run_in_background("prometheus", *flags, log_path=tmp_path / "prometheus.log"),
    ):
        yield run_query
