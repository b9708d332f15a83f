"""Build a job's next status, and the Events that report the change. No I/O."""

import math
from datetime import datetime
from typing import Any, Literal

from grpojob_api.status import STARTUP_REASONS, Condition, Phase
from grpojob_operator.builders.resources import build_event
from grpojob_operator.kube.job import Job, KubeObject
from grpojob_operator.kube.pod import STARTING

type ConditionStatus = Literal["True", "False"]

SUSPENDING = "Suspending"
MAX_MESSAGE_LENGTH = 1024
# Separates the cause of a restart from the current state in the status message.
_MESSAGE_SEPARATOR = "; now "
# A change to one of these reasons creates a Normal Event. Any other reason creates a Warning.
_NORMAL_REASONS = (STARTING, "Queued", "Running", "SpecChanged", SUSPENDING, "Suspended", "Completed", *STARTUP_REASONS)
_PHASE_CONDITION_TYPES = {Phase.SUCCEEDED: "Complete", Phase.FAILED: "Failed", Phase.SUSPENDED: "Suspended"}


class StatusBuilder:
    """Accumulates the status changes of one reconcile, starting from the job's stored status."""

    def __init__(self, job: Job, now: datetime) -> None:
        self._job = job
        self.now = now
        self.status = job.status
        self.seconds_until_deadline = math.inf
        """The time until the earliest unexpired timeout that was tested. The job must be reconciled again then."""
        self._warning_events: list[KubeObject] = []

    def set_fields(self, **values: Any) -> None:
        """Set status fields by attribute name, without validation."""
        self.status = self.status.model_copy(update=values)

    def has_elapsed(self, start_time: datetime | None, timeout_seconds: float | None) -> bool:
        """Return whether `timeout_seconds` have elapsed since `start_time`; False if either is None.

        An unexpired timeout lowers `seconds_until_deadline`.
        """
        if start_time is None or timeout_seconds is None:
            return False
        remaining_seconds = timeout_seconds - (self.now - start_time).total_seconds()
        if remaining_seconds > 0:
            self.seconds_until_deadline = min(self.seconds_until_deadline, remaining_seconds)
        return remaining_seconds <= 0

    def is_within(self, start_time: datetime | None, timeout_seconds: float) -> bool:
        """Return whether `start_time` is set, and `timeout_seconds` have not elapsed since then."""
        return start_time is not None and not self.has_elapsed(start_time, timeout_seconds)

    def set_phase(
        self, phase: Phase, reason: str, message: str = "", *, condition_status: ConditionStatus = "True"
    ) -> None:
        """Set the phase, the reason and the message, and update the conditions of the previous and the new phase.

        Leaving a suspended, queued or terminal phase resets `start_time`, which restarts `activeDeadlineSeconds`.
        """
        previous_phase = self.status.phase
        was_inactive = previous_phase in (Phase.SUSPENDED, Phase.QUEUED) or previous_phase.is_terminal
        if was_inactive and phase is not previous_phase:
            self.set_fields(start_time=self.now, completion_time=None)
        message = message[:MAX_MESSAGE_LENGTH]
        self.set_fields(phase=phase, reason=reason, message=message)
        for condition_phase, condition_type in _PHASE_CONDITION_TYPES.items():
            if phase is condition_phase:
                self._set_condition(condition_type, condition_status, reason, message)
            elif previous_phase is condition_phase:
                self._set_condition(condition_type, "False", "Resumed", "")

    def set_waiting(self, reason: str, message: str) -> None:
        """Report that the job is waiting for pods. A restarting job keeps its phase, and its cause in the message."""
        if self.status.phase is Phase.RESTARTING:
            restart_message = self.status.message.partition(_MESSAGE_SEPARATOR)[0]
            self.set_phase(Phase.RESTARTING, reason, f"{restart_message}{_MESSAGE_SEPARATOR}{message}")
        else:
            self.set_phase(Phase.PENDING, reason, message)

    def end_attempt(self) -> None:
        """Advance to the next attempt, which makes the current pods obsolete."""
        self.set_fields(attempt=self.status.attempt + 1, launched=False, pending_since=None)

    def finish_job(self, phase: Phase, reason: str, message: str = "") -> None:
        """Enter the terminal `phase` and record the completion time."""
        self.set_phase(phase, reason, message)
        self.set_fields(completion_time=self.now, pending_since=None)

    def set_warning(self, condition_type: str, message: str) -> None:
        """Add a condition for a problem that does not change the phase. A new message also creates an Event."""
        message = message[:MAX_MESSAGE_LENGTH]
        conditions = self.status.conditions
        if not any(condition.type == condition_type and condition.message == message for condition in conditions):
            self._set_condition(condition_type, "True", condition_type, message)
            self._warning_events.append(build_event(self._job, condition_type, message, self.now, is_warning=True))

    def clear_warning(self, condition_type: str) -> None:
        """Remove a condition that `set_warning` added, if it exists."""
        conditions = [condition for condition in self.status.conditions if condition.type != condition_type]
        self.set_fields(conditions=conditions)

    def build_events(self) -> list[KubeObject]:
        """Return one Event if the reason or the restart count has changed, and one for each new warning."""
        status = self.status
        stored_status = self._job.status
        if status.reason == stored_status.reason and status.restarts == stored_status.restarts:
            return list(self._warning_events)
        message = status.message.rpartition(_MESSAGE_SEPARATOR)[2] or f"attempt {status.attempt}, at step {status.step}"
        is_warning = status.reason not in _NORMAL_REASONS
        return [build_event(self._job, status.reason, message, self.now, is_warning=is_warning), *self._warning_events]

    def _set_condition(self, condition_type: str, status: ConditionStatus, reason: str, message: str) -> None:
        conditions = {condition.type: condition for condition in self.status.conditions}
        previous = conditions.get(condition_type)
        conditions[condition_type] = Condition(
            type=condition_type,
            status=status,
            reason=reason,
            message=message,
            observed_generation=self._job.generation,
            last_transition_time=previous.last_transition_time if previous and previous.status == status else self.now,
        )
        self.set_fields(conditions=list(conditions.values()))
