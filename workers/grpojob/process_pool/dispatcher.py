"""Distributes items over workers, with least-loaded routing and adaptive batching."""

import asyncio
import time
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

type Worker = Callable[[list[Any]], Awaitable[list[Any]]]
"""Takes a batch of items, and returns one result per item."""
type _QueuedItem = tuple[Any, asyncio.Future[Any]]

# Fast items are sent in batches of about this duration, which amortizes the round trip. Slow items are sent singly.
_TARGET_BATCH_SECONDS = 0.02
_MOVING_SUM_DECAY = 0.99


class Dispatcher:
    """Queues items until a worker has fewer than `max_inflight` batches, then sends them to the least loaded one."""

    def __init__(self, workers: Sequence[Worker], *, max_inflight: int = 1, max_batch_size: int = 1) -> None:
        self._workers = workers
        self._max_inflight = max_inflight
        self._max_batch_size = max_batch_size
        self._inflight_counts = [0] * len(workers)
        self._queue: deque[_QueuedItem] = deque()
        self._tasks: set[asyncio.Task[None]] = set()
        # Exponentially decayed sums, whose ratio estimates the duration of one item.
        self._recent_seconds = _TARGET_BATCH_SECONDS
        self._recent_item_count = 1.0

    async def __call__(self, item: Any) -> Any:
        """Return the worker's result for `item`. A worker's exception is raised for every item of its batch."""
        future = asyncio.get_running_loop().create_future()
        self._queue.append((item, future))
        self._dispatch_queued_items()
        return await future

    def close(self) -> None:
        """Drop the queued items and cancel the running batches."""
        self._queue.clear()
        for task in self._tasks:
            task.cancel()

    def _dispatch_queued_items(self) -> None:
        while self._queue and (min_inflight := min(self._inflight_counts)) < self._max_inflight:
            target_size = _TARGET_BATCH_SECONDS * self._recent_item_count / self._recent_seconds
            batch_size = max(int(min(target_size, self._max_batch_size, len(self._queue) / len(self._workers))), 1)
            dequeued = [self._queue.popleft() for _ in range(batch_size)]
            if batch := [(item, future) for item, future in dequeued if not future.cancelled()]:
                worker_index = self._inflight_counts.index(min_inflight)
                self._inflight_counts[worker_index] += 1
                task = asyncio.create_task(self._run_batch(worker_index, batch))
                self._tasks.add(task)
                task.add_done_callback(self._tasks.discard)

    async def _run_batch(self, worker_index: int, batch: list[_QueuedItem]) -> None:
        start_time = time.monotonic()
        try:
            results = await self._workers[worker_index]([item for item, _ in batch])
            for (_, future), result in zip(batch, results, strict=True):
                if not future.done():
                    future.set_result(result)
        except Exception as error:
            for _, future in batch:
                if not future.done():
                    future.set_exception(error)
        self._recent_seconds = _MOVING_SUM_DECAY * self._recent_seconds + time.monotonic() - start_time
        self._recent_item_count = _MOVING_SUM_DECAY * self._recent_item_count + len(batch)
        self._inflight_counts[worker_index] -= 1
        self._dispatch_queued_items()
