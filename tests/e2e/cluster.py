"""A client for the test cluster. Like a user, it works through kubectl and helm."""

import json
import os
import subprocess
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil
import pytest

_TERMINAL_PHASES = ("Succeeded", "Failed")


@dataclass(frozen=True, kw_only=True)
class Cluster:
    kubeconfig: Path
    operator_image: str
    worker_image: str
    command_prefix: list = field(default_factory=list)
    """Runs a command in the network namespace of the API server."""
    sandbox_pid: int | None = None
    """The pid of the sandbox's root process, or None for an external cluster."""
    namespace: str = "default"

    # Commands

    @property
    def environment(self):
        return os.environ | {"KUBECONFIG": str(self.kubeconfig)}

    def run_command(self, *arguments, stdin=None, check=True):
        command = [*self.command_prefix, *map(str, arguments)]
        result = subprocess.run(command, input=stdin, capture_output=True, text=True, env=self.environment)
        assert not (check and result.returncode), f"{' '.join(command)}\n{result.stdout}{result.stderr}"
        return result

    @contextmanager
    def run_in_background(self, *arguments, log_path):
        command = [*self.command_prefix, *arguments]
        with log_path.open("w") as log_file:
            process = subprocess.Popen(command, stdout=log_file, stderr=log_file, env=self.environment)
        try:
            yield
        finally:
            process.kill()
            process.wait()

    def kubectl(self, *arguments, **options):
        return self.run_command("kubectl", f"--namespace={self.namespace}", *arguments, **options)

    def helm(self, *arguments, **options):
        return self.run_command("helm", f"--namespace={self.namespace}", *arguments, **options)

    def apply(self, body, *arguments, **options):
        """Run `kubectl apply` on one object."""
        return self.kubectl("apply", "--filename=-", *arguments, stdin=json.dumps(body), **options)

    def get(self, *arguments):
        """Run `kubectl get`, and return its parsed output."""
        return json.loads(self.kubectl("get", *arguments, "--output=json").stdout)

    # Jobs

    def get_status(self, job_name):
        return self.get("grpojob", job_name).get("status", {})

    def patch_spec(self, job_name, check=True, **spec):
        patch = json.dumps({"spec": spec})
        return self.kubectl("patch", "grpojob", job_name, "--type=merge", f"--patch={patch}", check=check)

    def describe_job(self, job_name):
        """Return the output of `kubectl describe`, which includes the Events, with its whitespace collapsed."""
        return " ".join(self.kubectl("describe", "grpojob", job_name).stdout.split())

    def get_warning_events(self, job_name):
        """Return the Warning Events of a job, its pods and its claim. `job_name` must not contain a hyphen."""
        events = self.get("events", "--field-selector=type=Warning")["items"]
        return [
            f"{event['reason']}: {event['message']}"
            for event in events
            if event["involvedObject"]["name"].partition("-")[0] == job_name
        ]

    def wait_for_status(self, job_name, predicate, timeout_seconds=240):
        """Return the first status that satisfies `predicate`. Fail with the pods' logs if the job finishes first."""
        deadline = time.monotonic() + timeout_seconds
        empty_status = {"phase": "", "step": 0, "message": "", "reason": "", "conditions": []}
        while not predicate(status := empty_status | self.get_status(job_name)):
            can_retry = status["phase"] not in _TERMINAL_PHASES and time.monotonic() <= deadline
            assert can_retry, f"{status}\n{self.read_logs(job_name)}"
            time.sleep(0.5)
        return status

    def wait_for_phase(self, job_name, phase, **options):
        return self.wait_for_status(job_name, lambda status: status["phase"] == phase, **options)

    def wait_for_condition(self, job_name, condition_type, timeout_seconds=120):
        """Run `kubectl wait`, whose default timeout of 30 seconds is too short on a loaded machine."""
        self.kubectl(
            "wait", f"grpojob/{job_name}", f"--for=condition={condition_type}", f"--timeout={timeout_seconds}s"
        )

    # Pods

    def list_pods(self, job_name, role=None):
        selector = f"grpojob.dev/job={job_name}" + (f",grpojob.dev/role={role}" if role else "")
        return self.get("pods", f"--selector={selector}")["items"]

    def list_live_pods(self, job_name, role=None):
        """Return the pods whose phase is not terminal, including those that are being deleted."""
        return [pod for pod in self.list_pods(job_name, role) if pod["status"]["phase"] not in _TERMINAL_PHASES]

    def get_pod_name(self, job_name, role):
        """Return the name of the only live pod of `role` that is not being deleted."""
        pods = self.list_live_pods(job_name, role)
        (name,) = (pod["metadata"]["name"] for pod in pods if "deletionTimestamp" not in pod["metadata"])
        return name

    def read_logs(self, job_name, line_count=80):
        """Return the last `line_count` lines of each pod's log, or all lines if it is -1.

        Each pod is read separately: with a selector, kubectl stops at the first pod that has just been deleted.
        """
        options = [f"--tail={line_count}", "--prefix"]
        names = [pod["metadata"]["name"] for pod in self.list_pods(job_name)]
        return "".join(self.kubectl("logs", name, *options, check=False).stdout for name in names)

    def evict_pod(self, pod_name):
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod_name}}
        path = f"/api/v1/namespaces/{self.namespace}/pods/{pod_name}/eviction"
        self.kubectl("create", f"--raw={path}", "--filename=-", stdin=json.dumps(eviction))

    # Claims

    @contextmanager
    def mount_claim(self, claim_name):
        """Yield the name of a pod whose working directory is the root of the claim."""
        pod_name = f"open-{claim_name}"
        container = {
            "name": "shell",
            "image": self.worker_image,
            "command": ["sleep", "3600"],
            "workingDir": "/claim",
            "volumeMounts": [{"name": "claim", "mountPath": "/claim"}],
            "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
        }
        spec = {
            "containers": [container],
            "volumes": [{"name": "claim", "persistentVolumeClaim": {"claimName": claim_name}}],
            "securityContext": {
                "runAsNonRoot": True,
                "runAsUser": 1000,
                "fsGroup": 1000,
                "seccompProfile": {"type": "RuntimeDefault"},
            },
            "terminationGracePeriodSeconds": 0,
        }
        self.apply({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": pod_name}, "spec": spec})
        try:
            self.kubectl("wait", f"pod/{pod_name}", "--for=condition=Ready", "--timeout=120s")
            yield pod_name
        finally:
            self.kubectl("delete", "pod", pod_name)

    def upload_directory(self, directory, pod_name):
        """Copy the content of `directory` to the pod's working directory. Unlike `kubectl cp`, it follows symlinks."""
        script = 'cd "$1" && tar --create --dereference * | kubectl exec --stdin --namespace="$2" "$3" -- tar --extract'
        self.run_command("bash", "-o", "pipefail", "-c", script, "upload", directory, self.namespace, pod_name)

    def download_output(self, job_name, relative_paths, target_directory):
        with self.mount_claim(self.get_status(job_name)["claimName"]) as pod_name:
            for path in relative_paths:
                self.kubectl("cp", f"{pod_name}:{job_name}/{path}", target_directory / path)

    # Fault injection. On an external cluster, these methods skip the test.

    def find_sandbox_process(self, name):
        if not self.sandbox_pid:
            pytest.skip("requires access to the sandbox's processes")
        for process in psutil.Process(self.sandbox_pid).children(recursive=True):
            with suppress(psutil.NoSuchProcess):  # A pod's process can exit during the scan.
                if process.name() == name:
                    return process
        raise LookupError(f"the sandbox has no process named {name}")

    def get_node_prefix(self):
        """Return the command prefix that runs a program in the node's mount and PID namespaces."""
        return ["nsenter", f"--target={self.find_sandbox_process('kubelet').pid}", "--mount", "--pid"]

    @contextmanager
    def drop_packets(self):
        """Yield a function that drops the packets between pods that match an nftables expression."""
        if not self.sandbox_pid:
            pytest.skip("requires access to the sandbox's network")
        chain = "add chain ip partition pods { type filter hook forward priority 0; }"
        self.run_command("nft", f"add table ip partition; {chain}")
        try:
            yield lambda expression: self.run_command("nft", f"add rule ip partition pods {expression} drop")
        finally:
            self.run_command("nft", "delete table ip partition")
