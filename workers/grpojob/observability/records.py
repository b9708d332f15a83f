"""Builds the records of metrics.jsonl, eval.jsonl and the rollout files. Their keys are a public format."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable
from statistics import fmean

import numpy as np

from grpojob.types import Episode, Judgement, Record, count_sampled_tokens
from grpojob.utils.numerics import compute_mean
from grpojob.utils.redaction import redact_secrets
from grpojob_api.spec.evaluation import EvaluationSpec


def summarize_training_step(episodes: list[Episode], step: int, reward_floor: float = 0.0) -> Record:
    """Return the statistics of a step's episodes.

    An episode that every judger skipped is excluded from the means. A failed episode counts as the minimum of
    `reward_floor` and the step's rewards, so that no failure raises a mean.
    """
    reward_floor = _lower_reward_floor(episodes, reward_floor)
    rewards_by_stop_reason: dict[str, list[float]] = defaultdict(list)
    failed_count = 0
    for episode in episodes:
        if episode.reward is not None:
            rewards_by_stop_reason[episode.stop_reason.value].append(episode.reward)
        elif episode.stop_reason.is_infrastructure_failure:
            failed_count += 1
        elif any(judgement.outcome.is_failure for judgement in episode.judgements.values()):
            failed_count += 1
            rewards_by_stop_reason[episode.stop_reason.value].append(reward_floor)

    spans = [span for episode in episodes for segment in episode.segments for span in segment.spans]
    span_staleness = [step - 1 - span.version for span in spans]
    span_lengths = [len(span.logprobs) for span in spans]
    group_count = len({episode.group for episode in episodes})
    nonzero_advantage_group_count = len({episode.group for episode in episodes if episode.advantage})
    return _summarize_episodes(episodes, failed_count, reward_floor) | {
        "reward_by_stop_reason": {reason: compute_mean(rewards) for reason, rewards in rewards_by_stop_reason.items()},
        "no_signal_fraction": 1 - nonzero_advantage_group_count / group_count,
        # The mean negative logprob of the sampled tokens is an unbiased estimate that needs no extra computation.
        "entropy": -float(np.concatenate([span.logprobs for span in spans]).mean()) if spans else None,
        "staleness_max": max(span_staleness, default=0),
        "staleness_mean": fmean(span_staleness, span_lengths) if spans else 0.0,
    }


def summarize_evaluation(
    episodes: list[Episode], row_count: int, evaluation: EvaluationSpec, reward_floor: float = 0.0
) -> Record:
    """Return the statistics of an evaluation on `row_count` rows, with pass@k if each row has several samples.

    Every sample without a reward counts as the lowest reward, including those of prompts dropped as overlong.
    """
    sample_count = evaluation.samples
    failed_count = row_count * sample_count - sum(episode.reward is not None for episode in episodes)
    summary = _summarize_episodes(episodes, failed_count, _lower_reward_floor(episodes, reward_floor))
    dropped_count = row_count - len(episodes) // sample_count
    summary["unscored"] += dropped_count * sample_count
    summary["dropped_prompts"] = dropped_count
    if sample_count > 1:
        pass_counts = Counter(
            episode.group
            for episode in episodes
            if episode.reward is not None and episode.reward >= evaluation.pass_reward
        )
        k_values = sorted({sample_count, *(2**exponent for exponent in range(sample_count.bit_length()))})
        summary["pass_at"] = {
            k: sum(estimate_pass_at_k(k, pass_count, sample_count) for pass_count in pass_counts.values()) / row_count
            for k in k_values
        }
    return summary


def estimate_pass_at_k(k: int, pass_count: int, sample_count: int) -> float:
    """Return the probability that any of `k` samples, drawn without replacement, passes (Chen et al. 2021)."""
    return 1 - math.comb(sample_count - pass_count, k) / math.comb(sample_count, k)


def build_episode_record(episode: Episode) -> Record:
    """Return the record of `episode` in a rollout file, with secrets redacted from its errors."""
    return {
        "group": episode.group,
        "messages": episode.messages,
        "response": episode.response,
        "reward": episode.reward,
        "advantage": episode.advantage,
        "stop_reason": episode.stop_reason,
        "completion_tokens": count_sampled_tokens(episode.segments),
        "turns": episode.turn_count,
        "forks": episode.fork_count,
        "weight_versions": sorted({span.version for segment in episode.segments for span in segment.spans}),
        "judgers": build_judgement_records(episode.judgements),
    } | _omit_empty(
        reasoning=episode.reasoning,
        raw_response=episode.raw_response != episode.response and episode.raw_response,
        error=episode.error and redact_secrets(episode.error),
    )


def build_judgement_records(judgements: dict[str, Judgement]) -> Record:
    """Return each judger's outcome, score, error and extras, sorted by the judger's name."""
    return {
        name: {"outcome": judgement.outcome, "score": judgement.score}
        | _omit_empty(
            error=judgement.error and redact_secrets(judgement.error),
            caused_by_response=judgement.is_caused_by_response,
            extras=judgement.extras,
        )
        for name, judgement in sorted(judgements.items())
    }


def replace_non_finite(record: Record) -> Record:
    """Return `record` with None for each top-level NaN or infinity, which JSON cannot represent."""
    return {
        key: None if isinstance(value, float) and not math.isfinite(value) else value for key, value in record.items()
    }


def _lower_reward_floor(episodes: list[Episode], reward_floor: float) -> float:
    return min([reward_floor, *(episode.reward for episode in episodes if episode.reward is not None)])


def _summarize_episodes(episodes: list[Episode], failed_count: int, reward_floor: float) -> Record:
    """Return the fields that the records of steps and of evaluations share."""
    rewards = [episode.reward for episode in episodes if episode.reward is not None]
    return {
        "reward_mean": compute_mean(rewards + [reward_floor] * failed_count) if rewards else None,
        "scored_reward_mean": compute_mean(rewards) if rewards else None,
        "reward_floor": reward_floor,
        "episodes": len(episodes),
        "unscored": len(episodes) - len(rewards),
        "failed": failed_count,
        "completion_tokens": sum(count_sampled_tokens(episode.segments) for episode in episodes),
        "stop_reasons": dict(Counter(episode.stop_reason.value for episode in episodes).most_common()),
        "turns": sum(episode.turn_count for episode in episodes),
        "forks": sum(episode.fork_count for episode in episodes),
        "judgers": _summarize_judgers(episodes, reward_floor),
    } | _omit_empty(error=_find_most_common_error(episode.error for episode in episodes))


def _summarize_judgers(episodes: list[Episode], reward_floor: float) -> Record:
    judgements_by_judger: dict[str, list[Judgement]] = defaultdict(list)
    for episode in episodes:
        for name, judgement in episode.judgements.items():
            judgements_by_judger[name].append(judgement)
    return {name: _summarize_judger(judgements_by_judger[name], reward_floor) for name in sorted(judgements_by_judger)}


def _summarize_judger(judgements: list[Judgement], reward_floor: float) -> Record:
    """Return the outcome counts, and the means of the score and of each numeric extra."""
    values_by_key: dict[str, list[float]] = defaultdict(list)
    for judgement in judgements:
        for key, value in (judgement.extras | {"score": judgement.score}).items():
            if isinstance(value, float) or (isinstance(value, int) and value.bit_length() < 64):
                values_by_key[key].append(value)
    failures = [judgement for judgement in judgements if judgement.outcome.is_failure]
    if scores := values_by_key.get("score"):
        scores += [min(reward_floor, *scores)] * sum(failure.score is None for failure in failures)
    return {
        "outcomes": dict(Counter(judgement.outcome.value for judgement in judgements)),
        "means": {key: compute_mean(values) for key, values in values_by_key.items()},
    } | _omit_empty(
        error=_find_most_common_error(failure.error for failure in failures),
        caused_by_response=sum(failure.is_caused_by_response for failure in failures),
    )


def _find_most_common_error(errors: Iterable[str | None]) -> str | None:
    counts = Counter(filter(None, errors))
    return redact_secrets(counts.most_common(1)[0][0]) if counts else None


def _omit_empty(**fields: object) -> Record:
    return {key: value for key, value in fields.items() if value}
