"""The reward manager with real handler processes: conventions, fault isolation and the weighted sum."""

import asyncio
import os
from functools import partial
from pathlib import Path
from unittest.mock import patch

import psutil
import pytest

from grpojob.distributed.threads import get_usable_cpu_count
from grpojob.errors import JobError, UserError
from grpojob.observability.records import build_episode_record, summarize_training_step
from grpojob.planning.placement import resolve_local_placement
from grpojob.process_pool.dispatcher import Dispatcher
from grpojob.reward.judger_pool import MAX_ACTOR_ATTEMPTS
from tests.utils import tiny_models
from tests.utils.judgers import (
    compute_rewards,
    get_outcomes,
    make_judger_spec,
    make_reward_input,
    score_episodes,
    score_group,
    start_reward_manager,
)
from tests.utils.processes import is_alive, wait_until

HANDLERS = """
import asyncio, os, re, signal, subprocess, time
from pathlib import Path

def evaluate(response):
    return eval(response)

async def evaluate_async(response):
    await asyncio.sleep(0.05)
    return eval(response)

def xtuner(response, label, extra_info):
    return {"score": len(response) + label + extra_info["more"], "length": len(response), "note": {1, }}

async def verl(data_source, solution_str, ground_truth, extra_info=None, bonus=0, **kwargs):
    signal.signal(signal.SIGALRM, signal.SIG_DFL)  # only the main thread may
    return (solution_str == ground_truth) + len(data_source) + bonus

def rank(prompts, completions, level, trainer_state, **kwargs):
    assert set(prompts) == {"Question?"} and "answer" in kwargs
    ranks = [sorted(completions).index(text) + trainer_state.global_step for text in completions]
    return [row_level and rank for rank, row_level in zip(ranks, level)]

class Counter:
    def __init__(self, start):
        self.count = start

    def __call__(self, response):
        self.count += 1
        return self.count

def needs_unknown_parameter(response, temperature):
    return 0

def spin_with_child():
    with open("pids", "a") as pids:
        print(os.getpid(), subprocess.Popen(["sleep", "99"], start_new_session=True).pid, file=pids)
    while True:
        pass

def kill_actor():
    import psutil
    next(parent for parent in psutil.Process().parents() if "LocalJudgerReplica" in parent.cmdline()[0]).kill()
    time.sleep(9)

def kill_actor_always():
    with open("attempts", "a") as attempts:
        attempts.write("x")
    kill_actor()

def build_after_actor_death():
    if not Path("killed_at_load").exists():
        Path("killed_at_load").touch()
        kill_actor()
    return evaluate

def kill_actor_once():
    if not Path("killed").exists():
        Path("killed").touch()
        Path("handlers.py").write_text("def evaluate(")  # the new actor must not read it
        kill_actor()
    return 1
"""
EVAL_JUDGER = make_judger_spec("handlers.py:evaluate")
resolve_ray_placement = partial(resolve_local_placement, gpu_count=0)


@pytest.fixture(autouse=True)
def write_handlers(tmp_path, monkeypatch):
    (tmp_path / "handlers.py").write_text(HANDLERS)
    monkeypatch.chdir(tmp_path)
    with patch.dict(os.environ):
        yield


def test_xtuner_handler_extras_appear_in_records_and_metrics():
    (episode,) = score_episodes(
        [make_judger_spec("handlers.py:xtuner")], [make_reward_input("abc", answer=100, extra_info={"more": 20})]
    )
    assert build_episode_record(episode)["judgers"]["one"] == {
        "outcome": "ok",
        "score": 123,
        "extras": {"length": 3, "note": "{1}"},
    }
    assert summarize_training_step([episode], 1)["judgers"] == {
        "one": {"outcomes": {"ok": 1}, "means": {"length": 3, "score": 123}}
    }


@pytest.mark.parametrize("label", [{"answer": 5}, {"reward_model": {"ground_truth": "5"}}])
def test_verl_handler_receives_ground_truth_as_text(label):
    assert compute_rewards(
        [make_judger_spec("handlers:verl", options={"bonus": 0.5})],
        [make_reward_input("5", data_source="four", **label)],
    ) == [5.5]


def test_trl_handler_receives_the_group_and_its_columns():
    group = [make_reward_input(text, level=level, answer=0) for text, level in (("b", 1), ("a", 1), ("c", None))]
    assert get_outcomes(score_episodes([make_judger_spec("handlers.py:rank")], group)) == [
        ("ok", 4),
        ("ok", 3),
        ("skipped", None),
    ]


def test_trl_reward_functions_and_factories_run_unmodified():
    judgers = [
        make_judger_spec("trl.rewards:accuracy_reward", "accuracy"),
        make_judger_spec("trl.rewards:think_format_reward", "format", weight=10),
        make_judger_spec(
            "trl.rewards:get_soft_overlong_punishment",
            "long",
            options={"max_completion_len": 4, "soft_punish_cache": 2},
        ),
    ]
    row = {"prompt": [{"role": "user", "content": "A half?"}], "solution": r"$\frac{1}{2}$"}
    group = [
        make_reward_input(r"<think>Hm.</think> \boxed{0.5}", completion_ids=[1], **row),
        make_reward_input(r"\boxed{2}", completion_ids=[1, 2, 3], **row),
    ]
    episodes = score_episodes(judgers, group)
    assert [episode.reward for episode in episodes] == [11, -0.5]
    assert episodes[1].judgements["accuracy"].extras["answer_parsed"]


def test_class_handler_is_instantiated_once():
    assert compute_rewards(
        [make_judger_spec("handlers.py:Counter", options={"start": 10})],
        [make_reward_input(""), make_reward_input(""), make_reward_input("")],
    ) == [
        11,
        12,
        13,
    ]


def test_only_a_finite_number_is_a_valid_score():
    invalid_results = ["'1'", "float('nan')", "{'reward': 1}", "[1]", "1 / 0", "os.sys.exit()"]
    valid_results = ["True", "0", "print('noise') or asyncio.run(asyncio.sleep(0, 2))", "None"]
    expected = [("ok", 1), ("ok", 0), ("ok", 2), ("skipped", None)] + [("error", None)] * len(invalid_results)
    assert (
        get_outcomes(score_episodes([EVAL_JUDGER], list(map(make_reward_input, valid_results + invalid_results))))
        == expected
    )


@pytest.mark.parametrize(
    ("python", "message"),
    [
        ("absent.py:score", "FileNotFoundError"),
        ("handlers.py:absent", "has no attribute 'absent'"),
        ("handlers.py:needs_unknown_parameter", "'temperature'. A handler takes its options and any of: response"),
        ("handlers.py:Counter", "cannot build its handler: TypeError.*'start'"),
    ],
)
def test_invalid_handler_is_rejected_at_load(python, message):
    with pytest.raises(UserError, match=message):
        score_episodes([make_judger_spec(python)], [])


FAULTS = {
    "spin_with_child()": "timeout",
    "re.match('(a+)+b', 'a' * 99)": "timeout",
    "os.abort()": "error",
    "len(bytes(300 << 20))": "error",  # never written to, since page faults would race the timeout
}
FAULT_LIMITS = {"replicas": 2, "timeoutSeconds": 0.7, "maxMemoryMib": 200}


async def check_fault_isolation(manager, **columns):
    """Check that each fault fails one episode and leaks no process. `score_group` would repeat the faults."""
    group = [make_reward_input(text, **columns) for text in ["7", *FAULTS, "1", "2", "3"]]
    await asyncio.gather(*map(manager.score_episode, group))
    judgements = [reward_input.episode.judgements["one"] for reward_input in group]
    expected = [("ok", 7), *((outcome, None) for outcome in FAULTS.values()), ("ok", 1), ("ok", 2), ("ok", 3)]
    assert [(judgement.outcome, judgement.score) for judgement in judgements] == expected
    pids = [int(pid) for pid in Path("pids").read_text().split()]
    wait_until(
        "the handler's processes to exit",
        lambda: not any(psutil.pid_exists(pid) and is_alive(psutil.Process(pid)) for pid in pids),
        5,
    )


@pytest.mark.parametrize("handler", ["evaluate", "evaluate_async"])
def test_hang_crash_or_memory_limit_fails_one_episode_and_leaks_no_process(handler):
    async def run_scenario():
        async with start_reward_manager([make_judger_spec(f"handlers.py:{handler}", **FAULT_LIMITS)]) as manager:
            await check_fault_isolation(manager)

    asyncio.run(run_scenario())


@pytest.mark.e2e
def test_actors_isolate_faults_and_retry_calls_with_the_original_code_after_a_restart():
    """One test, because starting Ray is most of the cost."""
    resources = {"requests": {"cpu": "500m", "memory": "64Mi"}}
    judgers = [
        make_judger_spec("handlers.py:evaluate", type="router", dataSources=["faults"], **FAULT_LIMITS),
        make_judger_spec(
            "handlers.py:build_after_actor_death", "killed", type="ray.actor", dataSources=["kill"], resources=resources
        ),
    ]

    async def run_scenario():
        import ray

        async with start_reward_manager(judgers, resolve_ray_placement) as manager:
            await check_fault_isolation(manager, data_source="faults")
            episodes = await score_group(
                manager, [make_reward_input(text, data_source="kill") for text in ("kill_actor_once()", "2")]
            )
            assert get_outcomes(episodes, "killed") == [("ok", 1), ("ok", 2)]
            (episode,) = await score_group(manager, [make_reward_input("kill_actor_always()", data_source="kill")])
            assert (episode.reward, Path("attempts").read_text()) == (None, "x" * MAX_ACTOR_ATTEMPTS)
            assert "died" in episode.judgements["killed"].error
            bundles = [group["bundles"] for group in ray.util.placement_group_table().values()]
            assert [bundle for bundle in bundles if "memory" in bundle[0]] == [{0: {"CPU": 0.5, "memory": 64 << 20}}]

    asyncio.run(run_scenario())


def test_actors_that_exceed_available_cpus_are_rejected():
    replica_count = get_usable_cpu_count() + 6
    spec = tiny_models.build_spec(
        judgers=[make_judger_spec("gsm8k", type="router", replicas=replica_count, resources={"requests": {"cpu": 1}})]
    )
    with pytest.raises(
        UserError,
        match=f"{replica_count} actors need {replica_count} CPUs, and this machine has {get_usable_cpu_count()}",
    ):
        resolve_ray_placement(spec)


def test_builtin_grader_timeout_scores_as_incorrect_and_the_next_call_succeeds():
    group = [make_reward_input(r"\boxed{9^{9^{9^{9}}}}", answer="4"), make_reward_input(r"\boxed{12}", answer=12)]
    assert get_outcomes(score_episodes([make_judger_spec("math", timeoutSeconds=2)], group)) == [
        ("timeout", 0),
        ("ok", 1),
    ]


def test_reward_is_the_weighted_sum_and_none_after_a_failure():
    judgers = [
        make_judger_spec("handlers.py:evaluate", "first", weight=2, timeoutSeconds=0.3, onTimeout=-1),
        make_judger_spec("regex", "second", options={"pattern": "#"}, dataSources=["with/*"]),
    ]
    texts = ["0.5 #", "None #", "1 / 0 #", "time.sleep(9) #"]
    group = [
        *(make_reward_input(text, data_source="with/second") for text in texts),
        make_reward_input("0.5 #"),
        make_reward_input("None"),
    ]

    async def run_scenario():
        async with start_reward_manager(judgers) as manager:
            return [(await score_group(manager, [reward_input]))[0].reward for reward_input in group]

    assert asyncio.run(run_scenario()) == [2 * 0.5 + 1, 1, None, 2 * -1 + 1, 2 * 0.5, None]


def test_repetition_caps_the_reward_and_a_stop_rule_overrides_it():
    group = [
        make_reward_input("1", stop_reason="repetition"),
        make_reward_input("1 / 0", stop_reason="repetition"),
        make_reward_input("1", stop_reason="length"),
    ]
    algorithm = {"stopReasons": {"length": {"reward": -2, "mask": True}}}  # masked, so it does not lower the others
    assert compute_rewards([EVAL_JUDGER], group, algorithm=algorithm) == [0, 0, -2]


def test_transcript_option_passes_tool_results_to_the_handler():
    reward_input = make_reward_input("5")
    reward_input.episode.messages += [{"role": "tool", "content": "SECRET"}]
    judgers = [
        make_judger_spec("regex", name, options={"pattern": "SECRET"}, transcript=name == "all", weight=weight)
        for name, weight in (("all", 1), ("answer", 2))
    ]
    assert compute_rewards(judgers, [reward_input]) == [1]


def test_failure_rate_of_90_percent_fails_the_job():
    async def run_scenario():
        async with start_reward_manager([EVAL_JUDGER]) as manager:
            episodes = await score_group(manager, [make_reward_input(text) for text in ["1 / 0"] * 9 + ["1"] * 2])
            manager.check_failure_rate(episodes)
            with pytest.raises(JobError, match="judger one failed on 9 of 10 responses: ZeroDivisionError"):
                manager.check_failure_rate(episodes[:-1])

    asyncio.run(run_scenario())


def test_dispatcher_routes_around_a_blocked_worker():
    async def run_scenario():
        received = {"stuck": [], "free": []}

        async def run_worker(name, items):
            received[name] += items
            await asyncio.sleep(99 if name == "stuck" else 0)
            return [-item for item in items]

        dispatcher = Dispatcher([partial(run_worker, name) for name in received], max_batch_size=8)
        tasks = [asyncio.create_task(dispatcher(index)) for index in range(50)]
        assert await asyncio.gather(*tasks[1:]) == list(range(-1, -50, -1))
        assert received["stuck"] == [0]

    asyncio.run(run_scenario())


def test_option_overrides_the_row_value_of_the_same_name():
    judger = make_judger_spec("handlers.py:xtuner", options={"extra_info": {"more": 7}})
    assert compute_rewards([judger], [make_reward_input("", answer=0, extra_info={"more": 1})]) == [7]
