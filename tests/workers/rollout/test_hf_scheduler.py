"""Batch formation, routing, cancellation and stall detection of `EmbeddedScheduler`, on fake engines."""

import asyncio
from contextlib import nullcontext
from types import SimpleNamespace

import pytest

from grpojob.errors import JobError, JobTimeoutError
from grpojob.rollout.engines.hf.scheduler import EmbeddedScheduler, EngineOutputs
from tests.utils import tiny_models


class EchoEngine:
    """Returns each request as its own completion, after `request.duration_seconds`."""

    def __init__(self, fault=None):
        self.batches = []
        self.aborted_ids = []
        self._fault = fault
        self._timers = {}
        self._outputs = asyncio.Queue()
        self._poll_count = 0

    async def generate_batch(self, requests):
        self.batches.append([request.group for request in requests.values()])
        if self._fault == "error":
            raise JobError("the engine failed")
        for request_id, request in requests.items():
            self._timers[request_id] = asyncio.get_running_loop().call_later(
                request.duration_seconds, self._outputs.put_nowait, {request_id: request}
            )

    async def poll_outputs(self, timeout_seconds):
        if self._fault == "unresponsive":
            await asyncio.Event().wait()
        self._poll_count += 1
        try:
            completions = await asyncio.wait_for(self._outputs.get(), timeout_seconds)
        except TimeoutError:
            completions = {}
        return EngineOutputs(completions, 0 if self._fault else self._poll_count)

    async def abort_request(self, request_id):
        self.aborted_ids.append(request_id)
        self._timers[request_id].cancel()
        self._outputs.put_nowait({request_id: None})


def build_request(group=0, duration_seconds=0):
    return SimpleNamespace(group=group, duration_seconds=duration_seconds)


def test_each_rank_gets_its_groups_in_one_call():
    engines = [EchoEngine(), EchoEngine()]
    scheduler = EmbeddedScheduler(engines, tiny_models.build_spec())
    requests = [build_request(group) for group in (0, 1, 2, 3, 0, 1)]

    async def generate_all():
        return await asyncio.gather(*map(scheduler.generate, requests))

    assert asyncio.run(generate_all()) == requests
    assert [engine.batches for engine in engines] == [[[0, 2, 0]], [[1, 3, 1]]]
    assert scheduler.inflight_count == 0


@pytest.mark.parametrize(
    ("straggler_timeout_seconds", "max_staleness", "expected_batches"),
    [(60, 0, [[0, 1], [0, 1]]), (0.001, 0, [[0, 1], [0], [1]]), (60, 1, [[0, 1], [0], [1]])],
    ids=["synchronous", "straggler-timeout", "asynchronous"],
)
def test_next_batch_waits_for_episodes_that_run_tools(straggler_timeout_seconds, max_staleness, expected_batches):
    engine = EchoEngine()
    spec = tiny_models.build_spec(algorithm={"maxStaleness": max_staleness})
    scheduler = EmbeddedScheduler([engine], spec, straggler_timeout_seconds=straggler_timeout_seconds)

    async def run_episodes():
        fast_episode = asyncio.create_task(run_episode(0, asyncio.sleep(0)))
        slow_tool = asyncio.wait([fast_episode], timeout=60 if len(expected_batches) == 3 else 0.05)
        await asyncio.gather(fast_episode, run_episode(1, slow_tool))

    async def run_episode(group, tool_call):
        with scheduler.track_episode():
            await scheduler.generate(build_request(group))
            await tool_call
            await scheduler.generate(build_request(group))

    asyncio.run(run_episodes())
    assert engine.batches == expected_batches


def test_cancellation_aborts_only_its_own_request():
    engine = EchoEngine()
    scheduler = EmbeddedScheduler([engine], tiny_models.build_spec())

    async def cancel_two_requests():
        running = asyncio.create_task(scheduler.generate(build_request(0, duration_seconds=1e9)))
        other = asyncio.create_task(scheduler.generate(build_request(1, duration_seconds=0.02)))
        while not engine.batches:
            await asyncio.sleep(0)
        waiting = asyncio.create_task(scheduler.generate(build_request(2)))
        await asyncio.sleep(0)
        running.cancel()
        waiting.cancel()
        assert (await other).group == 1
        await scheduler.generate(build_request(3))

    asyncio.run(cancel_two_requests())
    assert engine.aborted_ids == [0]
    assert engine.batches == [[0, 1], [3]]


def test_failure_of_one_rank_fails_every_running_request():
    scheduler = EmbeddedScheduler([EchoEngine(), EchoEngine("error")], tiny_models.build_spec())

    async def generate_all():
        calls = (scheduler.generate(build_request(group, duration_seconds=1e9)) for group in range(3))
        return await asyncio.gather(*calls, return_exceptions=True)

    assert list(map(str, asyncio.run(generate_all()))) == ["the engine failed"] * 3


@pytest.mark.parametrize("fault", [None, "no tokens", "unresponsive"])
def test_stall_timeout_expires_only_without_progress(fault):
    spec = tiny_models.build_spec(rollout={"stallSeconds": 0.1})
    scheduler = EmbeddedScheduler([EchoEngine(fault)], spec, prefill_timeout_seconds=0)
    request = build_request(duration_seconds=1e9 if fault else 0.4)
    with pytest.raises(JobTimeoutError) if fault else nullcontext():
        assert asyncio.run(scheduler.generate(request)) is request
