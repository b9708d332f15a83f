"""Build the pods of one attempt."""

import json
from dataclasses import replace

from grpojob_api import topology
from grpojob_api.constants import API_VERSION, KIND, METRICS_PORT, PROGRESS_PATH
from grpojob_api.spec.pod import PodSettings, deep_merge
from grpojob_api.spec.resources import GPU
from grpojob_api.topology import HEAD_ROLE, DesiredPod
from grpojob_operator.builders.resources import RAY_TOKEN_KEY
from grpojob_operator.builders.scheduling import build_resources, needs_single_node, set_head_scheduling
from grpojob_operator.builders.volumes import (
    DEFAULT_USER_ID,
    add_directory_init_container,
    merge_duplicate_claims,
    set_volume_ownership,
)
from grpojob_operator.kube.job import (
    ATTEMPT_LABEL,
    KUEUE_PREFIX,
    MANIFEST_ANNOTATION,
    MEMBER_LABEL,
    QUEUE_LABEL,
    ROLE_LABEL,
    Job,
    KubeObject,
)
from grpojob_operator.kube.pod import Pod

VOLUME_INIT_ROLE = "volume-init"
# The head's HTTP server starts within this delay. An earlier probe would fail and create a Warning Event.
READINESS_DELAY_SECONDS = 20
_MANIFEST_DIRECTORY = "/etc/grpojob"
_FILES_DIRECTORY = "/files"
_OUTPUT_DIRECTORY = "/output"
_HOME_DIRECTORY = "/home/grpojob"


def build_pod(
    job: Job,
    attempt: int,
    image: str,
    desired_pod: DesiredPod,
    *,
    replacement_index: int = 0,
    claims: dict[str, KubeObject] | None = None,
) -> KubeObject:
    """Return the Pod object for `desired_pod` in the given attempt.

    A nonzero `replacement_index` gives a distinct name to a pod that replaces another within the attempt. `claims`
    holds the existing PersistentVolumeClaims that the head mounts, by name; their access modes decide its placement.
    """
    settings = desired_pod.settings.merge_with(job.spec.pod)
    is_head = desired_pod.role == HEAD_ROLE
    is_volume_init = desired_pod.role == VOLUME_INIT_ROLE
    if is_volume_init:
        # It runs alone, so a gang scheduler would wait forever for the rest of the group.
        settings = settings.model_copy(update={"volumes": [], "volume_mounts": [], "scheduler_name": None})

    pod = _build_base_pod(job, attempt, image, desired_pod, settings)
    if is_head:
        _configure_head(pod, job, attempt)
    elif is_volume_init:
        _configure_volume_init(pod, job)
    else:
        _configure_worker(pod, job, desired_pod)
    if replacement_index:
        pod["metadata"]["name"] += f"-{replacement_index}"
    _apply_settings(pod, settings)
    pod["metadata"]["labels"] = _get_inherited_labels(job) | pod["metadata"]["labels"]
    merge_duplicate_claims(pod["spec"])
    set_volume_ownership(pod["spec"], job)

    on_trainer_node = is_head and needs_single_node(job, Pod(pod).claim_names, claims or {})
    if is_head:
        set_head_scheduling(pod, job, attempt, on_trainer_node=on_trainer_node)
    # If the trainer fills its node, a queued head cannot be replaced by one with smaller requests.
    with_defaults = not (on_trainer_node and job.queue_name)
    _get_container(pod)["resources"] = build_resources(desired_pod, with_defaults=with_defaults)
    add_directory_init_container(pod["spec"], job)
    if job.queue_name and not is_volume_init:
        _add_to_pod_group(pod, job, attempt)
    return pod


def find_volume_init_pod(job: Job) -> DesiredPod | None:
    """Return a pod that applies `fsGroup` to the operator's claim, or None if the head and the trainers apply it.

    The pod has the trainer's resources and placement, so that the volume is provisioned where the trainer can run.
    """
    head = topology.get_head_pod(job.spec)
    trainer = topology.get_trainer_pods(job.spec)[0]
    contexts = (build_pod(job, 0, "", desired_pod)["spec"]["securityContext"] for desired_pod in (head, trainer))
    if job.spec.storage.claim_name or all("fsGroup" in context for context in contexts):
        return None
    return replace(trainer, role=VOLUME_INIT_ROLE, name=VOLUME_INIT_ROLE)


def _build_base_pod(job: Job, attempt: int, image: str, desired_pod: DesiredPod, settings: PodSettings) -> KubeObject:
    """Return the part of a pod that does not depend on its role's command."""
    metadata = job.build_metadata(job.get_pod_name(attempt, desired_pod.name))
    metadata["labels"] |= {ROLE_LABEL: desired_pod.role, MEMBER_LABEL: desired_pod.name, ATTEMPT_LABEL: str(attempt)}
    container = {
        "name": desired_pod.role,
        "image": image,
        "workingDir": _FILES_DIRECTORY if job.spec.files else _HOME_DIRECTORY,
        "env": _build_environment(job, desired_pod),
        "volumeMounts": [],
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
    }
    pod_spec = {
        "containers": [container],
        "volumes": [],
        "restartPolicy": "Never",
        "terminationGracePeriodSeconds": job.spec.termination_grace_period_seconds if desired_pod.is_stateful else 5,
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,  # A Service named vllm would set VLLM_PORT to a URL.
        "shareProcessNamespace": True,  # The pause container then reaps Ray's orphaned processes.
        "securityContext": {
            "runAsNonRoot": True,
            "runAsUser": DEFAULT_USER_ID,
            "runAsGroup": DEFAULT_USER_ID,
            "fsGroupChangePolicy": "OnRootMismatch",
            "seccompProfile": {"type": "RuntimeDefault"},
        },
    }
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": pod_spec}

    _add_volume(pod, "home", _HOME_DIRECTORY, {"emptyDir": {}})
    # The container runtime's default /dev/shm of 64 MB is too small for NCCL.
    size_limit = {"sizeLimit": settings.shared_memory} if settings.shared_memory else {}
    _add_volume(pod, "shm", "/dev/shm", {"emptyDir": {"medium": "Memory"} | size_limit})
    if (files := job.spec.files) and files.config_map:
        _add_volume(pod, "files", _FILES_DIRECTORY, {"configMap": {"name": files.config_map}})
    elif files:
        files_source = {"persistentVolumeClaim": {"claimName": files.claim_name, "readOnly": True}}
        _add_volume(pod, "files", _FILES_DIRECTORY, files_source)
    if desired_pod.is_stateful:
        output_source = {"persistentVolumeClaim": {"claimName": job.claim_name}}
        _add_volume(pod, "output", _OUTPUT_DIRECTORY, output_source, subPath=job.output_sub_path)
    return pod


def _configure_head(pod: KubeObject, job: Job, attempt: int) -> None:
    # The manifest is passed as a file, because Kubernetes expands `$(NAME)` and `$$` in arguments and variables.
    manifest = {"apiVersion": API_VERSION, "kind": KIND, "metadata": {"name": job.name}, "spec": job.worker_spec}
    pod["metadata"]["annotations"] = {
        MANIFEST_ANNOTATION: json.dumps(manifest),
        "prometheus.io/scrape": "true",
        "prometheus.io/port": str(METRICS_PORT),
    }
    manifest_file = {"path": "job.json", "fieldRef": {"fieldPath": f"metadata.annotations['{MANIFEST_ANNOTATION}']"}}
    _add_volume(pod, "manifest", _MANIFEST_DIRECTORY, {"downwardAPI": {"items": [manifest_file]}})

    container = _get_container(pod)
    options = ["--output", _OUTPUT_DIRECTORY, "--uid", job.uid, "--attempt", str(attempt)]
    container["command"] = ["grpojob", "head", f"{_MANIFEST_DIRECTORY}/job.json", *options]
    container["ports"] = [{"name": "metrics", "containerPort": METRICS_PORT}]
    # The Ready condition's transition time then records when the driver stalled or stopped responding.
    container["readinessProbe"] = {
        "httpGet": {"path": PROGRESS_PATH, "port": METRICS_PORT},
        "initialDelaySeconds": READINESS_DELAY_SECONDS,
        "periodSeconds": 2,
        "timeoutSeconds": 10,  # Loading a native library holds the GIL, which delays the response.
    }


def _configure_worker(pod: KubeObject, job: Job, desired_pod: DesiredPod) -> None:
    gpu_count = desired_pod.resources.get_count(GPU)
    command = ["grpojob", "worker", desired_pod.name, "--head", job.resource_name, "--gpus", str(gpu_count)]
    if cpu_count := desired_pod.resources.get_count("cpu"):
        command += ["--cpus", str(cpu_count)]
    _get_container(pod)["command"] = command


def _configure_volume_init(pod: KubeObject, job: Job) -> None:
    """Mount only the output claim. The kubelet applies `fsGroup` at mount time, so the container exits immediately."""
    _get_container(pod).update(command=["true"], volumeMounts=[])
    pod["spec"]["volumes"] = []
    _add_volume(pod, "output", _OUTPUT_DIRECTORY, {"persistentVolumeClaim": {"claimName": job.claim_name}})


def _apply_settings(pod: KubeObject, settings: PodSettings) -> None:
    """Merge the user's `settings` into `pod`. They override its spec, but not the operator's labels and annotations."""
    overrides = {name: value for name, value in settings.to_wire().items() if value and name != "sharedMemory"}

    def pop_overrides(*names: str) -> KubeObject:
        return {name: overrides.pop(name) for name in names if name in overrides}

    pod["metadata"] = deep_merge(pop_overrides("labels", "annotations"), pod["metadata"])
    container = deep_merge(_get_container(pod), pop_overrides("env", "envFrom", "volumeMounts", "securityContext"))
    container["env"] = list({variable.get("name"): variable for variable in container["env"]}.values())
    overrides["securityContext"] = overrides.pop("podSecurityContext", {})
    pod["spec"] = deep_merge(pod["spec"], overrides) | {"containers": [container]}


def _get_inherited_labels(job: Job) -> dict[str, str]:
    # `kubectl apply --prune` deletes any object that has an ApplySet's label and is not in the applied files.
    return {name: value for name, value in job.labels.items() if not name.startswith("applyset.kubernetes.io/")}


def _add_to_pod_group(pod: KubeObject, job: Job, attempt: int) -> None:
    """Add the labels and annotations that make the pods of one attempt a Kueue pod group."""
    metadata = pod["metadata"]
    metadata["labels"] |= {
        QUEUE_LABEL: job.queue_name,
        f"{KUEUE_PREFIX}/pod-group-name": f"{job.resource_name}-{attempt}",
    }
    metadata["annotations"] = metadata.get("annotations", {}) | {
        f"{KUEUE_PREFIX}/pod-group-total-count": str(len(topology.get_desired_pods(job.spec))),
        f"{KUEUE_PREFIX}/retriable-in-group": "false",
        # Otherwise a pod on an unreachable node holds its group's quota indefinitely.
        f"{KUEUE_PREFIX}/safe-to-forcefully-delete": "true",
    }


def _build_environment(job: Job, desired_pod: DesiredPod) -> list[KubeObject]:
    literal_values = {"HOME": _HOME_DIRECTORY, "USER": "grpojob", "PYTHONUNBUFFERED": "1", "RAY_AUTH_MODE": "token"}
    if not desired_pod.resources.get_count(GPU):
        literal_values["NVIDIA_VISIBLE_DEVICES"] = "void"  # CUDA images otherwise expose every GPU of the node.
    unique_tokens = {token.env: token for token in desired_pod.tokens}.values()
    return [
        *({"name": name, "value": value} for name, value in literal_values.items()),
        {"name": "POD_IP", "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}},
        {"name": "RAY_AUTH_TOKEN", "valueFrom": {"secretKeyRef": {"name": job.resource_name, "key": RAY_TOKEN_KEY}}},
        *(
            {"name": token.env, "valueFrom": {"secretKeyRef": token.secret.to_wire()}}
            for token in unique_tokens
            if token.secret
        ),
    ]


def _add_volume(pod: KubeObject, name: str, mount_path: str, source: KubeObject, **mount_options: object) -> None:
    pod["spec"]["volumes"].append({"name": name} | source)
    _get_container(pod)["volumeMounts"].append({"name": name, "mountPath": mount_path} | mount_options)


def _get_container(pod: KubeObject) -> KubeObject:
    return pod["spec"]["containers"][0]
