"""Compare the observed pods of a job's current attempt with its desired pods. No I/O.

An attempt is one set of pods. A restart, a suspension or an edit of the spec ends it and starts the next.
"""

from dataclasses import dataclass, field
from datetime import datetime
from typing import NamedTuple

from grpojob_api import topology
from grpojob_api.enums import RestartCause
from grpojob_api.status import Progress, StartupStage, StorageRequest
from grpojob_api.topology import DesiredPod
from grpojob_operator.builders.pods import VOLUME_INIT_ROLE, find_volume_init_pod
from grpojob_operator.kube.job import Job, KubeObject
from grpojob_operator.kube.pod import STARTING, Pod, find_persistent_warning

# After this many crashes of one rollout or judger pod, the attempt fails instead of replacing the pod again.
_MAX_POD_CRASHES = 4


@dataclass(frozen=True, kw_only=True)
class ObservedState:
    """The state of one job that a reconcile has read from the cluster and from the head."""

    pods: list[Pod]
    """The pods of all attempts."""
    removed_pods: list[Pod] = field(default_factory=list)
    """The last watched state of evicted pods and deleted heads, which may no longer be in `pods`."""
    pod_events: dict[str, list[KubeObject]] = field(default_factory=dict)
    """The Events of pods whose containers are being created, by pod name."""
    progress: Progress | None = None
    """Reported by the running head."""
    startup_stage: StartupStage | None = None
    """Reported by the running head."""
    storage_request: StorageRequest | None = None
    """Reported by the running head."""
    created_claim: KubeObject | None = None
    """The claim that the operator created. It is fetched only if it may need expansion."""
    head_claims: dict[str, KubeObject] = field(default_factory=dict)
    """The existing claims that the head mounts, by name. They are fetched only if a head may be created."""
    unshared_claim_names: list[str] = field(default_factory=list)
    """The single-node claims that pods on several nodes need."""
    is_claim_binding: bool = False
    """Whether the operator's claim is about to be bound. A pod created before that fails its first scheduling."""
    edit_error: str | None = None
    """The reason that the pending edit of the spec was rejected."""


class AttemptFailure(NamedTuple):
    """The reason that an attempt cannot continue."""

    cause: RestartCause
    message: str


class Attempt:
    """The pods of a job's current attempt, matched to its desired pods."""

    def __init__(self, job: Job, observed: ObservedState) -> None:
        self._job = job
        self._observed = observed
        has_init_succeeded = any(pod.member_name == VOLUME_INIT_ROLE and pod.has_succeeded for pod in observed.pods)
        is_claim_initialized = has_init_succeeded or job.status.launched or job.status.step
        self.volume_init_pod = None if is_claim_initialized else find_volume_init_pod(job)
        """If set, this is the only desired pod until it has succeeded."""
        self._desired_pods = [self.volume_init_pod] if self.volume_init_pod else topology.get_desired_pods(job.spec)

        superseded_heads = find_superseded_heads(observed.pods)
        self.pods = [pod for pod in observed.pods if pod.attempt == job.status.attempt and pod not in superseded_heads]
        self.active_pods = [pod for pod in self.pods if pod.is_active]
        self.head = next((pod for pod in self.pods if pod.is_head), None)
        self._removed_pods = [pod for pod in observed.removed_pods if pod.attempt == job.status.attempt]
        self._pods_by_member: dict[str, list[Pod]] = {desired_pod.name: [] for desired_pod in self._desired_pods}
        for pod in self.pods:
            self._pods_by_member.setdefault(pod.member_name, []).append(pod)

    def find_failure(self) -> AttemptFailure | None:
        """Return the root cause if the attempt cannot continue, else None.

        An eviction takes precedence, because it can make other pods crash. A worker's failure takes precedence over
        the head's, because the head exits when it loses a trainer.
        """
        failures = [failure for pod in reversed(self._desired_pods) for failure in self._find_pod_failures(pod)]
        if self._did_head_fail_during_startup():
            failures += [
                AttemptFailure(RestartCause.EVICTED, pod.describe_termination())
                for pod in [*self.pods, *self._removed_pods]
                if pod.disruption_reason
            ]
        return min(failures, key=lambda failure: failure.cause is not RestartCause.EVICTED, default=None)

    def find_missing_pods(self) -> list[tuple[DesiredPod, Pod | None]]:
        """Return each desired pod that must be created, with the pod that it replaces, if any.

        Trainers come first, because the head has an affinity to them.
        """
        missing_pods = []
        for desired_pod in sorted(self._desired_pods, key=lambda pod: pod.role != topology.TRAINER_ROLE):
            pods = self._pods_by_member[desired_pod.name]
            if not any(pod.blocks_replacement for pod in pods):
                missing_pods.append((desired_pod, max(pods, key=lambda pod: pod.replacement_index, default=None)))
        return missing_pods

    def find_pending_reason(self, now: datetime) -> tuple[str, str] | None:
        """Return the reason and the message of a pod that is not running yet, or None if all are running.

        An error takes precedence over a normal start. A worker takes precedence over the head, which may only be
        waiting for a trainer's node.
        """
        pending_pods = (pod for pod in self.active_pods if pod.phase != "Running" or self.volume_init_pod)
        reasons = (
            pod.describe_pending_state(find_persistent_warning(self._observed.pod_events.get(pod.name, []), now))
            for pod in sorted(pending_pods, key=lambda pod: pod.is_head)
        )
        return min(reasons, key=lambda reason: reason[0] == STARTING, default=None)

    def _find_pod_failures(self, desired_pod: DesiredPod) -> list[AttemptFailure]:
        pods = self._pods_by_member[desired_pod.name]
        if not desired_pod.is_stateful:
            crashed_pods = [
                pod for pod in pods if pod.has_terminated and not (pod.disruption_reason or pod.is_deleting)
            ]
            pods = crashed_pods[-1:] if len(crashed_pods) >= _MAX_POD_CRASHES else []
        elif not pods and self._job.status.launched:
            pods = [pod for pod in self._removed_pods if pod.member_name == desired_pod.name and not pod.is_active]
            if not pods:
                pod_name = self._job.get_pod_name(self._job.status.attempt, desired_pod.name)
                return [AttemptFailure(RestartCause.DELETED, f"pod {pod_name} was deleted")]
        return [AttemptFailure(pod.restart_cause, pod.describe_termination()) for pod in pods if not pod.is_active]

    def _did_head_fail_during_startup(self) -> bool:
        """Return whether the head crashed before it reported progress.

        A head can exit if it loses any pod during start-up, and the first release's head always does.
        """
        return bool(self.head and self.head.exit_code == 1 and not self.head.termination_report.progress)


def find_superseded_heads(pods: list[Pod]) -> list[Pod]:
    """Return the unschedulable heads that have a replacement without resource requests."""
    replaced_attempts = {pod.attempt for pod in pods if pod.is_head and pod.replacement_index}
    return [pod for pod in pods if pod.is_head and not pod.replacement_index and pod.attempt in replaced_attempts]
