"""The generation backend for engines that hold their own copy of the weights."""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import override

from grpojob.errors import JobError, UserError, get_first_line
from grpojob.rollout.engines.base import EngineError
from grpojob.rollout.output_processor import Decode, OutputProcessor
from grpojob.rollout.replica import EngineReplica, EngineStallError, RequestPreempted
from grpojob.rollout.router import select_replica
from grpojob.rollout.types import Completion, GenerationRequest, RolloutBackend
from grpojob_api.enums import StopReason

MAX_REQUEST_ATTEMPTS = 3


class EnginePool(RolloutBackend):
    """Routes requests to engine replicas, and continues an interrupted request from its tokens on another.

    Requests go only to replicas that have a `weight_version`. While there is none they block, until
    `WeightSyncCoordinator` calls `unblock_requests`. The pool never starts a weight transfer.
    """

    def __init__(self, replicas: Sequence[EngineReplica], decode: Decode) -> None:
        self.replicas = replicas
        self.on_progress: Callable[[], None] = lambda: None
        self._decode = decode
        self._group_affinity: dict[int, EngineReplica] = {}
        self._affinity_version: int | None = None
        self._blocked_requests: list[asyncio.Future[None]] = []
        self._has_blocked_requests = asyncio.Event()
        for replica in replicas:
            replica.on_progress = lambda: self.on_progress()

    async def start(self) -> None:
        """Start all replicas. Raise `JobError` if one fails, and `UserError` if two servers have the same seed."""
        try:
            await asyncio.gather(*(replica.start() for replica in self.replicas))
        except EngineError as error:
            raise JobError(f"an engine did not start: {get_first_line(error)}") from None
        seeds = [replica.info.seed for replica in self.replicas if replica.info.seed is not None]
        if len(set(seeds)) < len(seeds):
            raise UserError(
                "rollout.endpoints: two servers have the same --random-seed, so their samples would be correlated; "
                "give each server a different seed"
            )

    async def close(self) -> None:
        """Close all replicas."""
        await asyncio.gather(*(replica.close() for replica in self.replicas))

    @property
    @override
    def replacement_count(self) -> int:
        return sum(replica.replacement_count for replica in self.replicas)

    @property
    @override
    def inflight_count(self) -> int:
        return sum(replica.inflight_count for replica in self.replicas)

    @property
    @override
    def replica_health(self) -> list[bool]:
        return [replica.is_up for replica in self.replicas]

    @override
    def track_episode(self) -> AbstractContextManager[None]:
        return nullcontext()

    @override
    async def generate(self, request: GenerationRequest) -> Completion:
        output = OutputProcessor(request, self._decode)
        failed_replicas: list[EngineReplica] = []
        while output.remaining_seconds > 0:
            replica = await self._route_request(request.group, failed_replicas)
            initial_token_count = len(output.tokens)
            try:
                if stop_reason := await replica.generate(output):
                    return output.build_completion(stop_reason)
                if len(output.tokens) > initial_token_count:
                    # The aborted request produced tokens, so the retry does not count toward MAX_REQUEST_ATTEMPTS.
                    continue
                failure_reason, message = StopReason.ABORTED, f"{replica.name} aborted the request"
            except RequestPreempted:
                continue
            except EngineStallError as error:
                if len(output.tokens) > initial_token_count:
                    # Only consecutive stalls count; otherwise long completions would fail more often than short ones.
                    failed_replicas.clear()
                failure_reason, message = StopReason.TIMEOUT, str(error)
            except EngineError as error:
                failure_reason, message = StopReason.ERROR, str(error)
            failed_replicas.append(replica)
            if len(failed_replicas) >= MAX_REQUEST_ATTEMPTS:
                return output.build_completion(failure_reason, message)
        return output.build_completion(StopReason.TIMEOUT)

    async def wait_for_blocked_requests(self) -> None:
        """Return when a request has blocked, because no replica has the current weights."""
        await self._has_blocked_requests.wait()

    def unblock_requests(self, error: Exception | None = None) -> None:
        """Make the blocked requests repeat their routing, or raise `error` from `generate`."""
        waiters, self._blocked_requests = self._blocked_requests, []
        self._has_blocked_requests.clear()
        for waiter in waiters:
            if waiter.cancelled():
                continue
            if error:
                waiter.set_exception(error)
            else:
                waiter.set_result(None)

    async def _route_request(self, group: int, failed_replicas: list[EngineReplica]) -> EngineReplica:
        while not (ready_replicas := [replica for replica in self.replicas if replica.weight_version is not None]):
            waiter = asyncio.get_running_loop().create_future()
            self._blocked_requests.append(waiter)
            self._has_blocked_requests.set()
            await waiter
        if (weight_version := ready_replicas[0].weight_version) != self._affinity_version:
            self._affinity_version = weight_version
            self._group_affinity.clear()  # the weight update has reset the prefix caches
        replica = select_replica(ready_replicas, self._group_affinity.get(group), failed_replicas)
        self._group_affinity[group] = replica
        return replica
