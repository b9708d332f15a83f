"""Routing, retries, timeouts and engine replacement in `EnginePool`."""

import asyncio
import itertools
import math
import random
import time
from collections import Counter
from dataclasses import replace
from functools import partial
from unittest.mock import patch

import pytest

from grpojob.errors import JobError, UserError
from grpojob.rollout.engines.base import EngineError, EngineInfo, TokenDelta
from grpojob.rollout.output_processor import OutputProcessor
from grpojob_api.spec.sampling import SamplingSpec
from tests.utils import tiny_models
from tests.utils.fake_engine import (
    ABORT,
    CRASH,
    EOS,
    FREEZE,
    HANG,
    REQUEST,
    ScriptedEngine,
    collect_first_step,
    is_health_probe,
    run_with_pool,
)

LONG_REQUEST = replace(REQUEST, sampling=SamplingSpec(maxNewTokens=10_000))


def run_with_script(run_scenario, script, replica_count=2, seconds_per_token=0, **rollout_fields):
    return run_with_pool(
        run_scenario, partial(ScriptedEngine, script, seconds_per_token), replica_count, **rollout_fields
    )


def create_counting_script(fault):
    """Return a script that counts from the prompt length to 9, and injects `fault` once, after token 4."""
    faults = [fault]

    def generate_tokens(request):
        for token in range(len(request.prompt), 10):
            yield token
            if token == 4 and faults:
                yield faults.pop()
        yield EOS

    return generate_tokens


@pytest.mark.parametrize(("fault", "expected_replacements"), [(ABORT, 0), (HANG, 0), (CRASH, 1), (FREEZE, 1)])
@pytest.mark.parametrize("replica_count", [1, 2])
def test_interrupted_request_continues_from_its_tokens(fault, expected_replacements, replica_count):
    async def run_scenario(pool):
        await pool.weight_sync.update_weights(7)
        return await pool.generate(REQUEST), pool.replacement_count, pool.replicas[-1].engine

    completion, replacement_count, last_engine = run_with_script(
        run_scenario, create_counting_script(fault), replica_count
    )
    assert (completion.tokens.tolist(), completion.stop_reason) == ([*range(2, 10), EOS], "eos")
    assert replacement_count == expected_replacements
    assert [(span.start, span.stop, span.version) for span in completion.spans] == [(2, 5, 7), (5, 11, 7)]
    if fault != ABORT:
        retry = last_engine.requests[-1]
        assert (retry.prompt.tolist(), retry.sampling.max_new_tokens) == ([5, 6, 2, 3, 4], 17)
        assert retry.seed != REQUEST.seed
        assert last_engine.version_label.endswith("-7")


def test_request_without_output_times_out_and_logs_its_row(caplog):
    request = replace(REQUEST, group=41)
    completion = run_with_script(lambda pool: pool.generate(request), lambda _: [HANG], stallSeconds=0.05)
    assert (completion.stop_reason, len(completion.tokens)) == ("timeout", 0)
    assert "produced no token for 0.05 s on rows 41" in caplog.text


def test_generation_timeout_aborts_the_request_and_keeps_its_tokens():
    async def run_scenario(pool):
        return await pool.generate(replace(LONG_REQUEST, timeout_seconds=0.1)), pool.replicas[0].engine.running_count

    completion, running_count = run_with_script(run_scenario, lambda _: itertools.count(2), seconds_per_token=0.005)
    assert (completion.stop_reason, running_count) == ("timeout", 0)
    assert 1 < len(completion.tokens) < 30


def test_weight_updates_do_not_restart_the_timeout():
    class AbortOnPauseEngine(ScriptedEngine):
        pause_count = 0

        async def pause(self):
            self.pause_count += 1

        async def stream(self, request):
            initial_pause_count = self.pause_count
            tokens = itertools.count(len(request.prompt))
            while self.pause_count == initial_pause_count:
                await asyncio.sleep(0.005)
                yield TokenDelta([next(tokens)], [0.0])

    async def run_scenario(pool):
        request_task = asyncio.create_task(pool.generate(replace(LONG_REQUEST, timeout_seconds=0.2)))
        for version in range(1, 60):
            if (await asyncio.wait([request_task], timeout=0.05))[0]:
                break
            await pool.weight_sync.update_weights(version)
        return request_task.result()

    completion = run_with_pool(run_scenario, partial(AbortOnPauseEngine, None))
    assert completion.stop_reason == "timeout"
    assert len(completion.spans) > 1
    assert len(completion.tokens) < 60


def test_stalls_after_new_tokens_do_not_count_toward_the_attempt_limit():
    progress_events = []

    def generate_tokens(request):
        return [len(request.prompt), HANG] if len(request.prompt) < 7 else [EOS]

    async def run_scenario(pool):
        pool.on_progress = partial(progress_events.append, None)
        return await pool.generate(replace(REQUEST, timeout_seconds=math.inf))

    completion = run_with_script(run_scenario, generate_tokens, stallSeconds=0.05)
    assert (completion.tokens.tolist(), completion.stop_reason) == ([2, 3, 4, 5, 6, EOS], "eos")
    assert len(progress_events) == 6


def test_default_request_has_no_timeout(project, monkeypatch):
    monkeypatch.chdir(project.directory)
    with patch.object(OutputProcessor, "start_span", autospec=True, side_effect=OutputProcessor.start_span) as spy:
        collect_first_step(tiny_models.build_spec(), lambda _: "2")
    assert {call.args[0].request.timeout_seconds for call in spy.call_args_list} == {math.inf}


def test_time_in_the_engine_queue_counts_toward_no_timeout():
    class SerialEngine(ScriptedEngine):
        lock = asyncio.Lock()

        async def stream(self, request):
            async with self.lock:
                for token in (2, 3, EOS):
                    await asyncio.sleep(0.02)
                    yield TokenDelta([token], [0.0])

    async def run_scenario(pool):
        return await asyncio.gather(*(pool.generate(replace(REQUEST, timeout_seconds=0.3)) for _ in range(15)))

    completions = run_with_pool(run_scenario, partial(SerialEngine, None))
    assert {(completion.stop_reason, len(completion.spans)) for completion in completions} == {("eos", 1)}


def test_busy_engine_is_not_replaced_after_it_rejects_one_request():
    class BusyEngine(ScriptedEngine):
        async def stream(self, request):
            if request.seed:
                await asyncio.sleep(1e9 if is_health_probe(request) else 0)  # the probe waits in the queue
                raise EngineError("too long")
            for token in itertools.count(2):
                await asyncio.sleep(0.005)
                yield TokenDelta([token], [0.0])

    async def run_scenario(pool):
        long_task = asyncio.create_task(pool.generate(LONG_REQUEST))
        rejected = await pool.generate(replace(REQUEST, seed=1))
        long_task.cancel()
        return rejected.stop_reason, rejected.error, pool.replacement_count

    assert run_with_pool(run_scenario, partial(BusyEngine, None), stallSeconds=0.2) == (
        "error",
        "engine-0: too long",
        0,
    )


def test_finished_completion_is_not_retried_when_closing_its_stream_fails():
    class FailOnCloseEngine(ScriptedEngine):
        async def stream(self, request):
            try:
                yield TokenDelta([2, EOS], [0.0, 0.0])
            finally:
                raise EngineError("connection reset")

    completion = run_with_pool(lambda pool: pool.generate(REQUEST), partial(FailOnCloseEngine, None))
    assert (completion.tokens.tolist(), completion.stop_reason) == ([2, EOS], "eos")


def test_servers_with_the_same_seed_are_rejected():
    class SeededEngine(ScriptedEngine):
        async def start(self):
            return EngineInfo(seed=42)

    with pytest.raises(UserError, match="same --random-seed"):
        run_with_pool(lambda _: asyncio.sleep(0), partial(SeededEngine, None), 2)


def test_routing_keeps_group_affinity_and_selects_the_least_loaded_replica():
    async def run_scenario(pool):
        for _ in range(2):  # two turns of each episode
            await asyncio.gather(*(pool.generate(replace(REQUEST, group=group)) for group in [7] * 6 + [8, 8, 9, 9]))
        return [Counter(request.group for request in replica.engine.requests) for replica in pool.replicas]

    assert run_with_script(run_scenario, lambda _: [2, EOS]) == [{7: 12}, {8: 4, 9: 4}]


def test_weight_update_resets_group_affinity():
    async def run_scenario(pool):
        await asyncio.gather(*(pool.generate(replace(REQUEST, group=group)) for group in (7, 8)))
        await pool.weight_sync.update_weights(1)
        await pool.generate(replace(REQUEST, group=8))
        return [[request.group for request in replica.engine.requests] for replica in pool.replicas]

    assert run_with_script(run_scenario, lambda _: [2, EOS]) == [[7, 8], [8]]


def test_job_fails_with_the_start_error_when_no_engine_can_restart():
    start_indices = itertools.count()

    def create_engine():
        if next(start_indices):
            raise EngineError("no such device")
        return ScriptedEngine(lambda _: [CRASH])

    with pytest.raises(JobError, match="no engine is left: no such device"):
        run_with_pool(lambda pool: pool.generate(REQUEST), create_engine)


def test_steps_finish_in_time_with_hanging_requests_and_a_crashed_engine():
    rng = random.Random(0)

    def generate_tokens(_):
        tokens = [*range(2, 12), EOS]
        return [*tokens[: rng.randrange(2) * 5], HANG] if rng.random() < 0.1 else tokens

    async def run_scenario(pool):
        step_results = []
        for step in range(3):
            start_time = time.monotonic()
            batch = asyncio.gather(*(pool.generate(replace(REQUEST, group=index // 8)) for index in range(512)))
            await asyncio.sleep(0.01)
            if step == 1:
                pool.replicas[0].engine.fault = CRASH
            stop_reasons = Counter(completion.stop_reason for completion in await batch)
            step_results.append((stop_reasons, time.monotonic() - start_time))
            await pool.weight_sync.update_weights(step + 1)
        return step_results, pool.replacement_count, [replica.weight_version for replica in pool.replicas]

    step_results, replacement_count, versions = run_with_script(
        run_scenario, generate_tokens, 3, 0.002, stallSeconds=0.3
    )
    assert (replacement_count, versions) == (1, [3, 3, 3])
    for stop_reasons, elapsed_seconds in step_results:
        assert stop_reasons.total() == 512
        assert stop_reasons["eos"] >= 505
        assert elapsed_seconds < REQUEST.timeout_seconds
