"""The `pod` and `head` sections of the spec."""

from typing import Any, Self

from grpojob_api.base import Schema
from grpojob_api.spec.fields import NonEmptyString
from grpojob_api.spec.resources import Quantity, Resources

# A value of a core Kubernetes type. It is passed through, and the API server validates it when it creates the pod.
KubernetesValue = dict[str, Any]


class PodSettings(Schema):
    """Settings that the operator applies to a job's pods."""

    labels: dict[str, str] = {}
    """Labels to add to the pod."""
    annotations: dict[str, str] = {}
    """Annotations to add to the pod."""
    node_selector: dict[str, str] = {}
    """The pod's `nodeSelector`."""
    tolerations: list[KubernetesValue] = []
    """The pod's `tolerations`."""
    affinity: KubernetesValue = {}
    """The pod's `affinity`."""
    priority_class_name: NonEmptyString | None = None
    """The pod's `priorityClassName`."""
    runtime_class_name: NonEmptyString | None = None
    """The pod's `runtimeClassName`."""
    scheduler_name: NonEmptyString | None = None
    """The pod's `schedulerName`, such as that of a gang scheduler."""
    service_account_name: NonEmptyString | None = None
    """The pod's `serviceAccountName`. The account's API token is not mounted."""
    image_pull_secrets: list[KubernetesValue] = []
    """The pod's `imagePullSecrets`."""
    volumes: list[KubernetesValue] = []
    """Additional `volumes` of the pod."""
    pod_security_context: KubernetesValue = {}
    """Merged over the pod's default `securityContext`, which meets the `restricted` Pod Security Standard."""
    security_context: KubernetesValue = {}
    """Merged over the container's default `securityContext`."""
    volume_mounts: list[KubernetesValue] = []
    """Additional `volumeMounts` of the container."""
    env: list[KubernetesValue] = []
    """Additional `env` entries of the container."""
    env_from: list[KubernetesValue] = []
    """The container's `envFrom`, such as a Secret that holds `HF_TOKEN`."""
    shared_memory: Quantity | None = None
    """The size of /dev/shm. Unset: limited only by the pod's memory."""

    def merge_with(self, base: Self) -> Self:
        """Return these settings merged over `base`, by the rules of `deep_merge`."""
        return self.model_validate(deep_merge(base.to_wire(), self.to_wire()))


class HeadSpec(Schema):
    """The pod that runs the driver."""

    resources: Resources = Resources()
    """Resources of the pod that runs the driver and the native judgers."""
    pod: PodSettings = PodSettings()
    """Cluster only. Settings for the head pod, merged over `spec.pod`."""


def deep_merge(base: Any, override: Any) -> Any:
    """Merge dicts recursively and concatenate lists; for other values, return `override`. No argument is modified."""
    if isinstance(base, dict) and isinstance(override, dict):
        return base | {key: deep_merge(base.get(key), value) for key, value in override.items()}
    if isinstance(base, list) and isinstance(override, list):
        return base + override
    return override
