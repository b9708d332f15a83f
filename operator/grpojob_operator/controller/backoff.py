"""Decide whether and when a job restarts after a failed attempt. No I/O."""

from collections import Counter
from datetime import timedelta

from grpojob_api.constants import MAX_FAILED_STEPS
from grpojob_api.enums import RestartCause
from grpojob_api.status import Phase, Status
from grpojob_operator.controller.status_builder import StatusBuilder
from grpojob_operator.kube.job import Job

BACKOFF_LIMIT_EXCEEDED = "BackoffLimitExceeded"
DEFAULT_BACKOFF_SECONDS = 30
_MAX_BACKOFF_FACTOR = 20
# Steps past the last failure that reset the count. A job whose judger fails on every episode still trains and saves up
# to MAX_FAILED_STEPS steps in each attempt.
_MIN_PROGRESS_STEPS = MAX_FAILED_STEPS + 1


def count_failures(status: Status) -> int:
    """Return the restarts that count toward `backoffLimit`. The first release stored only `restart_causes`."""
    if status.consecutive_failures is not None:
        return status.consecutive_failures
    return sum(count for cause, count in status.restart_causes.items() if cause != RestartCause.EVICTED)


def reset_failures(builder: StatusBuilder) -> None:
    """Reset the failure count and cancel any backoff delay."""
    if count_failures(builder.status):
        builder.set_fields(consecutive_failures=0, last_failure_step=None, next_attempt_time=None)


def reset_failures_on_progress(builder: StatusBuilder) -> None:
    """Reset the failure count if the job has a checkpoint at least `_MIN_PROGRESS_STEPS` past its last failure."""
    last_failure_step = builder.status.last_failure_step
    if last_failure_step is not None and _get_saved_step(builder.status) >= last_failure_step + _MIN_PROGRESS_STEPS:
        reset_failures(builder)


def restart_or_fail(job: Job, builder: StatusBuilder, cause: RestartCause, message: str, backoff_seconds: int) -> None:
    """End the current attempt and schedule the next, or fail the job if `backoffLimit` is exhausted.

    An eviction and the first failure restart immediately. The second failure waits `backoff_seconds`, and each further
    failure doubles the delay, up to `_MAX_BACKOFF_FACTOR` times `backoff_seconds`.
    """
    status = builder.status
    if cause is not RestartCause.EVICTED:
        failure_count = count_failures(status)
        builder.set_fields(last_failure_step=max(_get_saved_step(status), status.last_failure_step or 0))
        if failure_count >= job.spec.backoff_limit:
            builder.finish_job(Phase.FAILED, BACKOFF_LIMIT_EXCEEDED, message)
            return
        delay = timedelta(seconds=backoff_seconds * min(2**failure_count // 2, _MAX_BACKOFF_FACTOR))
        next_attempt_time = builder.now + delay if delay else None
        builder.set_fields(consecutive_failures=failure_count + 1, next_attempt_time=next_attempt_time)
    builder.set_phase(Phase.RESTARTING, cause.value, message)
    builder.end_attempt()
    restart_causes = Counter(status.restart_causes) + Counter([cause.value])
    builder.set_fields(restarts=status.restarts + 1, restart_causes=dict(restart_causes))


def _get_saved_step(status: Status) -> int:
    """Return the checkpoint step, or the last step for the first release's worker, which reports no checkpoints."""
    return status.step if status.checkpoint_step is None else status.checkpoint_step
