"""A read-only view of a job's pod, which interprets its status and its Events."""

import re
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import cached_property

from pydantic import ValidationError

from grpojob_api.enums import RestartCause
from grpojob_api.status import HeadReport
from grpojob_api.topology import HEAD_ROLE
from grpojob_operator.kube.job import ATTEMPT_LABEL, KUEUE_PREFIX, MEMBER_LABEL, ROLE_LABEL, UID_LABEL, KubeObject

STARTING = "Starting"
"""The status reason while pods start without an error."""
SIDECAR_DEADLINE_SECONDS = 1
"""An `activeDeadlineSeconds` that has already elapsed: the kubelet stops the sidecars and keeps the pod's logs."""
WARNING_GRACE_SECONDS = 10
"""The time that the kubelet has to retry a failed operation before the job's status reports the failure."""
_CREATING_REASONS = ("ContainerCreating", "PodInitializing")
_NODE_DISRUPTION_REASONS = ("Evicted", "Preempting", "NodeShutdown", "Terminated", "NodeLost")
# The kubelet emits these Events only after it has mounted the pod's volumes and created its sandbox.
_PROGRESS_EVENT_REASONS = ("Pulling", "Pulled", "Created", "Started")
# Kubelet evictions that the pod's own usage causes, and that would therefore recur in every attempt.
_OVERUSE_PATTERN = re.compile(r"limit|ephemeral-storage|inodes|DiskPressure|has larger consumption")
_INSUFFICIENT_RESOURCES_PATTERN = re.compile(r"Insufficient (cpu|memory|ephemeral-storage)")


@dataclass(frozen=True)
class Pod:
    """A pod as returned by the API server. Its main container is named after its role; any others are sidecars."""

    body: KubeObject

    # Identity

    @property
    def name(self) -> str:
        """The pod's `metadata.name`."""
        return str(self.body["metadata"]["name"])

    @property
    def job_uid(self) -> str:
        """The uid of the pod's job."""
        return self._get_label(UID_LABEL)

    @property
    def is_head(self) -> bool:
        """Whether the pod has the head role."""
        return self._get_label(ROLE_LABEL) == HEAD_ROLE

    @property
    def attempt(self) -> int:
        """The number of the pod's attempt."""
        return int(self._get_label(ATTEMPT_LABEL) or 0)

    @property
    def member_name(self) -> str:
        """The name of the `DesiredPod` that this pod implements."""
        return self._get_label(MEMBER_LABEL)

    @property
    def replacement_index(self) -> int:
        """The number of earlier pods that had the same `member_name` in this attempt."""
        return int(self.name.rpartition(self.member_name)[2].removeprefix("-") or 0)

    @property
    def claim_names(self) -> set[str]:
        """The names of the PersistentVolumeClaims that the pod references."""
        sources = (volume.get("persistentVolumeClaim") for volume in self.body["spec"].get("volumes", []))
        return {str(source["claimName"]) for source in sources if isinstance(source, dict) and "claimName" in source}

    # Scheduling

    @property
    def node_name(self) -> str | None:
        """The node that the pod is bound to."""
        return self.body["spec"].get("nodeName")

    @property
    def has_scheduling_gates(self) -> bool:
        """Whether the pod is waiting for admission, for example by Kueue."""
        return bool(self.body["spec"].get("schedulingGates"))

    @property
    def has_required_pod_affinity(self) -> bool:
        """Whether the pod must run on the same node as another pod."""
        pod_affinity = self.body["spec"].get("affinity", {}).get("podAffinity", {})
        return "requiredDuringSchedulingIgnoredDuringExecution" in pod_affinity

    @property
    def awaiting_scheduler_since(self) -> datetime | None:
        """The creation time, or None once a scheduler has bound the pod or reported a failure."""
        if self._get_condition("PodScheduled"):
            return None
        return _parse_time(self.body["metadata"].get("creationTimestamp"))

    @property
    def insufficient_resources_since(self) -> datetime | None:
        """The time since which no node has fit the pod's requests, unless the scheduler is preempting for it."""
        condition = self._get_condition("PodScheduled")
        is_unschedulable = _INSUFFICIENT_RESOURCES_PATTERN.search(condition.get("message", ""))
        if not is_unschedulable or self._status.get("nominatedNodeName"):
            return None
        return _parse_time(condition.get("lastTransitionTime"))

    @property
    def rejection_time(self) -> datetime | None:
        """The time at which the kubelet refused to admit the pod, for example because of an unhealthy GPU.

        The scheduler may select the same node for the next pod.
        """
        is_rejected = self._status.get("reason", "").startswith(("OutOf", "UnexpectedAdmissionError"))
        if is_rejected or "The node had condition: [DiskPressure" in self._status.get("message", ""):
            return _parse_time(self._status.get("startTime") or self.body["metadata"]["creationTimestamp"])
        return None

    # Start-up and readiness

    @property
    def phase(self) -> str:
        """The pod's `status.phase`."""
        return str(self._status.get("phase", "Pending"))

    @property
    def ip_address(self) -> str | None:
        """The pod's primary IP address."""
        return self._status.get("podIP")

    @property
    def is_being_created(self) -> bool:
        """Whether the kubelet is creating the containers. In this state it reports errors only through Events."""
        return self._waiting_state.get("reason") in _CREATING_REASONS and not self.is_deleting

    @property
    def start_time(self) -> datetime | None:
        """The start time of the main container, if it is running."""
        return _parse_time(self._get_container_state("running").get("startedAt"))

    @property
    def unready_since(self) -> datetime | None:
        """The time since which the pod has been unready, unless only a sidecar is unready."""
        condition = self._get_condition("Ready")
        if self._container_status.get("ready") and condition.get("reason") == "ContainersNotReady":
            return None
        return _parse_time(condition.get("lastTransitionTime")) if condition.get("status") == "False" else None

    def describe_pending_state(self, warning: KubeObject | None) -> tuple[str, str]:
        """Return the status reason and message for a pod that is not running yet.

        A scheduling failure takes precedence over `warning`, an Event, which takes precedence over the container state.
        """
        condition = self._get_condition("PodScheduled")
        cause = condition if condition.get("status") == "False" else warning or self._waiting_state
        reason = STARTING if cause.get("reason") in (None, *_CREATING_REASONS) else cause["reason"]
        return reason, _join_message(f"pod {self.name}", reason, cause.get("message"))

    # Termination

    @property
    def deletion_timestamp(self) -> datetime | None:
        """The end of the grace period, if the pod is being deleted."""
        return _parse_time(self.body["metadata"].get("deletionTimestamp"))

    @property
    def is_deleting(self) -> bool:
        """Whether the pod's deletion has been requested."""
        return self.deletion_timestamp is not None

    @property
    def exit_code(self) -> int | None:
        """The exit code of the main container, if it has exited."""
        return self._get_container_state("terminated").get("exitCode")

    @property
    def has_terminated(self) -> bool:
        """Whether the main container has exited.

        Without sidecars this waits for a terminal phase, because the kubelet reports the cause together with the phase.
        """
        has_sidecars = len(self.body["spec"]["containers"]) > 1
        return self._has_terminal_phase or (has_sidecars and self.exit_code is not None)

    @property
    def has_succeeded(self) -> bool:
        """Whether the main container has exited with code 0."""
        return self.phase == "Succeeded" or (self.has_terminated and self.exit_code == 0)

    @property
    def is_active(self) -> bool:
        """Whether the pod has not terminated and is not being deleted."""
        return not (self.has_terminated or self.is_deleting)

    @property
    def has_leftover_sidecars(self) -> bool:
        """Whether only sidecars keep the pod running, and they are not being stopped yet."""
        is_stopping = self.is_deleting or self.body["spec"].get("activeDeadlineSeconds") == SIDECAR_DEADLINE_SECONDS
        return self.has_terminated and not (self._has_terminal_phase or is_stopping)

    @property
    def blocks_replacement(self) -> bool:
        """Whether it is too early to create a replacement.

        Kueue counts a scheduled pod until its phase is terminal, and would delete a replacement as an excess pod.
        """
        is_managed_by_kueue = f"{KUEUE_PREFIX}/managed" in self.body["metadata"].get("finalizers", [])
        return self.is_active or (is_managed_by_kueue and not self._has_terminal_phase and bool(self.node_name))

    @property
    def disruption_reason(self) -> str | None:
        """The reason for an eviction or a preemption that the pod's own resource usage did not cause."""
        status_reason = self._status.get("reason")
        if status_reason == "Evicted" and _OVERUSE_PATTERN.search(self._status.get("message", "")):
            return None
        for condition_type in ("DisruptionTarget", "TerminationTarget"):  # Kueue sets TerminationTarget.
            condition = self._get_condition(condition_type)
            if condition.get("status") == "True":
                return str(condition.get("reason", "evicted"))
        return status_reason if status_reason in _NODE_DISRUPTION_REASONS else None

    @property
    def restart_cause(self) -> RestartCause:
        """The cause to record if the loss of this pod ends the attempt."""
        if self.disruption_reason:
            return RestartCause.EVICTED
        if self._get_container_state("terminated").get("reason") == "OOMKilled":
            return RestartCause.OOM_KILLED
        return RestartCause.DELETED if self.is_deleting else RestartCause.CRASHED

    @cached_property
    def termination_report(self) -> HeadReport:
        """The report in the termination message.

        After a crash the kubelet substitutes the tail of the log, whose last line becomes the report's `error`.
        """
        try:
            return HeadReport.model_validate_json(self._termination_message)
        except ValidationError:
            return HeadReport(error=self._termination_message.strip().rpartition("\n")[2] or None)

    @property
    def rejected_fields(self) -> list[str]:
        """The spec fields that the head's log names as invalid, if it could not load the manifest."""
        return re.findall(r"^(spec\.\S+): ", self._termination_message, re.MULTILINE)

    def describe_termination(self) -> str:
        """Return a status message that states why the pod is no longer active."""
        if self.disruption_reason:
            return _join_message(f"pod {self.name} was evicted", self.disruption_reason, self._status.get("message"))
        if self.is_deleting:
            return f"pod {self.name} was deleted"
        # DeadlineExceeded only means that the operator stopped the sidecars.
        pod_status = {} if self._status.get("reason") == "DeadlineExceeded" else self._status
        reason = pod_status.get("reason") or self._get_container_state("terminated").get("reason")
        is_plain_exit = reason in (None, "Error", "Completed")
        summary = f"exited with code {self.exit_code}" if is_plain_exit else f"terminated: {reason}"
        return _join_message(f"pod {self.name} {summary}", pod_status.get("message") or self.termination_report.error)

    @property
    def _status(self) -> KubeObject:
        return self.body.get("status", {})

    @property
    def _has_terminal_phase(self) -> bool:
        return self.phase in ("Succeeded", "Failed")

    @property
    def _container_status(self) -> KubeObject:
        """The status of the main container."""
        statuses = self._status.get("containerStatuses", [])
        return next((status for status in statuses if status["name"] == self._get_label(ROLE_LABEL)), {})

    @property
    def _waiting_state(self) -> KubeObject:
        """The waiting state of the first waiting init container, or else of the main container."""
        states = (status.get("state", {}) for status in self._status.get("initContainerStatuses", []))
        return next((state["waiting"] for state in states if "waiting" in state), self._get_container_state("waiting"))

    @property
    def _termination_message(self) -> str:
        return str(self._get_container_state("terminated").get("message", ""))

    def _get_container_state(self, name: str) -> KubeObject:
        return self._container_status.get("state", {}).get(name, {})

    def _get_condition(self, condition_type: str) -> KubeObject:
        conditions = self._status.get("conditions", [])
        return next((condition for condition in conditions if condition["type"] == condition_type), {})

    def _get_label(self, name: str) -> str:
        return str(self.body["metadata"]["labels"].get(name, ""))


def find_persistent_warning(events: list[KubeObject], now: datetime) -> KubeObject | None:
    """Return the latest Warning among one pod's `events`, if failures have blocked it for `WARNING_GRACE_SECONDS`.

    The kubelet retries a failed mount or sandbox creation, and the failure's Event remains after a retry succeeds. A
    Warning therefore counts as resolved once a progress Event follows it, such as the start of an image pull.
    """
    progress_times = [_get_last_time(event) for event in events if event.get("reason") in _PROGRESS_EVENT_REASONS]
    warnings = [
        event
        for event in events
        if event.get("type") == "Warning" and all(_get_last_time(event) > time for time in progress_times)
    ]
    cutoff_time = now - timedelta(seconds=WARNING_GRACE_SECONDS)
    if all(datetime.fromisoformat(event["metadata"]["creationTimestamp"]) > cutoff_time for event in warnings):
        return None
    return max(warnings, key=_get_last_time)


def _get_last_time(event: KubeObject) -> datetime:
    """Return the time of an Event's latest occurrence. An Event of the events.k8s.io API has no `lastTimestamp`."""
    return datetime.fromisoformat(event.get("lastTimestamp") or event["metadata"]["creationTimestamp"])


def _join_message(*parts: str | None) -> str:
    return ": ".join(filter(None, parts))


def _parse_time(timestamp: str | None) -> datetime | None:
    return datetime.fromisoformat(timestamp) if timestamp else None
