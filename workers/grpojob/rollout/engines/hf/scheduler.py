"""The driver's side of the embedded engine: batch formation, routing and stall detection.

This module imports no torch, and reaches each trainer rank's engine only through `EmbeddedEngine`.
"""

import asyncio
import itertools
import logging
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple, Protocol, override

from grpojob.errors import JobTimeoutError, enforce_timeout
from grpojob.rollout.types import Completion, GenerationRequest, RolloutBackend
from grpojob.utils.concurrency import gather_or_cancel
from grpojob_api.enums import Component
from grpojob_api.spec.job import Spec

log = logging.getLogger(__name__)
_POLLS_PER_TIMEOUT = 8


class EngineOutputs(NamedTuple):
    """The result of one `EmbeddedEngine.poll_outputs` call."""

    completions: dict[int, Completion]
    """The requests that finished since the previous call, by request id."""
    decode_step_count: int
    """The engine's total so far. It distinguishes a slow batch from a stalled one."""


class EmbeddedEngine(Protocol):
    """The engine of one trainer rank, or a client of it. Concurrent calls may arrive in any order."""

    async def generate_batch(self, requests: dict[int, GenerationRequest]) -> None:
        """Run `requests`, keyed by request id, and return when all have finished.

        Each request yields exactly one completion through `poll_outputs`, even if it is aborted. Ids must increase
        from batch to batch. If this call raises or is cancelled, its unfinished requests are aborted.
        """

    async def poll_outputs(self, timeout_seconds: float) -> EngineOutputs:
        """Wait up to `timeout_seconds` for a request to finish, and return all completions not yet returned."""

    async def abort_request(self, request_id: int) -> None:
        """Stop a request at its next decode step. The request may have finished, or may not have arrived yet."""


@dataclass(frozen=True)
class _PendingRequest:
    request: GenerationRequest
    rank: int
    result: asyncio.Future[Completion]


class EmbeddedScheduler(RolloutBackend):
    """Collects requests into batches, and sends each rank its share of a batch in one call.

    The engine cannot add requests to a running batch, so one batch runs at a time. The next one starts when every
    active episode is waiting for a completion. Its contents then do not depend on timing, which makes a seeded run
    bit-identical. Completions are returned as they finish, so tools and judgers overlap with the rest of the batch.
    """

    replacement_count = 0

    def __init__(
        self,
        engines: Sequence[EmbeddedEngine],
        spec: Spec,
        *,
        straggler_timeout_seconds: float = 1.0,
        prefill_timeout_seconds: float = 600.0,
    ) -> None:
        """Schedule requests on `engines`, one per trainer rank.

        An idle engine waits `straggler_timeout_seconds` for episodes that are still running their tools.
        `prefill_timeout_seconds` is added to `rollout.stallSeconds`, because the prefill of a large batch on a CPU
        produces no token for minutes.
        """
        self.on_progress: Callable[[], None] = lambda: None
        self._engines = engines
        self._straggler_timeout_seconds = straggler_timeout_seconds
        self._stall_timeout_seconds = spec.rollout.stall_seconds + prefill_timeout_seconds
        if spec.algorithm.max_staleness:
            # An asynchronous run is not reproducible in any case, and a batch may queue behind a training step.
            self._straggler_timeout_seconds = 0
            self._stall_timeout_seconds += spec.trainer.timeout_seconds
        self._request_ids = itertools.count()
        self._active_episode_count = 0
        self._waiting: dict[int, _PendingRequest] = {}
        self._running: dict[int, _PendingRequest] = {}
        self._batch_timer: asyncio.TimerHandle | None = None
        self._batch_task: asyncio.Task[None] | None = None
        self._abort_tasks: set[asyncio.Task[None]] = set()
        self._decode_step_counts = [0] * len(engines)
        self._last_progress_time = time.monotonic()

    @property
    @override
    def inflight_count(self) -> int:
        return len(self._waiting) + len(self._running)

    @property
    @override
    def replica_health(self) -> list[bool]:
        return [True]

    @override
    @contextmanager
    def track_episode(self) -> Iterator[None]:
        self._active_episode_count += 1
        try:
            yield
        finally:
            self._active_episode_count -= 1
            self._schedule_batch()

    @override
    async def generate(self, request: GenerationRequest) -> Completion:
        request_id = next(self._request_ids)
        rank = request.group % len(self._engines)  # a group shares its prompt's KV cache
        result = asyncio.get_running_loop().create_future()
        self._waiting[request_id] = _PendingRequest(request, rank, result)
        self._schedule_batch()
        try:
            completion: Completion = await result
            return completion
        finally:
            self._waiting.pop(request_id, None)
            if self._running.pop(request_id, None) and result.cancelled():
                task = asyncio.create_task(self._abort_request(rank, request_id))
                self._abort_tasks.add(task)
                task.add_done_callback(self._abort_tasks.discard)
            self._schedule_batch()

    def _schedule_batch(self) -> None:
        """Restart the timer of the next batch. Call it whenever the set of episodes or requests changes."""
        if self._batch_timer:
            self._batch_timer.cancel()
        if self._waiting and not (self._running or self._batch_task):
            has_stragglers = len(self._waiting) < self._active_episode_count
            delay_seconds = self._straggler_timeout_seconds if has_stragglers else 0
            self._batch_timer = asyncio.get_running_loop().call_later(delay_seconds, self._start_batch)

    def _start_batch(self) -> None:
        self._running = self._waiting
        self._waiting = {}
        requests_by_rank: dict[int, dict[int, GenerationRequest]] = defaultdict(dict)
        for request_id, pending in self._running.items():
            requests_by_rank[pending.rank][request_id] = pending.request
        self._last_progress_time = time.monotonic()
        self._batch_task = asyncio.create_task(self._run_batch(requests_by_rank))

    async def _run_batch(self, requests_by_rank: dict[int, dict[int, GenerationRequest]]) -> None:
        """Run one batch. If any rank fails or stalls, abort the batch and raise the error in its callers."""
        try:
            await gather_or_cancel(
                *(self._engines[rank].generate_batch(requests) for rank, requests in requests_by_rank.items()),
                *(self._receive_completions(rank, set(requests)) for rank, requests in requests_by_rank.items()),
            )
        except Exception as error:
            for pending in self._running.values():
                if not pending.result.done():
                    pending.result.set_exception(error)
        finally:
            self._batch_task = None
            self._schedule_batch()

    async def _receive_completions(self, rank: int, unfinished_ids: set[int]) -> None:
        poll_seconds = self._stall_timeout_seconds / _POLLS_PER_TIMEOUT
        while unfinished_ids:
            async with enforce_timeout(
                poll_seconds + self._stall_timeout_seconds,
                f"trainer rank {rank} to report the transformers engine's progress",
                Component.ROLLOUT,
            ):
                outputs = await self._engines[rank].poll_outputs(poll_seconds)
            unfinished_ids.difference_update(outputs.completions)
            for request_id, completion in outputs.completions.items():
                if (pending := self._running.get(request_id)) and not pending.result.done():
                    pending.result.set_result(completion)
            self._check_progress(rank, outputs)

    def _check_progress(self, rank: int, outputs: EngineOutputs) -> None:
        """Raise `JobTimeoutError` if no rank has produced a token within the stall timeout."""
        if outputs.completions or outputs.decode_step_count > self._decode_step_counts[rank]:
            self._decode_step_counts[rank] = outputs.decode_step_count
            self._last_progress_time = time.monotonic()
            self.on_progress()
        elif time.monotonic() - self._last_progress_time >= self._stall_timeout_seconds:
            raise JobTimeoutError(
                f"the transformers engine produced no token for {self._stall_timeout_seconds:g} s; "
                "if the trainer is slow and not stalled, raise rollout.stallSeconds",
                Component.ROLLOUT,
            )

    async def _abort_request(self, rank: int, request_id: int) -> None:
        try:
            await self._engines[rank].abort_request(request_id)
        except Exception as error:  # the batch's own calls report a failed rank
            log.debug("cannot abort request %d on trainer rank %d: %s", request_id, rank, error)
