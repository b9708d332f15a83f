"""Plan the creation and replacement of an attempt's pods, and track their start-up in the status. No I/O."""

from grpojob_api import topology
from grpojob_api.status import Phase
from grpojob_operator.builders.pods import build_pod
from grpojob_operator.builders.resources import build_event, build_shared_objects
from grpojob_operator.builders.scheduling import ZERO_REQUESTS
from grpojob_operator.controller.attempt import Attempt, ObservedState
from grpojob_operator.controller.claims import is_claim_bound
from grpojob_operator.controller.status_builder import StatusBuilder
from grpojob_operator.kube.job import Job, KubeObject
from grpojob_operator.kube.pod import STARTING

FAILED_CREATE = "FailedCreate"
STARTUP_DEADLINE_EXCEEDED = "StartupDeadlineExceeded"
_AUTOSCALER_TIMEOUT_SECONDS = 120
_SCHEDULER_TIMEOUT_SECONDS = 3


def plan_launch(job: Job, observed: ObservedState, attempt: Attempt, builder: StatusBuilder) -> list[KubeObject]:
    """Update the phase of an attempt that has not failed, and return the objects to create, in creation order."""
    was_launched = builder.status.launched
    missing_pods = attempt.find_missing_pods()
    _update_phase(job, observed, attempt, builder, has_missing_pods=bool(missing_pods))
    if builder.status.phase.is_terminal:
        return []

    image = job.spec.image or str(builder.status.image)
    objects = build_shared_objects(job) if missing_pods and not was_launched else []
    for desired_pod, previous_pod in missing_pods[: _get_creation_limit(observed, attempt, builder)]:
        pod = build_pod(
            job,
            builder.status.attempt,
            image,
            desired_pod,
            replacement_index=previous_pod.replacement_index + 1 if previous_pod else 0,
            claims=observed.head_claims,
        )
        objects.append(pod)
        if was_launched:
            message = (
                previous_pod.describe_termination() if previous_pod else f"the pod of {desired_pod.name} was deleted"
            )
            objects.append(build_event(job, "PodReplaced", message, builder.now, is_warning=True))
    return objects + _replace_unschedulable_head(job, observed, attempt, builder, image)


def _update_phase(
    job: Job, observed: ObservedState, attempt: Attempt, builder: StatusBuilder, *, has_missing_pods: bool
) -> None:
    """Set the phase from the state of the pods, and fail the job after `startupDeadlineSeconds`."""
    status = builder.status
    pending_reason = attempt.find_pending_reason(builder.now)
    is_launched = status.launched or not (has_missing_pods or attempt.volume_init_pod)
    builder.set_fields(claim_name=job.claim_name, launched=is_launched, next_attempt_time=None)
    if not (has_missing_pods or pending_reason):
        if stage := observed.startup_stage:
            builder.set_phase(Phase.RUNNING, stage.reason, stage.message)
        else:
            builder.set_phase(Phase.RUNNING, "Running")
        builder.set_fields(pending_since=None)
    elif status.phase is Phase.RUNNING and status.launched:
        # The job stays in the Running phase while a rollout or judger pod is replaced.
        if pending_reason:
            builder.set_phase(Phase.RUNNING, *pending_reason)
    elif not has_missing_pods and any(pod.has_scheduling_gates for pod in attempt.active_pods):
        builder.set_phase(Phase.QUEUED, "Queued", "waiting for admission")
        builder.set_fields(pending_since=None)
    elif builder.has_elapsed(status.pending_since or builder.now, job.spec.startup_deadline_seconds):
        builder.finish_job(Phase.FAILED, STARTUP_DEADLINE_EXCEEDED, status.message)
        # The planner needs this time to detect an edit that raises the deadline.
        builder.set_fields(pending_since=status.pending_since)
    else:
        builder.set_fields(pending_since=status.pending_since or builder.now)
        if pending_reason and not has_missing_pods:
            builder.set_waiting(*pending_reason)
        elif status.reason != FAILED_CREATE:  # Keep the API server's error while the creation is retried.
            builder.set_waiting(STARTING, "creating pods")


def _get_creation_limit(observed: ObservedState, attempt: Attempt, builder: StatusBuilder) -> int | None:
    """Return how many pods to create now, or None for all.

    Pods that try to bind one claim concurrently get scheduling errors, so the first pod binds it alone.
    """
    if observed.is_claim_binding:
        return 0
    if all(map(is_claim_bound, observed.head_claims.values())):
        return None
    if not attempt.active_pods:
        return 1
    is_first_pod_binding = len(attempt.active_pods) == 1 and builder.is_within(
        attempt.active_pods[0].awaiting_scheduler_since, _SCHEDULER_TIMEOUT_SECONDS
    )
    return 0 if is_first_pod_binding else None


def _replace_unschedulable_head(
    job: Job, observed: ObservedState, attempt: Attempt, builder: StatusBuilder, image: str
) -> list[KubeObject]:
    """Return a head without requests, and an Event, if the head fits no node while the trainers hold their GPUs.

    Explicit requests that a new node could satisfy are kept for `_AUTOSCALER_TIMEOUT_SECONDS`. A queued head is not
    replaced, because Kueue would delete the replacement as an excess pod of its group.
    """
    head = attempt.head
    trainers = [pod for pod in attempt.active_pods if pod.member_name.startswith(topology.TRAINER_ROLE)]
    if not head or head.replacement_index or job.queue_name or not all(pod.node_name for pod in trainers):
        return []
    desired_head = topology.get_head_pod(job.spec)
    has_requests = any(map(desired_head.resources.get_reserved, ZERO_REQUESTS))
    timeout_seconds = _AUTOSCALER_TIMEOUT_SECONDS if has_requests and not head.has_required_pod_affinity else 0
    if not builder.has_elapsed(head.insufficient_resources_since, timeout_seconds):
        return []
    pod = build_pod(job, head.attempt, image, desired_head, replacement_index=1, claims=observed.head_claims)
    pod["spec"]["containers"][0]["resources"]["requests"] |= ZERO_REQUESTS
    message = f"no node can satisfy the resource requests of pod {head.name}; replacing it with a pod without requests"
    return [pod, build_event(job, "PodReplaced", message, builder.now, is_warning=has_requests)]
