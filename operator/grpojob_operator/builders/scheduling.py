"""Build the scheduling constraints of a job's pods: their resource requests, and the head's placement."""

from collections.abc import Iterable

from grpojob_api.spec.pod import deep_merge
from grpojob_api.spec.resources import GPU
from grpojob_api.topology import TRAINER_ROLE, DesiredPod
from grpojob_operator.kube.job import ATTEMPT_LABEL, Job, KubeObject

ZERO_REQUESTS = {"cpu": "0", "memory": "0", "ephemeral-storage": "0"}
_SHARED_ACCESS_MODES = {"ReadWriteMany", "ReadOnlyMany"}


def is_claim_shared(claim: KubeObject) -> bool:
    """Return whether pods on several nodes can mount `claim`."""
    access_modes = claim.get("status", {}).get("accessModes") or claim["spec"]["accessModes"]
    return not _SHARED_ACCESS_MODES.isdisjoint(access_modes)


def needs_single_node(job: Job, claim_names: Iterable[str], claims: dict[str, KubeObject]) -> bool:
    """Return whether any of `claim_names` can be mounted on only one node.

    A claim that is not in `claims` is assumed to be shared if and only if the job has several trainer pods.
    """
    return any(
        not is_claim_shared(claims[name]) if name in claims else job.spec.trainer.replicas == 1 for name in claim_names
    )


def build_resources(desired_pod: DesiredPod, *, with_defaults: bool) -> KubeObject:
    """Return the container's `resources`.

    `with_defaults` adds CPU and memory requests where the spec has neither a request nor a limit. They are small
    enough for any node, and keep the pod out of the BestEffort QoS class.
    """
    resources = desired_pod.resources.to_wire()
    if GPU in resources["requests"]:  # Kubernetes rejects a device request that has no limit.
        resources["limits"].setdefault(GPU, resources["requests"][GPU])
    if with_defaults:
        gpu_count = desired_pod.resources.get_count(GPU)
        default_requests = {"cpu": f"{500 * gpu_count or 100}m", "memory": f"{4 * gpu_count or 1}Gi"}
        for name, quantity in default_requests.items():
            if name not in resources["limits"]:  # Kubernetes defaults a request to the limit.
                resources["requests"].setdefault(name, quantity)
    return resources


def set_head_scheduling(head: KubeObject, job: Job, attempt: int, *, on_trainer_node: bool) -> None:
    """Give the head the trainer's priority class and an affinity to a trainer's node, unless `head.pod` sets them.

    The affinity is required if `on_trainer_node` is true, and preferred otherwise.
    """
    head_settings = job.spec.head.pod
    trainer_settings = job.spec.trainer.pod
    if trainer_settings.priority_class_name and not head_settings.priority_class_name:
        head["spec"]["priorityClassName"] = trainer_settings.priority_class_name
    if head_settings.node_selector or head_settings.affinity:
        return
    trainer_labels = job.build_selector(TRAINER_ROLE) | {ATTEMPT_LABEL: str(attempt)}
    term = {"labelSelector": {"matchLabels": trainer_labels}, "topologyKey": "kubernetes.io/hostname"}
    gpu_tolerations = [{"key": GPU, "operator": "Exists"}] if job.spec.trainer.resources.get_count(GPU) else []
    placement: KubeObject = {"tolerations": gpu_tolerations + trainer_settings.tolerations}
    if on_trainer_node:
        placement["affinity"] = {"podAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}}
        # With the same selector, Kueue assigns the head the trainer's resource flavor.
        placement["nodeSelector"] = trainer_settings.node_selector
    else:
        preference = {"weight": 100, "podAffinityTerm": term}
        placement["affinity"] = {"podAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": [preference]}}
    head["spec"] = deep_merge(head["spec"], placement)
