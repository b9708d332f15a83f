"""Group-relative advantages, against their formulas in docs/algorithms.md."""

import copy
import statistics

import pytest
from hypothesis import given
from hypothesis import strategies as st

from grpojob.algorithms.advantages import compute_advantages
from grpojob.types import Episode
from grpojob_api.enums import StopReason
from grpojob_api.spec.algorithm import AlgorithmSpec

REWARDS = st.integers(-1000, 1000).map(lambda tenths: tenths / 10)


def build_episodes(rewards, first_stop_reason="eos", groups=None):
    return [
        Episode(
            groups[index] if groups else 0, [], "", StopReason("eos" if index else first_stop_reason), [], reward=reward
        )
        for index, reward in enumerate(rewards)
    ]


def compute_from_rewards(rewards, first_stop_reason="eos", groups=None, **algorithm):
    return compute_advantages(build_episodes(rewards, first_stop_reason, groups), AlgorithmSpec(**algorithm))


@given(st.lists(st.none() | REWARDS, min_size=2, max_size=16))
def test_group_advantages_are_z_scores_of_scored_episodes(rewards):
    scored_rewards = [reward for reward in rewards if reward is not None]
    expected = [0.0] * len(rewards)
    if len(set(scored_rewards)) > 1:
        distribution = statistics.NormalDist.from_samples(scored_rewards)
        expected = [0.0 if reward is None else distribution.zscore(reward) for reward in rewards]
    assert compute_from_rewards(rewards) == pytest.approx(expected, rel=1e-4, abs=1e-9)


@given(st.lists(REWARDS, min_size=2, max_size=9))
def test_mean_and_rloo_subtract_their_baselines(rewards):
    centered = [reward - statistics.fmean(rewards) for reward in rewards]
    leave_one_out = [
        reward - statistics.fmean(rewards[:index] + rewards[index + 1 :]) for index, reward in enumerate(rewards)
    ]
    assert compute_from_rewards(rewards, advantage="mean") == pytest.approx(centered, abs=1e-9)
    assert compute_from_rewards(rewards, advantage="rloo") == pytest.approx(leave_one_out, abs=1e-9)


@pytest.mark.parametrize("rewards", [[0.3] * 8, [0.1 + 0.2, 0.3], [1.0, None], [None, None]])
def test_tied_group_gets_exactly_zero(rewards):
    assert compute_from_rewards(rewards) == [0.0] * len(rewards)


def test_single_outlier_has_a_bounded_advantage():
    assert max(map(abs, compute_from_rewards([0.3] * 7 + [0.9]))) < 3


def test_episodes_are_grouped_by_id_and_not_by_position():
    groups = [0, 1, 1, 0, 1, 0]
    assert set(compute_from_rewards(list(map(float, groups)), groups=groups)) == {0.0}


@given(st.lists(REWARDS, min_size=2, max_size=8))
def test_repeating_episode_ranks_last_for_any_reward(rewards):
    repeating, *others = compute_from_rewards(rewards, "repetition")
    assert repeating < min(0, *others)


@pytest.mark.parametrize(("rewards", "expected_margin"), [([2.0, 1.0, 9.0], 2.0), ([5.0, 5.0, 5.0], 0.25)])
def test_repetition_margin_is_a_quarter_of_the_range_and_episodes_are_unchanged(rewards, expected_margin):
    episodes = build_episodes(rewards, "repetition")
    originals = copy.deepcopy(episodes)
    repeating, lowest, _ = compute_advantages(episodes, AlgorithmSpec(advantage="mean"))
    assert lowest - repeating == pytest.approx(expected_margin)
    assert list(map(repr, episodes)) == list(map(repr, originals))


def test_masked_stop_reason_is_excluded_from_the_baseline():
    advantages = compute_from_rewards([5.0, 1.0, 0.0], "length", stopReasons={"length": {"mask": True}})
    assert advantages == [0.0, *compute_from_rewards([1.0, 0.0])]
