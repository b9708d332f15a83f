"""Handlers and tools in their processes: the code snapshot, process pools, daemons and size limits."""

import asyncio
import hashlib
import json
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest

from grpojob.agent.tools.pool import ToolPool
from grpojob.process_pool.limits import MAX_EXTRAS_BYTES, MAX_TOOL_RESULT_CHARACTERS, sanitize_extras
from grpojob.process_pool.watchdog import ManagedProcess
from grpojob.reward.manager import compute_rewards_digest
from grpojob.types import Episode
from grpojob_api.enums import StopReason
from grpojob_api.spec.agent import AgentSpec
from grpojob_api.spec.judgers import JudgerSpec
from tests.utils.judgers import compute_rewards, make_judger_spec, make_reward_input, score_group, start_reward_manager
from tests.utils.processes import is_alive, wait_until

FILES = {
    "code/reward-v1.py": """
import importlib, multiprocessing, os
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
import eager

def add_values(_=None):
    from library.nested import deferred
    return 1 + eager.VALUE + deferred.VALUE + importlib.import_module("comp" + "uted").VALUE

def score(response):
    if response == "exit":
        os._exit(1)
    if response == "write":
        Path("code/solution.py").write_text("VALUE = 7")
        import solution
        return solution.VALUE
    if response:
        with ProcessPoolExecutor(1, multiprocessing.get_context(response)) as pool:
            return pool.submit(add_values).result()
    return add_values()
""",
    "code/eager.py": "VALUE = 10",
    "code/computed.py": "VALUE = 100",
    "code/solution.py": "VALUE = 0",
    "library/nested/__init__.py": "",
    "library/nested/deferred.py": "from .constants import VALUE",
    "library/nested/constants.py": "VALUE = 1000",
    "library/handlers.py": "def score(response):\n    from .nested.deferred import VALUE\n    return VALUE",
    "mutating.py": """
def pop(response, extra_info):
    keywords = extra_info["keywords"]
    return len([keywords.pop() for _ in list(keywords)])

def pop_batch(completions, extra_info):
    return [pop("", item) for item in extra_info]
""",
    "toolset.py": """
async def get_version() -> str:
    return "original"

def build_text(length: int, *, state) -> str:
    return "x" * length

def grow_state(length: int, *, state) -> str:
    state["log"] = "x" * length
    return "stored"
""",
}
DAEMONS = """
import os, subprocess, sys, time
if not os.fork():
    daemon = subprocess.Popen(["/bin/sh", "-c", "sleep 99 & echo $! >> pids"], start_new_session=True, env={})
    os._exit(daemon.wait())
os.wait()
with open("pids", "a") as pids:
    print(os.getpid(), "ready", file=pids)
time.sleep(99)
"""


@pytest.fixture(autouse=True)
def write_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, text in FILES.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


def test_restarted_handler_and_its_process_pools_run_the_code_from_the_start():
    async def run_scenario():
        async with start_reward_manager([make_judger_spec("code/reward-v1.py:score")]) as manager:
            for name in FILES:
                Path(name).write_text("VALUE = (")
            Path("code/eager.py").unlink()
            responses = ["exit", "forkserver", "spawn", "fork", "", "write"]
            return [(await score_group(manager, [make_reward_input(response)]))[0].reward for response in responses]

    assert asyncio.run(run_scenario()) == [None, 1111, 1111, 1111, 1111, 7]


def test_digest_covers_a_module_handler_and_its_deferred_imports_only():
    async def get_digest():
        async with start_reward_manager([make_judger_spec("library.handlers:score")]) as manager:
            return manager.rewards_digest

    original_digest = asyncio.run(get_digest())
    Path("library/unrelated.py").write_text("VALUE = 1")
    assert asyncio.run(get_digest()) == original_digest
    Path("library/nested/constants.py").write_text("VALUE = 2")
    assert asyncio.run(get_digest()) != original_digest


def test_digest_covers_on_timeout_and_matches_the_first_release_without_it():
    async def get_snapshot():
        async with start_reward_manager([settings]) as manager:
            return manager.rewards_digest, manager._clients[0].pool.snapshot

    settings = make_judger_spec("mutating.py:pop")
    digest, snapshot = asyncio.run(get_snapshot())
    first_release_input = FILES["mutating.py"] + repr([["pop", None, None], {}, 1.0, [], False])
    assert digest == hashlib.sha256(first_release_input.encode()).hexdigest()[:8]
    assert compute_rewards_digest([(JudgerSpec.model_validate(settings | {"onTimeout": 0}), snapshot)]) != digest


def test_each_call_and_each_item_of_a_batch_gets_its_own_copy_of_the_row():
    extra_info = {"keywords": ["a", "b", "c"]}
    judgers = [
        make_judger_spec("mutating.py:pop"),
        make_judger_spec("mutating.py:pop_batch", "batched", weight=10),
        make_judger_spec("mutating.py:pop", "option", weight=100, options={"extra_info": extra_info}),
    ]
    assert compute_rewards(judgers, [make_reward_input("", extra_info=extra_info) for _ in range(200)]) == [333] * 200


def test_tools_keep_their_code_and_their_results_are_limited_in_their_process():
    async def run_scenario():
        names = ("get_version", "build_text", "grow_state")
        tool_pool = ToolPool(AgentSpec.model_validate({"tools": [{"python": f"toolset.py:{name}"} for name in names]}))
        episode = Episode(0, [], "", StopReason.EOS, [])
        try:
            await tool_pool.start()
            Path("toolset.py").write_text("def (")
            assert await tool_pool.call_tool("get_version", {}, episode, {}, 30) == "original"  # in a second process
            text = await tool_pool.call_tool("build_text", {"length": 200_000_000}, episode, {}, 30)
            assert (len(text), text.character_count) == (MAX_TOOL_RESULT_CHARACTERS, 200_000_000)
            failure = await tool_pool.call_tool("grow_state", {"length": 65 << 20}, episode, {}, 30)
            assert (failure.message, episode.state) == ("the result is 65 MiB; the limit is 64 MiB", {})
        finally:
            tool_pool.close()

    asyncio.run(run_scenario())


def build_nested_list(depth, width):
    value = []
    for _ in range(depth):
        value = [value] * width
    return value


@pytest.mark.parametrize(
    "build_value",
    [
        lambda: "x" * 10_000_000,
        lambda: [0] * 1_000_000,
        lambda: np.zeros(10_000_000),
        lambda: build_nested_list(5000, 1),
        lambda: build_nested_list(30, 10),
        lambda: Exception("x" * 100_000),
    ],
)
def test_oversized_extra_is_omitted_and_named(build_value):
    extras = {"accuracy": 1, "log": build_value(), "note": "é"}
    start_time = time.process_time()
    assert sanitize_extras(extras) == {
        "accuracy": 1,
        "note": "é",
        "omitted": "1 of 3 extra keys exceed the limit of 64 KiB or 32 levels: log",
    }
    assert time.process_time() - start_time < 1


def test_extras_limit_applies_to_their_sum():
    extras = sanitize_extras({f"key{index}": "x" * 1000 for index in range(1000)})
    assert 50 < len(extras) < 70 and len(json.dumps(extras)) < MAX_EXTRAS_BYTES + 1000


def read_processes():
    wait_until("the daemon", lambda: Path("pids").exists() and "ready" in Path("pids").read_text())
    return [psutil.Process(int(pid)) for pid in Path("pids").read_text().split()[:-1]]


@pytest.mark.parametrize("event", ["kill", "crash"])
def test_daemon_ends_with_the_program(event):
    program = ManagedProcess([sys.executable, "-c", DAEMONS])
    daemon, main_process = read_processes()
    if event == "crash":
        main_process.terminate()
        program.process.wait(10)
    assert program.kill() == {"kill": -9, "crash": -15}[event]
    assert not is_alive(daemon)


def test_daemon_ends_when_the_parent_and_its_direct_children_are_killed():
    script = "import sys, time, runpy; p = runpy.run_path(sys.argv[1])['ManagedProcess'](sys.argv[2:]); time.sleep(99)"
    watchdog_path = sys.modules[ManagedProcess.__module__].__file__
    with subprocess.Popen([sys.executable, "-P", "-c", script, watchdog_path, sys.executable, "-c", DAEMONS]) as parent:
        processes = read_processes()
        for child in psutil.Process(parent.pid).children():
            child.kill()
        parent.kill()
    wait_until("the daemon to end", lambda: not any(map(is_alive, processes)), 10)
