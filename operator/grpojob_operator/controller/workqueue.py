"""A work queue that runs one reconcile at a time for each job, and different jobs concurrently.

kopf's timers would add a finalizer to each job, and kopf does not retry an event handler that fails.
"""

import asyncio
import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import NamedTuple

type JobKey = tuple[str, str]
"""A job's namespace and name."""

logger = logging.getLogger(__name__)
_INITIAL_BACKOFF_SECONDS = 0.5
_MAX_BACKOFF_SECONDS = 30.0


class _KeyWorker(NamedTuple):
    task: asyncio.Task[None]
    enqueued: asyncio.Event


class WorkQueue:
    """Calls `reconcile(namespace, name)` in a thread pool for each enqueued key.

    `reconcile` returns the seconds until its next call, or None to wait for the next `enqueue_key`. If it raises an
    exception, it is retried with exponential backoff. All methods must be called on the event loop's thread.
    """

    def __init__(self, reconcile: Callable[[str, str], float | None], thread_count: int) -> None:
        self._reconcile = reconcile
        self._executor = ThreadPoolExecutor(thread_count, "reconcile")
        self._workers: dict[JobKey, _KeyWorker] = {}

    def enqueue_key(self, key: JobKey) -> None:
        """Schedule a reconcile of `key`. Calls during a running reconcile are coalesced into one further reconcile."""
        if key in self._workers:
            self._workers[key].enqueued.set()
        else:
            enqueued = asyncio.Event()
            self._workers[key] = _KeyWorker(asyncio.create_task(self._process_key(key, enqueued)), enqueued)

    async def close(self) -> None:
        """Cancel all scheduled reconciles. A reconcile that is running in a thread is not interrupted."""
        tasks = [worker.task for worker in self._workers.values()]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    async def _process_key(self, key: JobKey, enqueued: asyncio.Event) -> None:
        backoff_seconds = _INITIAL_BACKOFF_SECONDS
        while True:
            enqueued.clear()
            try:
                delay_seconds = await asyncio.wrap_future(self._executor.submit(self._reconcile, *key))
                backoff_seconds = _INITIAL_BACKOFF_SECONDS
            except Exception:
                logger.exception("%s/%s: reconcile failed; retrying in %g s", *key, backoff_seconds)
                delay_seconds = backoff_seconds
                backoff_seconds = min(2 * backoff_seconds, _MAX_BACKOFF_SECONDS)
            if delay_seconds is None and not enqueued.is_set():
                del self._workers[key]
                return
            with suppress(TimeoutError):
                await asyncio.wait_for(enqueued.wait(), delay_seconds)
