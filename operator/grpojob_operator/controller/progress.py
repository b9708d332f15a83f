"""Copy the head's reports into the status, and detect steps that a stopped head did not save. No I/O."""

import signal

from grpojob_api.status import STARTUP_REASONS, HeadReport, Phase, StartupStage, Status
from grpojob_operator.controller.attempt import ObservedState
from grpojob_operator.controller.status_builder import SUSPENDING, StatusBuilder
from grpojob_operator.kube.job import Job
from grpojob_operator.kube.pod import Pod

CHECKPOINT_NOT_SAVED = "CheckpointNotSaved"
_KILLED_EXIT_CODE = 128 + signal.SIGKILL


def get_startup_stage(status: Status, report: HeadReport) -> StartupStage | None:
    """Return the start-up stage of a running head, or None if it is training.

    The report has no stage if the head did not respond or is of the first release. The status then supplies it.
    """
    if report.progress or report.startup_stage:
        return report.startup_stage
    if status.reason in STARTUP_REASONS:
        return StartupStage(reason=status.reason, message=status.message)
    if status.phase is not Phase.RUNNING:
        return StartupStage(reason="Initializing", message="the head is loading the job")
    return None


def record_progress(job: Job, observed: ObservedState, builder: StatusBuilder) -> None:
    """Copy the latest reported progress to the status, and warn if a deleted head exited with unsaved steps."""
    head = _find_last_head(job, observed)
    if progress := (head and head.termination_report.progress) or observed.progress:
        builder.set_fields(**dict(progress))
    # For a suspension, `suspend_job` reports unsaved steps instead.
    was_stopped = head and head.is_deleting and head.exit_code is not None and not job.is_suspend_requested
    if was_stopped and (message := _describe_unsaved_steps(builder.status, head)):
        builder.set_warning(CHECKPOINT_NOT_SAVED, message)
    elif observed.progress:
        builder.clear_warning(CHECKPOINT_NOT_SAVED)


def suspend_job(job: Job, observed: ObservedState, builder: StatusBuilder, *, has_pods: bool) -> None:
    """End the current attempt, and enter the `Suspended` phase once its pods have terminated.

    The `Suspended` condition becomes true only if the last step was saved.
    """
    status = job.status
    if has_pods:
        phase = Phase.PENDING if status.phase.is_terminal else status.phase
        builder.set_phase(phase, SUSPENDING, "saving a checkpoint and terminating the pods")
    elif message := _describe_unsaved_steps(builder.status, _find_last_head(job, observed)):
        builder.set_phase(Phase.SUSPENDED, CHECKPOINT_NOT_SAVED, message, condition_status="False")
    elif status.reason != CHECKPOINT_NOT_SAVED or builder.status.checkpoint_step is not None:
        builder.set_phase(Phase.SUSPENDED, "Suspended")
    if status.launched or any(pod.attempt == status.attempt for pod in observed.pods):
        builder.end_attempt()
    builder.set_fields(pending_since=None, next_attempt_time=None)


def _find_last_head(job: Job, observed: ObservedState) -> Pod | None:
    """Return the most recently created head, if it is known. A deleted head is known only from the watch."""
    min_attempt = job.status.attempt if job.status.launched else job.status.attempt - 1
    heads = [pod for pod in [*observed.removed_pods, *observed.pods] if pod.is_head and pod.attempt >= min_attempt]
    return max(heads, key=lambda pod: (pod.attempt, pod.replacement_index, pod.exit_code is not None), default=None)


def _describe_unsaved_steps(status: Status, head: Pod | None) -> str | None:
    was_killed = head is not None and head.exit_code == _KILLED_EXIT_CODE
    if status.checkpoint_step is None:  # The first release's worker reports no checkpoint step.
        if not (was_killed and status.step):
            return None
        message = f"step {status.step} may not be saved"
    elif status.step > status.checkpoint_step:
        message = (
            f"the job reached step {status.step}, and its last reported checkpoint is step {status.checkpoint_step}"
        )
    else:
        return None
    if was_killed and head and head.is_deleting:
        return f"{message}: the head was killed before it saved a checkpoint; raise terminationGracePeriodSeconds"
    return message
