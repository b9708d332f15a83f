"""How handler failures and repetition affect rewards, advantages and reported scores."""

import asyncio
import json
import math
import sys
from collections import Counter
from pathlib import Path
from types import SimpleNamespace
from urllib.error import HTTPError, URLError

import pytest
from hypothesis import given
from hypothesis import strategies as st

from grpojob.algorithms.advantages import MAX_ADVANTAGE, select_trainable_episodes
from grpojob.driver.collector import assign_advantages
from grpojob.observability.records import build_episode_record, summarize_evaluation, summarize_training_step
from grpojob.process_pool.child import await_with_timeout
from grpojob.process_pool.types import Call, CallFailure
from grpojob.process_pool.user_code import is_service_outage
from grpojob.reward.manager import RewardManager
from grpojob.reward.signatures import inspect_handler
from grpojob.types import Episode, Judgement
from grpojob.utils.http import HttpClient, ServiceError
from grpojob_api.enums import Outcome, StopReason
from grpojob_api.spec.algorithm import AlgorithmSpec
from grpojob_api.spec.evaluation import EvaluationSpec
from tests.utils import tiny_models
from tests.utils.judgers import make_judger_spec, make_reward_input, score_episodes, score_group
from tests.utils.processes import find_free_ports

TIMEOUT = CallFailure("timed out", timed_out=True, killed=True)
CRASH = CallFailure("crashed")
OUTAGE = CallFailure("refused", is_outage=True)
HANDLERS = """
import os

def run_tests(response):
    namespace = {"os": os}
    exec(response, namespace)
    return namespace["score"]

def run_all_tests(completions):
    return [run_tests(completion) for completion in completions]
"""


def score_with_faults(
    get_result, responses, *, batched=False, handler="rewards.py:score", stop_reasons=None, algorithm=None, **settings
):
    """Score a group with a fake pool that returns `get_result(response)`: a score or a `CallFailure`."""

    async def start():
        return signature

    async def call_handler(arguments):
        results = [*map(get_result, arguments["completions"] if batched else [arguments["response"]])]
        failures = [result for result in results if isinstance(result, CallFailure)]
        return failures[0] if failures else [Judgement(Outcome.OK, float(result)) for result in results]

    async def run_scenario():
        await manager.start()
        group = [
            make_reward_input(response, stop_reason=(stop_reasons or {}).get(index, "eos"))
            for index, response in enumerate(responses)
        ]
        return await score_group(manager, group)

    signature = inspect_handler((lambda completions: 0) if batched else (lambda response: 0), (), {})
    spec = tiny_models.build_spec(judgers=[make_judger_spec(handler, **settings)], algorithm=algorithm or {})
    manager = RewardManager(spec, [SimpleNamespace(start=start, call_handler=call_handler)])
    episodes = asyncio.run(run_scenario())
    rewards = [episode.reward for episode in episodes]
    assign_advantages(episodes, spec.algorithm)
    assert [episode.reward for episode in episodes] == rewards, "only the reward manager may set a reward"
    return episodes, manager


def build_episode(reward, stop_reason="eos", outcome=Outcome.ERROR, is_caused_by_response=False):
    failure = Judgement(outcome, error="crashed", is_caused_by_response=is_caused_by_response)
    judgements = {"one": failure if reward is None else Judgement(Outcome.OK, reward)}
    return Episode(0, [], "", StopReason(stop_reason), [], reward=reward, judgements=judgements)


@pytest.mark.parametrize(
    ("handler", "faults"),
    [
        ("run_tests", ["while True: pass", "raise ConnectionError", "exit()", "score = float('nan')"]),
        ("run_all_tests", ["1 / 0", "bytes(1 << 40)"]),
    ],
)
def test_response_that_breaks_a_working_handler_ranks_last(handler, faults, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("rewards.py").write_text(HANDLERS)
    group = [make_reward_input(response) for response in ["score = 1", "score = 0", *faults]]
    correct, incorrect, *failed = episodes = score_episodes(
        [make_judger_spec(f"rewards.py:{handler}", timeoutSeconds=0.5)], group
    )
    assign_advantages(episodes, AlgorithmSpec())
    assert (correct.reward, incorrect.reward, select_trainable_episodes(episodes, AlgorithmSpec())) == (1, 0, episodes)
    assert correct.advantage > 0 > incorrect.advantage
    for record in map(build_episode_record, failed):
        assert (record["reward"], record["advantage"]) == (None, incorrect.advantage)
        assert record["judgers"]["one"]["caused_by_response"]


@pytest.mark.parametrize("batched", [False, True])
class TestAttribution:
    def test_failure_ranks_below_tied_scores(self, batched):
        episodes, _ = score_with_faults({"a": 1, "b": TIMEOUT}.get, "baa", batched=batched)
        assert [episode.reward for episode in episodes] == [None, 1, 1]
        assert episodes[0].advantage < 0 < episodes[1].advantage

    def test_transient_failure_gets_its_score(self, batched):
        faults = [CRASH]
        episodes, _ = score_with_faults(lambda text: faults.pop() if faults else text, "123", batched=batched)
        assert [episode.reward for episode in episodes] == [1, 2, 3]

    def test_unavailable_service_stays_out_of_the_loss(self, batched):
        episodes, _ = score_with_faults({"a": 1, "b": 0, "c": OUTAGE}.get, "abc", batched=batched)
        assert episodes[2] not in select_trainable_episodes(episodes, AlgorithmSpec())

    @pytest.mark.parametrize("last_failed_call", [3, 4, 5, 6, 99])
    def test_outage_of_any_duration_is_not_attributed(self, batched, last_failed_call):
        calls = []

        def get_result(text):
            calls.append(text)
            return TIMEOUT if 3 <= len(calls) <= last_failed_call else text

        episodes, _ = score_with_faults(get_result, "123", batched=batched)
        assert all(episode.reward is not None for episode in select_trainable_episodes(episodes, AlgorithmSpec()))

    def test_handler_that_always_times_out_gets_few_retries(self, batched):
        call_counts = Counter()
        episodes, _ = score_with_faults(lambda text: call_counts.update(text) or TIMEOUT, "abcdefgh", batched=batched)
        assert not select_trainable_episodes(episodes, AlgorithmSpec()) and call_counts.total() == (
            11 if batched else 8
        )


def test_timeout_avoids_neither_a_negative_weight_nor_a_length_penalty():
    (matched, _, timed_out), _ = score_with_faults(
        {"a": 1, "b": 0, "c": TIMEOUT}.get, "abc", handler="regex", weight=-1
    )
    assert (timed_out.reward, timed_out.advantage) == (None, matched.advantage)
    (overlong, _, timed_out), _ = score_with_faults({"a": -2, "b": 1, "c": TIMEOUT}.get, "abc", handler="dapo_math")
    assert (timed_out.reward, timed_out.advantage) == (-1, overlong.advantage)


@pytest.mark.parametrize(
    ("error", "cause", "expected"),
    [
        (URLError("refused"), ConnectionRefusedError(), True),
        (HTTPError("http://judge", 429, "busy", {}, None), None, True),
        (ServiceError("answered 503", 503), None, True),
        (ServiceError("answered 400", 400), None, False),
        (BrokenPipeError(), None, False),
        (TimeoutError(), None, False),
    ],
)
def test_outages_are_recognized(error, cause, expected):
    error.__context__ = cause
    assert is_service_outage(error) is expected


def test_timeout_during_backoff_is_an_outage():
    async def run_scenario():
        client = HttpClient(f"http://127.0.0.1:{find_free_ports(1)[0]}")
        try:
            return await await_with_timeout(client.request_json_with_retries(), Call(None, 0.1))
        finally:
            await client.close()

    failure = asyncio.run(run_scenario())
    assert failure.timed_out and failure.is_outage


def test_dropped_prompts_count_as_wrong_answers_of_a_negative_range():
    assert summarize_evaluation([build_episode(-1.0)], 4, EvaluationSpec())["reward_mean"] == -1
    episodes, manager = score_with_faults(lambda _: 1, "a", handler="dapo_math")
    summary = summarize_evaluation(episodes, 4, EvaluationSpec(), manager.reward_floor)
    assert (summary["reward_mean"], summary["scored_reward_mean"], summary["failed"]) == (-0.5, 1, 3)


@given(st.lists(st.tuples(st.integers(-9, 9), st.sampled_from(["ok", "crash", "lost"])), min_size=1, max_size=8))
def test_failures_never_raise_a_reported_mean(samples):
    episodes, manager = score_with_faults(int, [str(score) for score, _ in samples])
    failures = {"crash": build_episode(None), "lost": Episode(0, [], "", StopReason.ERROR, [])}
    faulty_episodes = [failures.get(fault, episode) for episode, (_, fault) in zip(episodes, samples, strict=True)]
    for summarize in (
        lambda episodes: summarize_training_step(episodes, 1, manager.reward_floor),
        lambda episodes: summarize_evaluation(episodes, len(samples), EvaluationSpec(), manager.reward_floor),
    ):
        actual, expected = summarize(faulty_episodes), summarize(episodes)
        if all(fault != "ok" for _, fault in samples):
            assert actual["reward_mean"] is None
        else:
            assert actual["reward_mean"] <= expected["reward_mean"]


def test_training_means_count_failures_and_leave_out_skipped_episodes():
    episodes = [*map(build_episode, (1.0, -2.0, None)), build_episode(None, outcome=Outcome.SKIPPED)]
    summary = summarize_training_step(episodes, 1)
    assert (summary["reward_mean"], summary["reward_by_stop_reason"], summary["failed"]) == (-1, {"eos": -1}, 1)
    assert (summary["judgers"]["one"]["means"], summary["judgers"]["one"]["error"]) == ({"score": -1}, "crashed")


@given(
    st.lists(
        st.sampled_from([sys.float_info.max, -sys.float_info.max, 1e308, 1e300, 1e30, 0.0]), min_size=2, max_size=6
    ),
    st.sampled_from(["group", "mean", "rloo"]),
    st.sampled_from(["eos", "repetition"]),
)
def test_rewards_near_the_largest_float_give_finite_ordered_advantages(rewards, estimator, stop_reason):
    episodes = [*map(build_episode, rewards), build_episode(rewards[0], stop_reason)]
    episodes.append(build_episode(None, is_caused_by_response=True))
    assign_advantages(episodes, AlgorithmSpec(advantage=estimator))
    advantages = [episode.advantage for episode in episodes]
    assert all(abs(advantage) <= 1.001 * MAX_ADVANTAGE for advantage in advantages)
    assert advantages[-1] == min(advantages) < 0 < advantages[rewards.index(max(rewards))] == max(advantages)
    json.dumps(summarize_training_step(episodes, 1), allow_nan=False)


def test_weighted_score_saturates():
    episodes, manager = score_with_faults({"a": 1e308, "b": -1e308}.get, "ab", weight=10)
    assert [episode.reward for episode in episodes] == [sys.float_info.max, -sys.float_info.max]
    assert math.isfinite(manager.reward_floor)


@pytest.mark.parametrize(
    ("scores", "stop_rules", "expected"),
    [
        ([1, 2, 3], {}, [0, 2, 3]),
        ([1, -2, -1], {}, [-2, -2, -1]),
        ([-3, -2, -1], {}, [-3, -2, -1]),
        ([CRASH, -2, -1], {}, [-2, -2, -1]),
        ([1, -1, -5], {"length": {"mask": True}}, [-1, -1, -5]),
        ([1, -1, 0], {"length": {"reward": -4}}, [-4, -1, -4]),
        ([1, -2, -1], {"repetition": {"reward": 0.5}}, [0.5, -2, -1]),
        ([1, -2, -1], {"repetition": {}}, [1, -2, -1]),
    ],
)
def test_reward_manager_alone_sets_the_repetition_reward(scores, stop_rules, expected):
    """Evaluation and `grpojob judge` compute no advantages, and must report the same reward as training."""
    episodes, _ = score_with_faults(
        dict(zip("abc", scores, strict=True)).get,
        "abc",
        stop_reasons={0: "repetition", 2: "length"},
        algorithm={"stopReasons": stop_rules},
    )
    assert [episode.reward for episode in episodes] == expected


@pytest.mark.parametrize("score", [1, -1.5, -2])
def test_repetition_margin_does_not_depend_on_the_discarded_score(score):
    episodes, _ = score_with_faults(
        {"a": score, "b": -2, "c": -1}.get, "abc", stop_reasons={0: "repetition"}, algorithm={"advantage": "mean"}
    )
    assert episodes[1].advantage - episodes[0].advantage == pytest.approx(0.25)
