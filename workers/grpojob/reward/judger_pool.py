"""The replicas that run one judger's handler, in local child processes or in Ray actors."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Protocol, override

from grpojob.distributed.ray_utils import ActorClient, ActorDiedError, ResourceRequest
from grpojob.errors import JobError, UserError, enforce_timeout
from grpojob.process_pool.dispatcher import Dispatcher, Worker
from grpojob.process_pool.snapshot import CodeSnapshot, compute_snapshot_digest
from grpojob.process_pool.types import Call, CallFailure
from grpojob.process_pool.worker import LOAD_TIMEOUT_SECONDS, WorkerProcess
from grpojob.reward.handler import LoadedHandler
from grpojob.reward.types import Arguments, HandlerResult, HandlerSignature
from grpojob.utils.redaction import ManifestSecrets, manifest_secrets, register_secrets
from grpojob_api.enums import Component
from grpojob_api.spec.judgers import JudgerSpec
from grpojob_api.spec.resources import GPU

MAX_ACTOR_ATTEMPTS = 3
_MAX_BATCH_SIZE = 64


class JudgerReplica(Protocol):
    """One loaded copy of a judger's handler."""

    async def start(self) -> tuple[HandlerSignature, CodeSnapshot]:
        """Load the handler, and return its signature and its code."""

    async def call_handler(self, batch: list[Arguments]) -> list[HandlerResult]:
        """Call the handler once per item. An exception, a timeout or a crash is returned as a `CallFailure`."""

    def close(self) -> None:
        """Release the processes that the replica owns."""


class LocalJudgerReplica(JudgerReplica):
    """Runs the handler in a child of this process, which is the driver or a Ray actor."""

    def __init__(self, judger: JudgerSpec, secrets: ManifestSecrets | None = None) -> None:
        register_secrets(secrets or ManifestSecrets())
        # CUDA maps far more memory than it uses, so a handler with a GPU gets no limit.
        memory_bytes = 0 if judger.resources and judger.resources.get_count(GPU) else judger.max_memory_mib << 20
        create_process = partial(
            WorkerProcess, f"judger {judger.name}", LoadedHandler, judger, memory_bytes=memory_bytes
        )
        self._main_process = create_process()
        self._isolation_process = create_process()  # starts on first use
        self._timeout_seconds = judger.timeout_seconds

    @override
    async def start(self, snapshot: CodeSnapshot | None = None) -> tuple[HandlerSignature, CodeSnapshot]:
        """Load the handler from `snapshot`, or else from its files."""
        if snapshot is not None:
            self._main_process.snapshot = snapshot
        signature = await self._main_process.start()
        assert self._main_process.snapshot is not None
        self._isolation_process.snapshot = self._main_process.snapshot
        return signature, self._main_process.snapshot

    @override
    async def call_handler(self, batch: list[Arguments]) -> list[HandlerResult]:
        if self._isolation_process.snapshot is None:  # the driver must call `start` again, with the snapshot
            raise JobError("the judger's actor has restarted, and has not loaded its handler")
        calls = [Call(arguments, self._timeout_seconds) for arguments in batch]
        if not (await self._main_process.start()).is_async:
            return await self._main_process.call_sequentially(calls)
        results = await self._main_process.call_concurrently(calls)
        # A killed process fails all concurrent calls. In isolation, only the call that caused it fails again.
        for index, result in enumerate(results):
            if isinstance(result, CallFailure) and result.killed:
                (results[index],) = await self._isolation_process.call_sequentially([calls[index]])
        return results

    @override
    def close(self) -> None:
        self._main_process.close()
        self._isolation_process.close()

    async def ping(self) -> None:
        """Do nothing. A remote call to it succeeds once the actor is reachable."""


class RayJudgerReplica(JudgerReplica):
    """Runs a `LocalJudgerReplica` in a Ray actor, and retries a call during which the actor dies.

    Ray restarts the actor, but retries no call: a restarted actor first needs the code snapshot from this object, and
    Ray would exhaust its retries before it detects that a pod is lost.
    """

    def __init__(self, request: ResourceRequest, judger: JudgerSpec, *, poll_interval_seconds: float = 0.25) -> None:
        self._name = request.name
        self._timeout_seconds = judger.timeout_seconds
        self._poll_interval_seconds = poll_interval_seconds
        self._actor = ActorClient(request, LocalJudgerReplica, judger, manifest_secrets, restart_on_failure=True)
        self._snapshot: CodeSnapshot | None = None

    @override
    async def start(self) -> tuple[HandlerSignature, CodeSnapshot]:
        async with enforce_timeout(2 * LOAD_TIMEOUT_SECONDS, f"{self._name} to start", Component.JUDGER):
            for _ in range(MAX_ACTOR_ATTEMPTS - 1):
                try:
                    return await self._load_handler()
                except ActorDiedError:
                    await self._poll_actor(lambda: self._actor.call(LocalJudgerReplica.ping))
            return await self._load_handler()

    @override
    async def call_handler(self, batch: list[Arguments]) -> list[HandlerResult]:
        # The actor enforces the handler's timeouts, so this one expires only if the actor is unresponsive or absent.
        timeout_seconds = LOAD_TIMEOUT_SECONDS + MAX_ACTOR_ATTEMPTS * self._timeout_seconds * len(batch)
        async with enforce_timeout(timeout_seconds, f"{self._name} to respond", Component.JUDGER):
            for _ in range(MAX_ACTOR_ATTEMPTS):
                try:
                    return await self._actor.call(LocalJudgerReplica.call_handler, batch)
                except UserError:
                    raise
                except JobError as error:
                    failure = CallFailure(str(error))
                    await self._poll_actor(self._load_handler)
            return [failure] * len(batch)

    @override
    def close(self) -> None:
        """Do nothing, because the actor exits when the Ray cluster shuts down."""

    async def _load_handler(self) -> tuple[HandlerSignature, CodeSnapshot]:
        """Load the handler in the actor: from its files the first time, and afterwards from the recorded snapshot."""
        signature, snapshot = await self._actor.call(LocalJudgerReplica.start, self._snapshot)
        self._snapshot = snapshot
        return signature, snapshot

    async def _poll_actor(self, call: Callable[[], Awaitable[object]]) -> None:
        """Repeat `call` until the restarted actor completes it. The caller sets the timeout."""
        while True:
            try:
                await call()
                return
            except UserError:
                raise
            except JobError:
                await asyncio.sleep(self._poll_interval_seconds)


class JudgerPool:
    """Routes each call of one judger to the replica with the fewest calls in flight. It owns the replicas."""

    def __init__(self, judger: JudgerSpec, replicas: Sequence[JudgerReplica]) -> None:
        self._judger = judger
        self._replicas = replicas
        self._dispatcher: Dispatcher | None = None
        self.snapshot: CodeSnapshot = {}
        """The code that the replicas run. Set by `start`."""

    async def start(self) -> HandlerSignature:
        """Load the handler in all replicas, and return its signature. Raise JobError if they load different code."""
        loaded = await asyncio.gather(*(replica.start() for replica in self._replicas))
        signature, self.snapshot = loaded[0]
        if len({compute_snapshot_digest(snapshot) for _, snapshot in loaded}) > 1:
            raise JobError(
                f"judger {self._judger.name}: its code changed while its replicas were loading; run the job again"
            )
        workers: list[Worker] = [replica.call_handler for replica in self._replicas]
        if signature.is_async:
            self._dispatcher = Dispatcher(workers, max_inflight=self._judger.concurrency)
        else:
            self._dispatcher = Dispatcher(workers, max_batch_size=_MAX_BATCH_SIZE)
        return signature

    async def call_handler(self, arguments: Arguments) -> HandlerResult:
        """Queue one call, and return its result."""
        assert self._dispatcher
        result: HandlerResult = await self._dispatcher(arguments)
        return result

    def close(self) -> None:
        """Cancel the pending calls, and close the replicas."""
        if self._dispatcher:
            self._dispatcher.close()
        for replica in self._replicas:
            replica.close()


def create_judger_pool(judger: JudgerSpec, requests: Sequence[ResourceRequest]) -> JudgerPool:
    """Return a pool with one Ray actor per request, or with local processes if `requests` is empty."""
    if requests:
        return JudgerPool(judger, [RayJudgerReplica(request, judger) for request in requests])
    process_count = judger.replicas if judger.type == "native" else 1
    return JudgerPool(judger, [LocalJudgerReplica(judger) for _ in range(process_count)])
