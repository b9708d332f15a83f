"""Fails a job whose steps complete without training anything."""

from collections import Counter
from collections.abc import Iterable

from grpojob.errors import JobError
from grpojob.types import Episode, Record
from grpojob_api.constants import MAX_FAILED_STEPS
from grpojob_api.enums import StopReason


class StepHealth:
    """Counts consecutive failed steps: those that are mostly unscored, and those without a finite gradient.

    The counts start from the stored records, so a restart does not reset them.
    """

    def __init__(self, updates_per_batch: int, step_records: Iterable[Record]) -> None:
        self._updates_per_batch = updates_per_batch
        self._unscored_step_count = 0
        self._non_finite_step_count = 0
        self._has_updated = False
        self._has_any_reward = False
        for record in step_records:
            self._count_step(record)

    def check_step(self, record: Record, episodes: list[Episode]) -> None:
        """Count the step that has just finished, and raise `JobError` if a count reaches `MAX_FAILED_STEPS`."""
        self._count_step(record)
        if self._unscored_step_count >= MAX_FAILED_STEPS:
            causes = Counter(_get_unscored_cause(episode) for episode in episodes if episode.reward is None)
            ((cause, count),) = causes.most_common(1)
            details = f"in the last step, {count} of {len(episodes)} for this reason: {cause}"
            raise JobError(f"{self._format_unscored_message()}; {details}")
        if record["skipped_updates"] and self._non_finite_step_count >= MAX_FAILED_STEPS:
            raise JobError(self._format_non_finite_message())

    def check_before_export(self) -> None:
        """Raise `JobError` if the run ended on a failure, so that a rerun cannot report it as a success."""
        remedy = "To continue after the fix, raise trainer.steps"
        if self._unscored_step_count >= MAX_FAILED_STEPS:
            raise JobError(f"{self._format_unscored_message()}; the rollout files have the errors. {remedy}")
        if self._unscored_step_count and not self._has_any_reward:
            raise JobError(
                "no episode of this run had a reward, so nothing was trained. A handler that returns None skips its "
                f"episode; the rollout files have each judger's outcome. {remedy}"
            )
        if self._non_finite_step_count >= (MAX_FAILED_STEPS if self._has_updated else 1):
            raise JobError(f"{self._format_non_finite_message()}. {remedy}")

    def _count_step(self, record: Record) -> None:
        episode_count = record.get("episodes", 0)
        failure_count = sum(
            count for reason, count in record["stop_reasons"].items() if StopReason(reason).is_infrastructure_failure
        )
        has_reward = record.get("unscored") != episode_count
        self._has_any_reward |= has_reward
        is_unscored = not has_reward or 2 * failure_count > episode_count
        self._unscored_step_count = self._unscored_step_count + 1 if is_unscored else 0
        if record.get("skipped_updates", 0) >= self._updates_per_batch:
            self._non_finite_step_count += 1
        elif record.get("trained_tokens"):  # a step without advantages has no gradient, and leaves the count unchanged
            self._non_finite_step_count = 0
            self._has_updated = True

    def _format_unscored_message(self) -> str:
        return f"for {self._unscored_step_count} steps, most episodes have had no reward"

    def _format_non_finite_message(self) -> str:
        return (
            f"the gradient was not finite (NaN or infinity) in {self._non_finite_step_count} consecutive step(s), so "
            "every update was skipped. Check the scale of the rewards and of algorithm.klCoef and "
            "algorithm.entropyCoef, lower trainer.learningRate, or set model.dtype to float32"
        )


def _get_unscored_cause(episode: Episode) -> str:
    if episode.stop_reason.is_infrastructure_failure:
        return episode.error or "the completion exceeded rollout.timeoutSeconds"
    errors = (judgement.error for judgement in episode.judgements.values() if judgement.error)
    return next(errors, "every judger skipped it")
