"""Measure the operator's latency, throughput and idle writes against a real API server, in a new sandbox cluster.

.e2e/venv/bin/python -m tests.e2e.sandbox .e2e/venv/bin/python -m benchmarks.reconcile
"""

import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import psutil
from kubernetes import client, config

from tests.e2e.sandbox.layout import TEST_IMAGE
from tests.utils import tiny_models

JOB_COUNT = 1000
IDLE_SECONDS = 130  # Longer than the operator's resync interval.
# A head, a trainer and two rollout pods, which no scheduler binds.
FOUR_POD_SPEC = {"rollout": {"engine": "vllm", "replicas": 2}, "pod": {"schedulerName": "nonexistent"}}
_JOB_RESOURCE = ("grpojob.dev", "v1alpha1", "default", "grpojobs")
_WRITABLE_RESOURCES = ("grpojobs", "pods", "services", "secrets", "networkpolicies", "persistentvolumeclaims")


class JobClient:
    """An API client for the timed requests, which starting kubectl would distort."""

    def __init__(self) -> None:
        config.load_kube_config()
        self._custom_api: Any = client.CustomObjectsApi()
        self._core_api: Any = client.CoreV1Api()

    def create_job(self, name: str, **spec_overrides: Any) -> None:
        """Create a job with the tiny model's spec and `spec_overrides`."""
        manifest = tiny_models.build_manifest(name, **spec_overrides)
        self._custom_api.create_namespaced_custom_object(*_JOB_RESOURCE, manifest)

    def is_launched(self, name: str) -> bool:
        """Return whether all pods of the job have been created."""
        job = self._custom_api.get_namespaced_custom_object(*_JOB_RESOURCE, name)
        return bool(job.get("status", {}).get("launched"))

    def are_all_launched(self) -> bool:
        """Return whether all pods of every job have been created."""
        jobs = self._custom_api.list_namespaced_custom_object(*_JOB_RESOURCE)["items"]
        return all(job.get("status", {}).get("launched") for job in jobs)

    def list_pods(self, selector: str) -> list[Any]:
        """Return the pods that match a label selector, as parsed JSON."""
        response = self._core_api.list_namespaced_pod("default", label_selector=selector, _preload_content=False)
        return json.loads(response.data)["items"]


def measure_launch(job_client: JobClient, name: str) -> float:
    """Return the seconds from the creation of a job until its four pods exist."""
    start_time = time.monotonic()
    job_client.create_job(name, **FOUR_POD_SPEC)
    _wait_until(lambda: len(job_client.list_pods(f"grpojob.dev/job={name}")) == 4)
    return time.monotonic() - start_time


def measure_restart(job_client: JobClient, attempt: int) -> float:
    """Kill the head of `attempt` once it trains, and return the seconds until the next attempt's trainer exists."""

    def list_pod_names(role: str, pod_attempt: int) -> list[str]:
        selector = f"grpojob.dev/job=training,grpojob.dev/attempt={pod_attempt},grpojob.dev/role={role}"
        return [pod["metadata"]["name"] for pod in job_client.list_pods(selector)]

    _wait_until(lambda: any("step " in _run_kubectl("logs", name) for name in list_pod_names("head", attempt)), 2)
    _run_kubectl("exec", list_pod_names("head", attempt)[0], "--", "pkill", "-KILL", "-f", "bin/grpojob head")
    start_time = time.monotonic()
    _wait_until(lambda: list_pod_names("trainer", attempt + 1))
    return time.monotonic() - start_time


def measure_bulk_launch(job_client: JobClient) -> float:
    """Return the seconds to create `JOB_COUNT` jobs and all of their pods."""
    start_time = time.monotonic()
    with ThreadPoolExecutor(4) as executor:
        list(executor.map(lambda index: job_client.create_job(f"bulk-{index}", **FOUR_POD_SPEC), range(JOB_COUNT)))
    _wait_until(lambda: job_client.is_launched(f"bulk-{JOB_COUNT - 1}") and job_client.are_all_launched(), 1)
    return time.monotonic() - start_time


def count_writes() -> float:
    """Return the API server's count of write requests, from any client, to the resources that the operator writes."""
    return sum(
        float(line.split()[-1])
        for line in _run_kubectl("get", "--raw=/metrics").splitlines()
        if line.startswith("apiserver_request_total")
        and any(f'resource="{resource}"' in line for resource in _WRITABLE_RESOURCES)
        and not any(f'verb="{verb}"' in line for verb in ("GET", "LIST", "WATCH"))
    )


def run_benchmarks(job_client: JobClient, operator: psutil.Process) -> None:
    """Run each measurement against the running `operator`, and print the results."""
    measure_launch(job_client, "warmup")
    launch_durations = [measure_launch(job_client, f"single-{index}") for index in range(21)]
    print("from apply to all pods:", _format_median_and_range(launch_durations), flush=True)

    with TemporaryDirectory() as directory:
        model_directory = tiny_models.save_model(Path(directory, "model"))
        project = tiny_models.Project(Path(directory, "project"), model_directory)
        sources = [f"--from-file={path}" for path in (project.directory, model_directory)]
        _run_kubectl("create", "configmap", "training", *sources)
    job_client.create_job(
        "training", model={"name": "."}, files={"configMap": "training"}, trainer={"steps": 10**6}, backoffLimit=9
    )
    restart_durations = [measure_restart(job_client, attempt) for attempt in (1, 2, 3)]
    print("from a killed head to the next pods:", _format_median_and_range(restart_durations), flush=True)
    _run_kubectl("delete", "grpojobs", "--all", "--cascade=foreground")

    elapsed_seconds = measure_bulk_launch(job_client)
    cpu_seconds = sum(operator.cpu_times()[:2])
    print(f"{JOB_COUNT} jobs of 4 pods: {elapsed_seconds:.0f} s; operator CPU time: {cpu_seconds:.0f} s", flush=True)

    time.sleep(10)
    initial_write_count = count_writes()
    time.sleep(IDLE_SECONDS)
    write_count = count_writes() - initial_write_count
    status_lines = Path(f"/proc/{operator.pid}/status").read_text().splitlines()
    peak_rss_kib = next(int(line.split()[1]) for line in status_lines if line.startswith("VmHWM"))
    print(f"{write_count:.0f} writes in {IDLE_SECONDS} idle seconds; peak RSS: {peak_rss_kib >> 10} MiB")


def main() -> None:
    """Install the CRD, start the operator as a subprocess, and run the benchmarks."""
    _run_kubectl("apply", f"--filename={tiny_models.REPOSITORY_ROOT}/manifests/crd.yaml")
    _run_kubectl("wait", "crd/grpojobs.grpojob.dev", "--for=condition=Established")
    command = [f"{sys.prefix}/bin/grpojob-operator", f"--worker-image={TEST_IMAGE}"]
    with psutil.Popen(command, stderr=subprocess.DEVNULL) as operator:
        try:
            run_benchmarks(JobClient(), operator)
        finally:
            operator.kill()


def _run_kubectl(*arguments: str) -> str:
    return subprocess.run(["kubectl", *arguments], capture_output=True, text=True).stdout


def _wait_until(predicate: Callable[[], Any], poll_interval_seconds: float = 0.02) -> None:
    while not predicate():
        time.sleep(poll_interval_seconds)


def _format_median_and_range(durations: list[float]) -> str:
    return f"{statistics.median(durations):.2f} s ({min(durations):.2f} to {max(durations):.2f})"


if __name__ == "__main__":
    main()
