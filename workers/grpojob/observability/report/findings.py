"""The report's findings: diagnoses of a run, each with a remedy."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import pairwise
from statistics import fmean
from typing import Literal, NamedTuple

from grpojob.observability.report.reader import (
    Attempt,
    EvaluationRecord,
    RunReader,
    StepRecord,
    SummaryRecord,
    compute_wall_time_by_phase,
)
from grpojob.observability.timeline import AttemptOutcome
from grpojob.utils.numerics import compute_mean
from grpojob_api.enums import Outcome, StopReason

_MIN_RECENT_STEP_COUNT = 5
_MIN_FAILURE_SHARE = 0.01
_MAX_LISTED_LINES = 5
_MIN_STOP_REASON_SHARE = 0.05
_MIN_ZERO_ADVANTAGE_FRACTION = 0.5
_MAX_LOGPROB_MISMATCH = 0.05
_MAX_EVALUATION_FAILURE_SHARE = 0.05

# The values are a predicate for the finding's text, and the remedy.
_JUDGER_FAILURES = {
    Outcome.ERROR: ("failed on", "Reproduce it with grpojob judge."),
    Outcome.TIMEOUT: ("timed out on", "Increase judgers[].timeoutSeconds, unless those responses never terminate."),
}
_INFRASTRUCTURE_FAILURES = {
    StopReason.ERROR: ("ended in an error", "See run.log."),
    StopReason.ABORTED: ("were aborted by the engine", "See run.log."),
    StopReason.TIMEOUT: ("timed out in the engine", "See run.log, and rollout.timeoutSeconds if it is set."),
}
_UNFINISHED_EPISODES = {
    StopReason.LENGTH: (
        "reached the token limit",
        "Increase rollout.sampling.maxNewTokens, or prompt for shorter completions.",
    ),
    StopReason.CONTEXT_LENGTH: (
        "filled the context window",
        "Increase rollout.maxContextTokens, or decrease rollout.agent.maxObservationTokens.",
    ),
    StopReason.REPETITION: (
        "were stopped for repetition",
        "Decrease trainer.learningRate, or set rollout.sampling.repetitionPenalty to 1.05.",
    ),
    StopReason.TEXT_ONLY: (
        "ended with a turn that had no tool call",
        "Add an example call to the prompt, or set rollout.agent.continueIfNotToolCall.",
    ),
    StopReason.MAX_TURNS: ("reached the turn limit", "Increase rollout.agent.maxSteps, or check for failing tools."),
    StopReason.MAX_TIME: ("reached the time limit", "Increase rollout.agent.maxTimeSeconds, or speed up the tools."),
}

_PHASE_ADVICE = {
    "rollout": "Increase rollout.replicas, or set algorithm.maxStaleness.",
    "train": "Add GPUs to trainer.resources.limits, or increase trainer.microBatchTokens.",
    "weight_sync": "Increase trainer.promptsPerStep, or set trainer.lora.",
    "eval": "Increase evaluation.everySteps.",
    "checkpoint": "Increase checkpoint.everySteps.",
}


class Finding(NamedTuple):
    """One diagnosis. `advice` is its remedy, or a detail."""

    text: str
    advice: str = ""
    severity: Literal["error", "warning", "info"] = "warning"


def generate_findings(run: RunReader) -> Iterator[Finding]:
    """Yield the findings in display order: causes before their symptoms."""
    steps = run.steps
    evaluations = run.get_comparable_evaluations()
    recent_steps = steps[-max(len(steps) // 5, _MIN_RECENT_STEP_COUNT) :]
    yield from _find_attempt_failures(run.attempts, last_step=steps[-1]["step"] if steps else 0)
    yield from _find_episode_failures(steps, "training")
    yield from _find_episode_failures(evaluations, "evaluation")
    yield from _find_trainer_faults(steps, recent_steps)
    yield from _find_invalid_lines(run.invalid_lines)
    if not steps:
        yield Finding("No step has finished.", severity="info")
        return
    yield from _find_unfinished_episodes(recent_steps)
    yield from _find_zero_advantages(steps, recent_steps)
    yield from _find_evaluation_trend(evaluations)
    yield from _find_training_trend(steps)
    yield from _find_slowest_phase(steps, compute_wall_time_by_phase(run.attempts))


def _find_attempt_failures(attempts: list[Attempt], last_step: int) -> Iterator[Finding]:
    if not attempts:
        return
    *earlier_attempts, last_attempt = attempts
    position = f"after step {last_step}" if last_step else "before its first step ended"
    if last_attempt.outcome == AttemptOutcome.FAILED:
        yield Finding(f"The run failed {position}: {last_attempt.error}", "See run.log.", "error")
    elif last_attempt.outcome == AttemptOutcome.STOPPED:
        yield Finding(f"The run was stopped {position}.", "Rerun the command to resume.")
    elif last_attempt.outcome is None:
        yield Finding(f"The run has not ended: it is in progress, or was killed {position}.")
    errors = [
        attempt.error or "killed" for attempt in earlier_attempts if attempt.outcome in (AttemptOutcome.FAILED, None)
    ]
    if errors:
        yield Finding(f"Earlier attempts that failed: {len(errors)}.", f"The last error: {errors[-1]}", "info")


def _find_invalid_lines(invalid_lines: dict[str, list[int]]) -> Iterator[Finding]:
    for name, line_numbers in invalid_lines.items():
        listed = ", ".join(map(str, line_numbers[:_MAX_LISTED_LINES]))
        remainder = len(line_numbers) - _MAX_LISTED_LINES
        suffix = f" and {remainder} more" if remainder > 0 else ""
        yield Finding(f"{name} has invalid lines, which this report omits: {listed}{suffix}.")


def _find_episode_failures(records: Sequence[SummaryRecord], split: str) -> Iterator[Finding]:
    """Report each kind of failure that affected at least 1% of the episodes between its first and last steps."""
    noun = f"{split} episodes"
    for name in sorted({name for record in records for name in record["judgers"]}):
        summaries = [(record["step"], record["judgers"][name]) for record in records if name in record["judgers"]]
        errors = [summary["error"] for _, summary in summaries if "error" in summary]
        for outcome, (predicate, advice) in _JUDGER_FAILURES.items():
            counts = [(step, summary["outcomes"]) for step, summary in summaries]
            if failure := _count_failures(counts, outcome, noun):
                share, step_range = failure
                yield Finding(
                    f"The judger {name} {predicate} {share} {step_range}.", _append_last_error(advice, errors), "error"
                )
    errors = [record["error"] for record in records if "error" in record]
    for reason, (predicate, advice) in _INFRASTRUCTURE_FAILURES.items():
        if failure := _count_failures([(record["step"], record["stop_reasons"]) for record in records], reason, noun):
            share, step_range = failure
            yield Finding(f"{share} {predicate} {step_range}.", _append_last_error(advice, errors), "error")


def _count_failures(counts: list[tuple[int, dict[str, int]]], key: str, noun: str) -> tuple[str, str] | None:
    """Return the share of `key` in `counts` and the range of steps that have it, as text; None if it is negligible."""
    steps = [step for step, count in counts if key in count]
    counts_in_range = [count for step, count in counts if steps and steps[0] <= step <= steps[-1]]
    failure_count = sum(count.get(key, 0) for count in counts_in_range)
    total_count = sum(sum(count.values()) for count in counts_in_range)
    if not steps or failure_count < _MIN_FAILURE_SHARE * total_count:
        return None
    return _format_share(failure_count, total_count, noun), _format_step_range(steps)


def _append_last_error(advice: str, errors: list[str]) -> str:
    return f"{advice} The last error: {errors[-1]}" if errors else advice


def _find_unfinished_episodes(recent_steps: list[StepRecord]) -> Iterator[Finding]:
    reasons = _sum_counts(record["stop_reasons"] for record in recent_steps)
    step_range = _format_step_range([record["step"] for record in recent_steps])
    min_count = _MIN_STOP_REASON_SHARE * reasons.total()
    unfinished = Counter({reason: count for reason, count in reasons.items() if reason in _UNFINISHED_EPISODES})
    has_done_tools = StopReason.TEXT_ONLY in reasons or StopReason.DONE_TOOL in reasons
    if has_done_tools and unfinished.total() >= min_count:
        share = _format_share(unfinished.total(), reasons.total())
        breakdown = ", ".join(f"{count:,} {reason}" for reason, count in unfinished.most_common())
        yield Finding(f"{share} never submitted an answer {step_range}: {breakdown}.")
    for reason, count in unfinished.most_common():
        if count >= min_count:
            predicate, advice = _UNFINISHED_EPISODES[StopReason(reason)]
            yield Finding(f"{_format_share(count, reasons.total())} {predicate} ({reason}) {step_range}.", advice)
    if dropped_count := sum(record["dropped_prompts"] for record in recent_steps):
        yield Finding(
            f"{dropped_count:,} overlong prompts were dropped {step_range}.", "Increase data.maxPromptTokens."
        )


def _find_zero_advantages(steps: list[StepRecord], recent_steps: list[StepRecord]) -> Iterator[Finding]:
    """Report zero advantages, and attribute them to the judgers or prompts only if most episodes finished."""
    episode_count = sum(record["episodes"] for record in recent_steps)
    unscored_count = sum(record["unscored"] for record in recent_steps)
    reasons = _sum_counts(record["stop_reasons"] for record in recent_steps)
    step_range = _format_step_range([record["step"] for record in recent_steps])
    if 2 * unscored_count >= episode_count:
        advice = "They failed, or every judger skipped them."
        yield Finding(f"{_format_share(unscored_count, episode_count)} had no reward {step_range}.", advice)
        return
    is_mostly_unfinished = 2 * sum(reasons[reason] for reason in _UNFINISHED_EPISODES) >= episode_count
    if not any(record["reward_mean"] for record in steps):
        advice = "Test the judgers on known answers with grpojob judge."
        yield Finding("The mean reward was 0 at every step.", _select_advice(advice, is_mostly_unfinished))
    elif (fraction := fmean(record["no_signal_fraction"] for record in recent_steps)) >= _MIN_ZERO_ADVANTAGE_FRACTION:
        advice = "The prompts are too hard or too easy. Increase rollout.groupSize, or set algorithm.maxRefills."
        text = f"{fraction:.0%} of groups had equal rewards {step_range}, so their advantages were zero."
        yield Finding(text, _select_advice(advice, is_mostly_unfinished))


def _select_advice(advice: str, is_mostly_unfinished: bool) -> str:
    return "Most episodes did not finish; fix that first." if is_mostly_unfinished else advice


def is_evaluation_reliable(record: EvaluationRecord) -> bool:
    """Return whether the mean reward measures the model, as opposed to failures of a judger or an engine."""
    failure_counts = [
        sum(summary["outcomes"].get(outcome, 0) for outcome in Outcome if outcome.is_failure)
        for summary in record["judgers"].values()
    ]
    infrastructure_failure_count = sum(
        record["stop_reasons"].get(reason, 0) for reason in StopReason if reason.is_infrastructure_failure
    )
    failure_count = infrastructure_failure_count + max(failure_counts, default=0)
    return record["reward_mean"] is not None and failure_count <= _MAX_EVALUATION_FAILURE_SHARE * record["episodes"]


def _find_evaluation_trend(evaluations: list[EvaluationRecord]) -> Iterator[Finding]:
    if evaluations and (changed := evaluations[0].get("changed")):
        text = f"The evaluation's inputs changed: {', '.join(changed)}."
        yield Finding(text, "Earlier evaluations are not comparable, and are excluded.", "info")
    reliable = list(filter(is_evaluation_reliable, evaluations))
    if len(reliable) > 1:
        first, *_, last = reliable
        start = first["reward_mean"] or 0.0
        end = last["reward_mean"] or 0.0
        text = f"Evaluation reward went from {start:.3g} at step {first['step']} to {end:.3g} at step {last['step']}."
        note = "Evaluations with many failures are excluded." if len(reliable) < len(evaluations) else ""
        yield Finding(text, note, "info" if end > start else "warning")
    if evaluations and (dropped_count := evaluations[-1]["dropped_prompts"]):
        yield Finding(
            f"{dropped_count:,} evaluation prompts are overlong, and count as failures.",
            "Increase data.maxPromptTokens.",
        )


def _find_training_trend(steps: list[StepRecord]) -> Iterator[Finding]:
    """Report the reward trend since the last change of the judgers, which may have changed the reward's scale."""
    start_index = 0
    for index, (previous, record) in enumerate(pairwise(steps), start=1):
        if previous["rewards_digest"] != record["rewards_digest"]:
            start_index = index
            yield Finding(f"The judgers or their code changed at step {record['step']}.", severity="info")
    rewards = [record["reward_mean"] for record in steps[start_index:] if record["reward_mean"] is not None]
    if any(rewards) and (quarter_length := len(rewards) // 4):
        start = compute_mean(rewards[:quarter_length])
        end = compute_mean(rewards[-quarter_length:])
        period = "the steps since that change" if start_index else "the steps"
        text = f"Training reward went from {start:.3g} in the first quarter of {period} to {end:.3g} in the last."
        yield Finding(text, severity="info" if end > start else "warning")


def _find_trainer_faults(steps: list[StepRecord], recent_steps: list[StepRecord]) -> Iterator[Finding]:
    if skipped_count := sum(record["skipped_updates"] for record in steps):
        text = f"{skipped_count:,} updates were skipped because the gradient was not finite."
        yield Finding(text, "Decrease trainer.learningRate.", "error")
    mismatch = max((record["logprob_mismatch_mean"] or 0 for record in recent_steps), default=0)
    if mismatch > _MAX_LOGPROB_MISMATCH:
        text = f"The engine's and the trainer's logprobs differ by up to {mismatch:.2f} nats per token."
        yield Finding(text, "Check rollout.engineArgs.")


def _find_slowest_phase(steps: list[StepRecord], wall_time_by_phase: dict[str, float]) -> Iterator[Finding]:
    """Report the longest phase that a setting can shorten. Without a timeline, only the steps' phases count."""
    step_phases = _sum_counts(record["phase_seconds"] for record in steps)
    seconds = wall_time_by_phase or dict(step_phases)
    if total_seconds := sum(seconds.values()):
        phase = max(_PHASE_ADVICE, key=lambda name: seconds.get(name, 0))
        share = f"The {phase} phase took {seconds.get(phase, 0) / total_seconds:.0%} of the time."
        yield Finding(f"A step takes {step_phases.total() / len(steps):.3g} s. {share}", _PHASE_ADVICE[phase], "info")


def _sum_counts(counts: Iterable[Mapping[str, float]]) -> Counter[str]:
    total = Counter[str]()
    for count in counts:
        total.update(count)
    return total


def _format_share(count: int, total: int, noun: str = "episodes") -> str:
    return f"{count:,} of {total:,} {noun}"


def _format_step_range(steps: list[int]) -> str:
    return f"at step {steps[0]}" if len(steps) == 1 else f"from step {steps[0]} to step {steps[-1]}"
