"""Observe a job's state, compute a plan, and apply it to the cluster."""

import logging
import math
from collections import defaultdict, deque
from datetime import UTC, datetime

from grpojob_api import topology
from grpojob_api.status import HeadReport, Phase, StorageRequest
from grpojob_operator.builders.pods import build_pod
from grpojob_operator.builders.scheduling import is_claim_shared
from grpojob_operator.controller.attempt import ObservedState
from grpojob_operator.controller.backoff import DEFAULT_BACKOFF_SECONDS
from grpojob_operator.controller.claims import (
    EXPANSION_FAILED,
    INSUFFICIENT_STORAGE,
    format_expansion_error,
    is_claim_bound,
)
from grpojob_operator.controller.launch import FAILED_CREATE
from grpojob_operator.controller.planner import Plan, compute_plan
from grpojob_operator.controller.progress import get_startup_stage
from grpojob_operator.controller.spec_edits import find_applied_job, find_edit_error
from grpojob_operator.controller.status_builder import StatusBuilder
from grpojob_operator.kube.client import CreateRejectedError, KubeClient, StatusConflictError
from grpojob_operator.kube.job import Job, KubeObject
from grpojob_operator.kube.pod import Pod

logger = logging.getLogger(__name__)
_POLL_INTERVAL_SECONDS = 3.0
_CREATE_RETRY_SECONDS = 10.0
_BINDING_POLL_INTERVAL_SECONDS = 0.5
_BINDING_TIMEOUT_SECONDS = 20
_MAX_EVENT_QUERIES = 4  # Pods whose Events one reconcile lists.
_MAX_REMOVED_PODS = 1024


class Reconciler:
    """Reconciles jobs. A reconcile is idempotent, and different jobs can be reconciled concurrently."""

    def __init__(self, client: KubeClient, default_image: str, backoff_seconds: int = DEFAULT_BACKOFF_SECONDS) -> None:
        self._client = client
        self._default_image = default_image
        self._backoff_seconds = backoff_seconds
        self._removed_pods: deque[Pod] = deque(maxlen=_MAX_REMOVED_PODS)

    def record_pod_event(self, pod: Pod) -> None:
        """Retain an evicted pod or a deleted head, because it may be removed before a reconcile lists the pods."""
        was_evicted = not pod.is_active and pod.disruption_reason
        has_final_report = pod.is_head and pod.is_deleting and pod.exit_code is not None
        if was_evicted or has_final_report:
            self._removed_pods.append(pod)

    def reconcile_job(self, namespace: str, name: str) -> float | None:
        """Reconcile one job. Return the seconds until its next reconcile, or None to wait for a watch event."""
        now = datetime.now(UTC).replace(microsecond=0)
        job = self._client.get_job(namespace, name)
        if job is None or "deletionTimestamp" in job.body["metadata"]:
            return None  # The garbage collector deletes the objects that the job owns.

        observed, plan = self._observe_and_plan(job, now, consistent_read=False)
        if _needs_consistent_read(job, plan):
            observed, plan = self._observe_and_plan(job, now, consistent_read=True)
        try:
            job = self._write_status(job, plan.status_builder)
            self._stop_pods(job, plan, observed.pods)
            if plan.claim_size:
                job = self._expand_claim(job, plan.claim_size, observed.storage_request, now)
            if not self._create_objects(job, plan.objects_to_create, now):
                return _CREATE_RETRY_SECONDS
        except StatusConflictError:
            return 0.0
        if plan.is_job_expired:
            self._client.delete_job(job)
        return _get_requeue_delay(observed, plan)

    def _observe_and_plan(self, job: Job, now: datetime, *, consistent_read: bool) -> tuple[ObservedState, Plan]:
        pods = self._client.list_pods(job, consistent_read=consistent_read)
        effective_job, edit_error = self._validate_edit(job, pods)
        observed = self._observe_state(effective_job, pods, now, edit_error)
        return observed, compute_plan(effective_job, observed, self._default_image, now, self._backoff_seconds)

    def _validate_edit(self, job: Job, pods: list[Pod]) -> tuple[Job, str | None]:
        """Return the job to plan for and the error of its pending edit. After an error, it has the previous spec."""
        needs_validation = job.is_supported and job.has_pending_edit and not job.spec.suspend
        if needs_validation and (applied_job := find_applied_job(job, pods)):
            edit_error = find_edit_error(job, applied_job, self._client, self._default_image)
            return applied_job if edit_error else job, edit_error
        return job, None

    def _observe_state(self, job: Job, pods: list[Pod], now: datetime, edit_error: str | None) -> ObservedState:
        head = next(filter(_is_running_head, pods), None)
        report = self._client.fetch_report(head) if head else HeadReport()
        creating_pods = [pod for pod in pods if pod.is_being_created][:_MAX_EVENT_QUERIES]
        storage = job.body["spec"].get("storage", {})  # Not `job.spec`, which raises for an unsupported spec.
        may_expand = "claimName" not in storage and ("size" in storage or report.storage_request)
        status = job.status
        is_launching = job.is_supported and not (job.spec.suspend or status.phase.is_terminal or status.launched)
        may_create_head = is_launching or (job.is_supported and any(pod.insufficient_resources_since for pod in pods))
        head_claims = self._get_head_claims(job) if may_create_head else {}
        return ObservedState(
            pods=pods,
            removed_pods=[pod for pod in self._removed_pods.copy() if pod.job_uid == job.uid],
            pod_events={pod.name: self._client.list_pod_events(job, pod) for pod in creating_pods},
            progress=report.progress,
            startup_stage=get_startup_stage(status, report),
            storage_request=report.storage_request,
            created_claim=self._client.get_claim(job, job.resource_name) if may_expand else None,
            head_claims=head_claims,
            unshared_claim_names=self._find_unshared_claims(job, pods),
            is_claim_binding=is_launching and self._is_claim_binding(job, head_claims.get(job.claim_name), now),
            edit_error=edit_error,
        )

    def _get_head_claims(self, job: Job) -> dict[str, KubeObject]:
        head = Pod(build_pod(job, job.status.attempt, self._default_image, topology.get_head_pod(job.spec)))
        return {name: claim for name in head.claim_names if (claim := self._client.get_claim(job, name))}

    def _find_unshared_claims(self, job: Job, pods: list[Pod]) -> list[str]:
        """Return the single-node claims that a pending pod needs, and that pods on several nodes reference."""
        nodes_by_claim = defaultdict(set)
        for pod in pods:
            if pod.node_name and pod.is_active:
                for name in pod.claim_names:
                    nodes_by_claim[name].add(pod.node_name)
        pending_claim_names = {name for pod in pods if pod.phase == "Pending" for name in pod.claim_names}
        return [
            name
            for name in sorted(pending_claim_names)
            if len(nodes_by_claim[name]) > 1
            and (claim := self._client.get_claim(job, name))
            and not is_claim_shared(claim)
        ]

    def _is_claim_binding(self, job: Job, claim: KubeObject | None, now: datetime) -> bool:
        """Return whether the operator's claim is expected to be bound soon, without a pod that uses it."""
        if job.spec.storage.claim_name:
            return False
        if claim is None:
            return True
        age = now - datetime.fromisoformat(claim["metadata"]["creationTimestamp"])
        if is_claim_bound(claim) or age.total_seconds() > _BINDING_TIMEOUT_SECONDS:
            return False
        return not self._client.is_waiting_for_consumer(job, claim)

    def _write_status(self, job: Job, builder: StatusBuilder) -> Job:
        """Write the status if it has changed, create the Events for the change, and return the stored job."""
        if builder.status == job.status:
            return job
        stored_job = self._client.write_status(job, builder.status)
        for event in builder.build_events():
            logger.info("%s/%s: %s: %s", job.namespace, job.name, event["reason"], event["message"])
            self._client.create_object(event)
        return stored_job

    def _stop_pods(self, job: Job, plan: Plan, pods: list[Pod]) -> None:
        for pod in plan.pods_to_delete + plan.pods_to_force_delete:
            self._client.delete_pod(job, pod, force=pod in plan.pods_to_force_delete)
        for pod in pods:
            if pod.has_leftover_sidecars:
                self._client.stop_sidecars(pod)

    def _expand_claim(self, job: Job, size: str, request: StorageRequest | None, now: datetime) -> Job:
        """Expand the job's claim and return the stored job. A rejection fails it only if its head is blocked."""
        try:
            self._client.expand_created_claim(job, size)
        except CreateRejectedError as error:
            builder = StatusBuilder(job, now)
            if request and request.blocking and job.status.phase is Phase.RUNNING:
                builder.finish_job(Phase.FAILED, INSUFFICIENT_STORAGE, format_expansion_error(request, str(error)))
            else:
                builder.set_warning(EXPANSION_FAILED, str(error))
            return self._write_status(job, builder)
        logger.info("%s/%s: expanding the claim %s to %s", job.namespace, job.name, job.resource_name, size)
        return job

    def _create_objects(self, job: Job, objects: list[KubeObject], now: datetime) -> bool:
        """Create `objects` in order. At the first rejection, write it to the status and return False."""
        try:
            for body in objects:
                self._client.create_object(body)
        except CreateRejectedError as error:
            builder = StatusBuilder(job, now)
            if job.status.phase is Phase.RUNNING:
                builder.set_phase(Phase.RUNNING, FAILED_CREATE, str(error))
            else:
                builder.set_waiting(FAILED_CREATE, str(error))
            self._write_status(job, builder)
            return False
        return True


def _is_running_head(pod: Pod) -> bool:
    return pod.is_head and pod.phase == "Running" and not pod.has_terminated


def _needs_consistent_read(job: Job, plan: Plan) -> bool:
    """Return whether `plan` would be harmful if it was computed from a stale list of pods."""
    current_status = job.status
    next_status = plan.status_builder.status
    ends_attempt = next_status.attempt != current_status.attempt
    changes_completion = next_status.phase.is_terminal != current_status.phase.is_terminal
    replaces_pods = bool(plan.objects_to_create) and (current_status.launched or current_status.attempt > 1)
    return ends_attempt or changes_completion or replaces_pods


def _get_requeue_delay(observed: ObservedState, plan: Plan) -> float | None:
    if observed.is_claim_binding and plan.objects_to_create:
        return _BINDING_POLL_INTERVAL_SECONDS
    delay_seconds = plan.status_builder.seconds_until_deadline
    # No watch reports the head's progress or the kubelet's Events.
    if any(pod.is_being_created or _is_running_head(pod) for pod in observed.pods):
        delay_seconds = min(delay_seconds, _POLL_INTERVAL_SECONDS)
    return None if math.isinf(delay_seconds) else delay_seconds
