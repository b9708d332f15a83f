"""The concurrency and the retries of the work queue."""

import asyncio
import queue
import threading

from grpojob_operator.controller.workqueue import WorkQueue


def test_blocked_key_does_not_delay_other_keys_and_repeated_enqueues_are_coalesced():
    started_names = queue.Queue()
    release = threading.Event()

    def reconcile(_, name):
        started_names.put(name)
        if name == "slow":
            release.wait(10)

    async def run_scenario():
        work_queue = WorkQueue(reconcile, 2)
        work_queue.enqueue_key(("team", "slow"))
        assert await asyncio.to_thread(started_names.get, timeout=10) == "slow"
        for name in ("slow", "slow", "fast"):
            work_queue.enqueue_key(("team", name))
        assert await asyncio.to_thread(started_names.get, timeout=10) == "fast"
        release.set()
        await asyncio.gather(*asyncio.all_tasks() - {asyncio.current_task()})

    asyncio.run(run_scenario())
    assert list(started_names.queue) == ["slow"]


def test_reconcile_is_repeated_after_an_error_and_after_its_requested_delay():
    results = [None, 0.01, ConnectionError()]

    def reconcile(*_):
        if isinstance(result := results.pop(), Exception):
            raise result
        return result

    async def run_scenario():
        WorkQueue(reconcile, 1).enqueue_key(("team", "job"))
        await asyncio.gather(*asyncio.all_tasks() - {asyncio.current_task()})

    asyncio.run(run_scenario())
    assert results == []
