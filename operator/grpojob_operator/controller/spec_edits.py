"""Validate an edit of the spec before the job's pods are deleted to apply it."""

import json
from collections.abc import Iterator

from grpojob_api import topology
from grpojob_operator.builders.pods import build_pod
from grpojob_operator.controller.rdma import find_rdma_mismatch
from grpojob_operator.kube.client import CreateRejectedError, KubeClient
from grpojob_operator.kube.job import MANIFEST_ANNOTATION, Job, KubeObject
from grpojob_operator.kube.pod import Pod

# Maps each key under which a pod's spec references another object to that object's kind.
_REFERENCE_KINDS = {
    **dict.fromkeys(("secret", "secretRef", "secretKeyRef"), "Secret"),
    **dict.fromkeys(("configMap", "configMapRef", "configMapKeyRef"), "ConfigMap"),
    "persistentVolumeClaim": "PersistentVolumeClaim",
}


def find_applied_job(job: Job, pods: list[Pod]) -> Job | None:
    """Return `job` with the spec from before its pending edit, or None if no head's manifest holds that spec."""
    for pod in pods:
        if manifest := pod.body["metadata"].get("annotations", {}).get(MANIFEST_ANNOTATION):
            applied_job = job.revert_worker_spec(json.loads(manifest)["spec"])
            if applied_job.is_supported and applied_job.has_digest(job.status.spec_digest):
                return applied_job
    return None


def find_edit_error(job: Job, applied_job: Job, client: KubeClient, default_image: str) -> str | None:
    """Return why the edit from `applied_job` to `job` would prevent the next pods from starting, or None.

    Only reads and dry runs are sent to the API server.
    """
    if rdma_error := find_rdma_mismatch(job.spec):
        return rdma_error
    pods = _build_distinct_pods(job, default_image)
    for pod in pods:
        try:
            client.dry_run_create(pod)
        except CreateRejectedError as error:
            if "exceeded quota" not in str(error):  # The current pods release their quota before the restart.
                return str(error)
    applied_references = set(_iterate_references(_build_distinct_pods(applied_job, default_image)))
    for kind, name in sorted(set(_iterate_references(pods)) - applied_references):
        if name != job.resource_name and client.is_missing(job, kind, name):
            return f"{kind} {name} does not exist"
    return None


def _build_distinct_pods(job: Job, default_image: str) -> list[KubeObject]:
    """Return the next attempt's head, and the first replica of each other role."""
    image = job.spec.image or job.status.image or default_image
    return [
        build_pod(job, job.status.attempt + 1, image, desired_pod)
        for desired_pod in topology.get_desired_pods(job.spec)
        if desired_pod.role == topology.HEAD_ROLE or desired_pod.name.endswith("-0")
    ]


def _iterate_references(value: object) -> Iterator[tuple[str, str]]:
    """Yield the kind and the name of each required object that `value`, any part of a list of pods, references."""
    if isinstance(value, list):
        for item in value:
            yield from _iterate_references(item)
    elif isinstance(value, dict):
        for key, item in value.items():
            if key in _REFERENCE_KINDS and isinstance(item, dict) and not item.get("optional"):
                yield _REFERENCE_KINDS[key], str(item.get("name") or item.get("secretName") or item.get("claimName"))
            yield from _iterate_references(item)
