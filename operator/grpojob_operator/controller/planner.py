"""Compute a job's next status and the actions to take, from its spec, its observed state and the time. No I/O."""

from dataclasses import dataclass, field
from datetime import datetime, timedelta

from pydantic import ValidationError

from grpojob_api.constants import USER_ERROR_EXIT_CODE
from grpojob_api.enums import RestartCause
from grpojob_api.spec.job import Spec
from grpojob_api.status import Phase
from grpojob_api.validation import format_validation_error
from grpojob_operator.builders.pods import READINESS_DELAY_SECONDS
from grpojob_operator.builders.volumes import append_permission_remedy
from grpojob_operator.controller import backoff
from grpojob_operator.controller.attempt import Attempt, AttemptFailure, ObservedState, find_superseded_heads
from grpojob_operator.controller.claims import (
    EXPANSION_FAILED,
    INSUFFICIENT_STORAGE,
    find_fixed_size_error,
    get_expansion_size,
)
from grpojob_operator.controller.launch import STARTUP_DEADLINE_EXCEEDED, plan_launch
from grpojob_operator.controller.progress import record_progress, suspend_job
from grpojob_operator.controller.rdma import find_rdma_mismatch
from grpojob_operator.controller.status_builder import StatusBuilder
from grpojob_operator.kube.job import Job, KubeObject
from grpojob_operator.kube.pod import STARTING, Pod

_INVALID_SPEC = "InvalidSpec"
_INVALID_INPUT = "InvalidInput"
_UNSUPPORTED_SPEC = "UnsupportedSpec"
_SPEC_REJECTED = "SpecRejected"
_DEADLINE_EXCEEDED = "DeadlineExceeded"
# A pod that still exists this long after its grace period is on an unresponsive node, and is force-deleted.
_FORCE_DELETE_DELAY_SECONDS = 30
# A kubelet rejects a pod immediately. Without this delay, rejections would exhaust `backoffLimit` within seconds.
_REJECTION_DELAY_SECONDS = 60


@dataclass(kw_only=True)
class Plan:
    """The result of planning one reconcile.

    The status must be written before any action, so that a pod that the operator deletes never counts as a failure.
    """

    status_builder: StatusBuilder
    objects_to_create: list[KubeObject] = field(default_factory=list)
    pods_to_delete: list[Pod] = field(default_factory=list)
    pods_to_force_delete: list[Pod] = field(default_factory=list)
    is_job_expired: bool = False
    """Whether `ttlSecondsAfterFinished` has elapsed, so that the job must be deleted."""
    claim_size: str | None = None
    """The size to expand the job's claim to."""


def compute_plan(
    job: Job,
    observed: ObservedState,
    default_image: str,
    now: datetime,
    backoff_seconds: int = backoff.DEFAULT_BACKOFF_SECONDS,
) -> Plan:
    """Return the plan that moves `job` toward its spec. `default_image` is the chart's current worker image."""
    builder = StatusBuilder(job, now)
    plan = Plan(status_builder=builder)
    # A new attempt starts only after these pods, whose containers can still run, have terminated.
    unfinished_pods = []
    for pod in observed.pods:
        if pod.has_terminated:
            continue
        if builder.has_elapsed(pod.deletion_timestamp, _FORCE_DELETE_DELAY_SECONDS):
            plan.pods_to_force_delete.append(pod)
        elif pod.node_name or not pod.is_deleting:
            unfinished_pods.append(pod)

    record_progress(job, observed, builder)
    try:
        spec = job.spec
    except ValidationError as error:
        _report_unsupported_spec(job, observed, builder, unfinished_pods, format_validation_error(error, Spec))
    else:
        plan.claim_size = get_expansion_size(job, observed.created_claim, observed.storage_request)
        is_expanding = bool(plan.claim_size)
        _record_applied_spec(job, observed, builder, default_image, is_expanding=is_expanding)
        should_restart = job.has_pending_edit or _is_failure_resolved(job, is_expanding=is_expanding)
        if job.has_pending_edit:
            backoff.reset_failures(builder)
        elif should_restart and job.status.reason == backoff.BACKOFF_LIMIT_EXCEEDED:
            builder.set_fields(consecutive_failures=backoff.count_failures(job.status) + 1)
        if should_restart and not spec.suspend:
            builder.set_phase(Phase.RESTARTING, "SpecChanged", "the spec changed")
            builder.end_attempt()
        elif job.status.phase.is_terminal and not should_restart:
            plan.is_job_expired = builder.has_elapsed(job.status.completion_time, spec.ttl_seconds_after_finished)
        else:
            plan.objects_to_create = _plan_attempt(
                job, observed, builder, unfinished_pods, default_image, backoff_seconds
            )
    plan.pods_to_delete = _select_pods_to_delete(observed, builder, unfinished_pods)
    return plan


def _record_applied_spec(
    job: Job, observed: ObservedState, builder: StatusBuilder, default_image: str, *, is_expanding: bool
) -> None:
    """Record the spec's generation and digest, pin the worker image, and update the warnings about the spec."""
    builder.clear_warning(_UNSUPPORTED_SPEC)
    if observed.edit_error:
        builder.set_warning(_SPEC_REJECTED, f"the job keeps its previous spec: {observed.edit_error}")
    else:
        builder.clear_warning(_SPEC_REJECTED)
    if not is_expanding:
        builder.clear_warning(EXPANSION_FAILED)
    builder.set_fields(
        observed_generation=job.generation,
        spec_digest=job.spec_digest,
        start_time=job.status.start_time or builder.now,
        image=job.status.image or default_image,
    )


def _plan_attempt(
    job: Job,
    observed: ObservedState,
    builder: StatusBuilder,
    unfinished_pods: list[Pod],
    default_image: str,
    backoff_seconds: int,
) -> list[KubeObject]:
    """Apply the first matching transition of the current attempt to the status, and return the objects to create."""
    spec = job.spec
    status = job.status
    attempt = Attempt(job, observed)
    head = attempt.head
    request = observed.storage_request
    is_deadline_running = status.phase not in (Phase.SUSPENDED, Phase.QUEUED)
    backoff.reset_failures_on_progress(builder)
    if head and head.has_succeeded and not job.has_pending_edit:
        builder.finish_job(Phase.SUCCEEDED, "Completed")
    elif spec.suspend:
        suspend_job(job, observed, builder, has_pods=bool(unfinished_pods))
    elif head and head.exit_code == USER_ERROR_EXIT_CODE:
        builder.finish_job(Phase.FAILED, *_describe_user_error(job, head, default_image))
    elif head and request and request.blocking and (storage_error := find_fixed_size_error(job, request)):
        builder.finish_job(Phase.FAILED, INSUFFICIENT_STORAGE, storage_error)
    elif is_deadline_running and builder.has_elapsed(status.start_time, spec.active_deadline_seconds):
        message = (
            f"the job exceeded spec.activeDeadlineSeconds={spec.active_deadline_seconds} at step {builder.status.step};"
            " raise it to resume the job"
        )
        builder.finish_job(Phase.FAILED, _DEADLINE_EXCEEDED, message)
    elif rejected := [pod for pod in attempt.pods if builder.is_within(pod.rejection_time, _REJECTION_DELAY_SECONDS)]:
        builder.set_phase(status.phase, "Rejected", rejected[0].describe_termination())
    elif failure := attempt.find_failure() or _detect_stall(job, attempt, builder):
        message = append_permission_remedy(job, failure.message)
        backoff.restart_or_fail(job, builder, failure.cause, message, backoff_seconds)
    elif claim_names := observed.unshared_claim_names:
        message = f"pods on several nodes need the claim {claim_names[0]}, which is not ReadWriteMany"
        builder.finish_job(Phase.FAILED, "ClaimNotShared", message)
    elif any(pod.attempt != status.attempt for pod in unfinished_pods):
        reason = builder.status.reason if status.phase is Phase.RESTARTING else STARTING
        builder.set_waiting(reason, "waiting for the previous attempt's pods to terminate")
    elif (next_attempt_time := builder.status.next_attempt_time) and not builder.has_elapsed(next_attempt_time, 0):
        builder.set_waiting(status.reason, f"backing off until {next_attempt_time:%H:%M:%S} UTC")
    elif not status.launched and (rdma_error := find_rdma_mismatch(spec)):
        builder.finish_job(Phase.FAILED, _INVALID_INPUT, rdma_error)
    else:
        return plan_launch(job, observed, attempt, builder)
    return []


def _select_pods_to_delete(observed: ObservedState, builder: StatusBuilder, unfinished_pods: list[Pod]) -> list[Pod]:
    """Return the pods that the next status no longer needs. Terminated pods are kept for their logs."""
    status = builder.status
    obsolete_pods = [pod for pod in unfinished_pods if status.phase.is_terminal or pod.attempt != status.attempt]
    # The head is deleted first, because it needs the trainers to save its final checkpoint.
    obsolete_heads = [pod for pod in obsolete_pods if pod.is_head]
    pods = (obsolete_heads or obsolete_pods) + find_superseded_heads(observed.pods)
    return [pod for pod in pods if not pod.is_deleting]


def _detect_stall(job: Job, attempt: Attempt, builder: StatusBuilder) -> AttemptFailure | None:
    """Return a failure if the driver has made no progress for the job's progress timeout.

    The head's readiness probe starts to fail after half of that timeout, so only the second half is measured here.
    """
    head = attempt.head
    if job.status.phase is not Phase.RUNNING or not (head and head.unready_since):
        return None
    timeout_seconds = job.spec.progress_timeout_seconds
    probe_delay = timedelta(seconds=READINESS_DELAY_SECONDS)
    first_probe_times = [pod.start_time + probe_delay for pod in attempt.active_pods if pod.start_time]
    if not builder.has_elapsed(max([head.unready_since, *first_probe_times]), timeout_seconds / 2):
        return None
    return AttemptFailure(RestartCause.STALLED, f"the driver made no progress for {timeout_seconds:g} s")


def _report_unsupported_spec(
    job: Job, observed: ObservedState, builder: StatusBuilder, unfinished_pods: list[Pod], errors: str
) -> None:
    """Handle a spec that the API server accepted and this operator cannot parse, which means that the CRD is newer.

    A job that has started keeps its pods and can be suspended. The edit stays pending until the spec can be parsed.
    """
    status = job.status
    message = f"this operator does not support the spec; upgrade the operator or revert the setting: {errors}"
    if status.spec_digest is None:
        builder.set_phase(Phase.FAILED, _INVALID_SPEC, message)
        builder.set_fields(completion_time=status.completion_time or builder.now)
        return
    builder.set_warning(_UNSUPPORTED_SPEC, message)
    if status.phase.is_terminal:
        return
    if job.is_suspend_requested:
        suspend_job(job, observed, builder, has_pods=bool(unfinished_pods))
    else:
        builder.set_phase(status.phase, status.reason, message)


def _is_failure_resolved(job: Job, *, is_expanding: bool) -> bool:
    """Return whether a failed job should restart although its spec digest is unchanged."""
    status = job.status
    if status.phase is not Phase.FAILED:
        return False
    if status.reason == _INVALID_SPEC:
        return True
    has_spec_changed = job.generation != status.observed_generation
    return has_spec_changed and (is_expanding or status.reason == INSUFFICIENT_STORAGE or _is_limit_raised(job))


def _is_limit_raised(job: Job) -> bool:
    """Return whether the spec no longer has the limit that failed the job."""
    spec = job.spec
    status = job.status
    if status.reason == backoff.BACKOFF_LIMIT_EXCEEDED:
        return spec.backoff_limit > backoff.count_failures(status)
    start_time, limit_seconds = {
        _DEADLINE_EXCEEDED: (status.start_time, spec.active_deadline_seconds),
        STARTUP_DEADLINE_EXCEEDED: (status.pending_since, spec.startup_deadline_seconds),
    }.get(status.reason, (None, None))
    if not (start_time and status.completion_time):
        return False
    return limit_seconds is None or limit_seconds > (status.completion_time - start_time).total_seconds()


def _describe_user_error(job: Job, head: Pod, default_image: str) -> tuple[str, str]:
    """Return the reason and the message for a head that rejected its input."""
    if field_paths := head.rejected_fields:  # The operator accepted these fields, so the worker's version differs.
        image = job.spec.image or job.status.image
        return "UnsupportedByWorker", (
            f"the job's worker image {image} does not support {', '.join(field_paths)};"
            f" revert the setting, or set spec.image to {default_image}"
        )
    report = head.termination_report
    reason = INSUFFICIENT_STORAGE if report.storage_request and report.storage_request.blocking else _INVALID_INPUT
    return reason, append_permission_remedy(job, report.error or head.describe_termination())
