"""Group-relative advantage estimation. No function here modifies an episode."""

import math
from collections import defaultdict
from collections.abc import Sequence

from grpojob.types import Episode
from grpojob_api.enums import StopReason
from grpojob_api.spec.algorithm import AlgorithmSpec

MAX_ADVANTAGE = 1e9
"""Much larger advantages would overflow the float32 gradient norm."""
_STD_EPSILON = 1e-6
# Mathematically equal sums of weighted scores can differ by rounding.
_TIE_TOLERANCE = 1e-9
_PENALTY_MARGIN = 0.25  # as a fraction of the group's reward range
_MAX_REWARD_EXPONENT = 512


def compute_advantages(episodes: Sequence[Episode], algorithm: AlgorithmSpec) -> list[float]:
    """Return each episode's advantage within its group, in order. An episode that is not trainable gets 0."""
    indices_by_group: dict[int, list[int]] = defaultdict(list)
    for index in _find_trainable_indices(episodes, algorithm):
        indices_by_group[episodes[index].group].append(index)
    advantages = [0.0] * len(episodes)
    for indices in indices_by_group.values():
        values = _compute_ranking_values([episodes[index] for index in indices], algorithm)
        for index, advantage in zip(indices, _normalize_group(values, algorithm.advantage), strict=True):
            advantages[index] = advantage
    return advantages


def select_trainable_episodes(episodes: Sequence[Episode], algorithm: AlgorithmSpec) -> list[Episode]:
    """Return the episodes that count toward the baseline and the loss.

    An episode counts if its stop reason is not masked and it has a reward. Without a reward, it counts only if its
    response made a handler fail and another episode of its group has a reward.
    """
    return [episodes[index] for index in _find_trainable_indices(episodes, algorithm)]


def is_penalized_for_repetition(episode: Episode, algorithm: AlgorithmSpec) -> bool:
    """Return whether `episode` stopped for repetition, and no `algorithm.stopReasons` rule overrides the penalty."""
    return episode.stop_reason is StopReason.REPETITION and StopReason.REPETITION not in algorithm.stop_reasons


def _find_trainable_indices(episodes: Sequence[Episode], algorithm: AlgorithmSpec) -> list[int]:
    masked_reasons = {reason for reason, rule in algorithm.stop_reasons.items() if rule.mask}
    unmasked = {index: episode for index, episode in enumerate(episodes) if episode.stop_reason not in masked_reasons}
    scored_groups = {episode.group for episode in unmasked.values() if episode.reward is not None}
    return [
        index
        for index, episode in unmasked.items()
        if episode.reward is not None or (episode.group in scored_groups and _has_caused_failure(episode))
    ]


def _normalize_group(values: list[float], estimator: str) -> list[float]:
    """Return the advantages of one group under `algorithm.advantage`. Tied values give exactly 0."""
    if _is_tied(values):
        return [0.0] * len(values)
    group_size = len(values)
    mean = math.fsum(values) / group_size
    deviations = [value - mean for value in values]
    std = math.hypot(*deviations) / math.sqrt(group_size - 1)
    scale = {"group": 1 / (std + _STD_EPSILON), "mean": 1, "rloo": group_size / (group_size - 1)}[estimator]
    scale = min(scale, MAX_ADVANTAGE / max(map(abs, deviations)))
    return [deviation * scale for deviation in deviations]


def _compute_ranking_values(group: list[Episode], algorithm: AlgorithmSpec) -> list[float]:
    """Return the rewards of `group`, with its penalized episodes moved to the bottom.

    A repeating episode ranks below the lowest reward, so that it gets a negative advantage even in a tied group.
    A response that made a handler fail gets the lowest value. If it has no reward and all other values are tied, it
    ranks below them.
    """
    rewards = {index: episode.reward for index, episode in enumerate(group) if episode.reward is not None}
    # Scaling by a power of two is exact, and keeps sums and differences of rewards near 1e308 finite.
    exponent = min(_MAX_REWARD_EXPONENT - math.frexp(max(map(abs, rewards.values())))[1], 0)
    values = {index: math.ldexp(reward, exponent) for index, reward in rewards.items()}
    min_value = min(values.values())
    value_range = max(values.values()) - min_value
    if _is_tied([*values.values()]):  # use 1, or more if a difference of 1 would be within the tie tolerance
        value_range = max(1, 100 * _TIE_TOLERANCE * abs(min_value))
    margin = _PENALTY_MARGIN * value_range

    for index in rewards:
        if is_penalized_for_repetition(group[index], algorithm):
            values[index] = min_value - margin
    min_value = min(values.values())
    for index in rewards:
        rule = algorithm.stop_reasons.get(group[index].stop_reason)
        has_fixed_reward = rule is not None and rule.reward is not None
        if _has_caused_failure(group[index]) and not has_fixed_reward:
            values[index] = min_value
    unscored_value = min_value - margin if _is_tied([*values.values()]) else min_value
    return [values.get(index, unscored_value) for index in range(len(group))]


def _is_tied(values: list[float]) -> bool:
    return math.isclose(min(values), max(values), rel_tol=_TIE_TOLERANCE, abs_tol=_TIE_TOLERANCE)


def _has_caused_failure(episode: Episode) -> bool:
    return any(judgement.is_caused_by_response for judgement in episode.judgements.values())
