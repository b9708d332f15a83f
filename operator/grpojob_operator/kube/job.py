"""A read-only view of a stored GRPOJob, with the names and labels of its objects."""

import hashlib
import json
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from pydantic import ValidationError
from pydantic.alias_generators import to_camel

from grpojob_api.compatibility import dump_overrides
from grpojob_api.constants import API_VERSION, GROUP, KIND
from grpojob_api.spec.job import Spec
from grpojob_api.status import Status

type KubeObject = dict[str, Any]
"""A Kubernetes object, or a part of one, as parsed JSON."""

JOB_LABEL = f"{GROUP}/job"
UID_LABEL = f"{GROUP}/uid"
ROLE_LABEL = f"{GROUP}/role"
ATTEMPT_LABEL = f"{GROUP}/attempt"
MEMBER_LABEL = f"{GROUP}/member"
"""Its value is the `DesiredPod.name` that a pod implements."""
MANIFEST_ANNOTATION = f"{GROUP}/manifest"
KUEUE_PREFIX = "kueue.x-k8s.io"
QUEUE_LABEL = f"{KUEUE_PREFIX}/queue-name"

# Only the operator reads these fields, so an edit of them does not restart the pods.
_OPERATOR_FIELDS = {
    "suspend",
    "backoff_limit",
    "active_deadline_seconds",
    "startup_deadline_seconds",
    "ttl_seconds_after_finished",
}
_OPERATOR_WIRE_FIELDS = set(map(to_camel, _OPERATOR_FIELDS))


@dataclass(frozen=True)
class Job:
    """A GRPOJob as returned by the API server. `spec` and `status` are parsed once, on first use."""

    body: KubeObject

    @property
    def name(self) -> str:
        """The job's `metadata.name`."""
        return str(self.body["metadata"]["name"])

    @property
    def namespace(self) -> str:
        """The job's `metadata.namespace`."""
        return str(self.body["metadata"]["namespace"])

    @property
    def uid(self) -> str:
        """The job's `metadata.uid`."""
        return str(self.body["metadata"]["uid"])

    @property
    def generation(self) -> int:
        """The job's `metadata.generation`, which each edit of the spec increments."""
        return int(self.body["metadata"]["generation"])

    @property
    def labels(self) -> dict[str, str]:
        """The job's `metadata.labels`."""
        return self.body["metadata"].get("labels", {})

    @cached_property
    def status(self) -> Status:
        """The stored status, or the default status for a new job."""
        return Status.model_validate(self.body.get("status") or {})

    @cached_property
    def spec(self) -> Spec:
        """The parsed spec. It raises `ValidationError` unless `is_supported` is true."""
        return Spec.model_validate(self.body["spec"])

    @property
    def is_supported(self) -> bool:
        """Whether this operator can parse the spec."""
        try:
            return bool(self.spec)
        except ValidationError:
            return False

    @property
    def is_suspend_requested(self) -> bool:
        """The value of `spec.suspend`, which is available even for an unsupported spec."""
        return bool(self.body["spec"].get("suspend"))

    @property
    def worker_spec(self) -> KubeObject:
        """The stored spec without the operator's fields. No default is added, as an older worker may not know it."""
        return {name: value for name, value in self.body["spec"].items() if name not in _OPERATOR_WIRE_FIELDS}

    def revert_worker_spec(self, worker_spec: KubeObject) -> "Job":
        """Return this job at its observed generation, with `worker_spec` and the current operator fields."""
        operator_fields = {name: value for name, value in self.body["spec"].items() if name in _OPERATOR_WIRE_FIELDS}
        metadata = self.body["metadata"] | {"generation": self.status.observed_generation}
        return Job(self.body | {"metadata": metadata, "spec": worker_spec | operator_fields})

    @cached_property
    def spec_digest(self) -> str:
        """The digest of the settings that the pods depend on. New fields and changed defaults do not affect it."""
        overrides = self._dump_worker_overrides()
        storage = {name: value for name, value in overrides.pop("storage", {}).items() if name != "size"}
        return _compute_digest(overrides | ({"storage": storage} if storage else {}))

    def has_digest(self, digest: str | None) -> bool:
        """Return whether `digest` matches the spec. A digest that the first release stored also covers storage.size."""
        return digest in (self.spec_digest, _compute_digest(self._dump_worker_overrides()))

    @property
    def has_pending_edit(self) -> bool:
        """Whether a setting that the pods depend on has changed since the status was written."""
        if self.generation == self.status.observed_generation:
            return False
        return self.status.spec_digest is not None and not self.has_digest(self.status.spec_digest)

    @property
    def resource_name(self) -> str:
        """The name of the job's Service, Secret, NetworkPolicy and claim, and the prefix of its pod names.

        It is a valid Service name. It contains part of the uid, to differ from that of an earlier job of the same name.
        """
        name = f"{self.name.replace('.', '-')}-{self.uid[:6]}"
        return name if name[0].isalpha() else f"job-{name}"

    @property
    def claim_name(self) -> str:
        """The name of the claim that holds the output directory."""
        return self.spec.storage.claim_name or self.resource_name

    @property
    def output_sub_path(self) -> str:
        """The path of the output directory within its claim."""
        return self.spec.storage.sub_path or self.name

    @property
    def queue_name(self) -> str | None:
        """The Kueue queue that the job's labels or `spec.pod.labels` name, if any."""
        return self.labels.get(QUEUE_LABEL) or self.spec.pod.labels.get(QUEUE_LABEL)

    def get_pod_name(self, attempt: int, member_name: str) -> str:
        """Return the name of the first pod that implements the desired pod `member_name` in `attempt`."""
        return f"{self.resource_name}-{attempt}-{member_name}"

    def build_selector(self, role: str | None = None) -> dict[str, str]:
        """Return the labels that select the job's pods, or only those of `role`."""
        return {UID_LABEL: self.uid} | ({ROLE_LABEL: role} if role else {})

    def build_metadata(self, name: str, *, is_owned: bool = True) -> KubeObject:
        """Return the metadata of one of the job's objects. An owned object is garbage-collected with the job."""
        owner = {"apiVersion": API_VERSION, "kind": KIND, "name": self.name, "uid": self.uid, "controller": True}
        return {
            "name": name,
            "namespace": self.namespace,
            "labels": {JOB_LABEL: self.name, UID_LABEL: self.uid},
            "ownerReferences": [owner] if is_owned else [],
        }

    def _dump_worker_overrides(self) -> KubeObject:
        return {name: value for name, value in dump_overrides(self.spec).items() if name not in _OPERATOR_FIELDS}


def _compute_digest(settings: KubeObject) -> str:
    return hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()[:16]
