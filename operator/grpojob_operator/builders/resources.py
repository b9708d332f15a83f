"""Build a job's NetworkPolicy, Secret, Service, PersistentVolumeClaim and Events."""

import secrets
from datetime import datetime

from grpojob_api.constants import API_VERSION, KIND, METRICS_PORT, RAY_PORT
from grpojob_api.topology import HEAD_ROLE, TRAINER_ROLE
from grpojob_operator.kube.job import ROLE_LABEL, Job, KubeObject

RAY_TOKEN_KEY = "token"
_INITIAL_CLAIM_SIZE = "100Gi"


def build_shared_objects(job: Job) -> list[KubeObject]:
    """Return the objects that all attempts share, in creation order.

    They must be created before the pods, so that the NetworkPolicy applies before any pod listens.
    """
    objects = [_build_network_policy(job), _build_ray_secret(job), _build_service(job)]
    if not job.spec.storage.claim_name:
        objects.append(_build_claim(job))
    return objects


def build_event(job: Job, reason: str, message: str, now: datetime, *, is_warning: bool) -> KubeObject:
    """Return an Event whose involved object is `job`."""
    reference = {"apiVersion": API_VERSION, "kind": KIND, "name": job.name, "namespace": job.namespace, "uid": job.uid}
    return {
        "apiVersion": "v1",
        "kind": "Event",
        "metadata": {"generateName": f"{job.name}.", "namespace": job.namespace},
        "involvedObject": reference,
        "type": "Warning" if is_warning else "Normal",
        "reason": reason,
        "message": message,
        "source": {"component": "grpojob-operator"},
        "firstTimestamp": now.isoformat(),
        "lastTimestamp": now.isoformat(),
    }


def _build_network_policy(job: Job) -> KubeObject:
    """Allow ingress from the job's own pods, and from anywhere to the metrics port."""
    job_selector: KubeObject = {"matchLabels": job.build_selector()}
    isolated_selector = job_selector
    if job.spec.rollout.endpoints:
        # External servers connect to the trainers for weight sync, on ports that NCCL chooses.
        is_not_trainer = {"key": ROLE_LABEL, "operator": "NotIn", "values": [TRAINER_ROLE]}
        isolated_selector = job_selector | {"matchExpressions": [is_not_trainer]}
    spec = {
        "podSelector": isolated_selector,
        "policyTypes": ["Ingress"],
        "ingress": [{"from": [{"podSelector": job_selector}]}, {"ports": [{"port": METRICS_PORT}]}],
    }
    return _build_object(job, "NetworkPolicy", "networking.k8s.io/v1", spec=spec)


def _build_ray_secret(job: Job) -> KubeObject:
    """Generate Ray's authentication token. Any client that Ray accepts can run code in the job's pods."""
    return _build_object(job, "Secret", immutable=True, stringData={RAY_TOKEN_KEY: secrets.token_hex(32)})


def _build_service(job: Job) -> KubeObject:
    """Return the headless Service through which the workers resolve the head."""
    spec = {
        "clusterIP": "None",
        "publishNotReadyAddresses": True,
        "selector": job.build_selector(HEAD_ROLE),
        "ports": [{"name": "ray", "port": RAY_PORT}, {"name": "metrics", "port": METRICS_PORT}],
    }
    return _build_object(job, "Service", spec=spec)


def _build_claim(job: Job) -> KubeObject:
    """Return the output claim. It has no owner reference, so deleting the job keeps the model and its checkpoints."""
    storage = job.spec.storage
    spec: KubeObject = {
        "accessModes": ["ReadWriteOnce" if job.spec.trainer.replicas == 1 else "ReadWriteMany"],
        "resources": {"requests": {"storage": storage.size or _INITIAL_CLAIM_SIZE}},
    }
    if storage.storage_class_name:
        spec["storageClassName"] = storage.storage_class_name
    metadata = job.build_metadata(job.resource_name, is_owned=False)
    return _build_object(job, "PersistentVolumeClaim", spec=spec, metadata=metadata)


def _build_object(job: Job, kind: str, api_version: str = "v1", **fields: object) -> KubeObject:
    return {"apiVersion": api_version, "kind": kind, "metadata": job.build_metadata(job.resource_name)} | fields
