"""An inference engine in a Ray actor, and the driver's client of that actor.

A Ray call costs more than producing a `TokenDelta`, so all streams share one `submit_requests` call per event loop
iteration and one long-polling `poll_events` call.
"""

import asyncio
import itertools
import logging
import os
from array import array
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from typing import Concatenate, cast, override

from grpojob.distributed.ray_utils import ActorClient, RayNode, ResourceRequest, wait_for_pod_node
from grpojob.distributed.threads import unset_default_threads
from grpojob.errors import JobError, UserError, get_first_line
from grpojob.process_pool.watchdog import ProcessGroupWatchdog
from grpojob.rollout.engines.base import (
    AdapterEngine,
    EngineConfig,
    EngineError,
    EngineInfo,
    InferenceEngine,
    IpcEngine,
    ParamMeta,
    SleepModeEngine,
    TokenDelta,
    WeightSyncGroupConfig,
)
from grpojob.rollout.engines.registry import get_engine_definition
from grpojob.rollout.types import GenerationRequest
from grpojob.utils.hub import resolve_model_directory
from grpojob.utils.model_config import prepare_engine_directory
from grpojob.utils.network import is_reachable, wait_until_unreachable
from grpojob_api.spec.model import ModelSpec

log = logging.getLogger(__name__)

_POD_EXIT_SECONDS = 2  # a terminating pod's actor may die before its raylet does

type StreamEvent = TokenDelta | EngineError | None
"""None marks the end of a stream."""
type RequestUpdate = tuple[int, GenerationRequest | None]
"""A request id with a new request, or with None to abort the request."""


class RolloutWorker:
    """The actor that hosts an engine. The driver imports this class without importing the engine's library."""

    _engine: InferenceEngine

    def __init__(self) -> None:
        self._stream_tasks: dict[int, asyncio.Task[None]] = {}
        self._pending_events: list[tuple[int, StreamEvent]] = []
        self._has_events = asyncio.Event()

    async def start(self, engine_name: str, model: ModelSpec, config: EngineConfig, has_gpu: bool) -> EngineInfo:
        """Create and start the engine. Its child processes are killed when this process exits."""
        if has_gpu:
            unset_default_threads()
        if os.getpgrp() != os.getpid():
            os.setpgrp()
        self._watchdog = ProcessGroupWatchdog(os.getpid())  # otherwise a killed actor's engine would keep its GPU
        self._engine = _create_engine(engine_name, model, config)
        return await self._engine.start()

    async def submit_requests(self, updates: list[RequestUpdate]) -> None:
        """Start and abort requests, in the order of `updates`."""
        for request_id, request in updates:
            if request:
                self._stream_tasks[request_id] = asyncio.create_task(self._forward_stream(request_id, request))
            elif task := self._stream_tasks.pop(request_id, None):
                task.cancel()

    async def poll_events(self) -> list[tuple[int, StreamEvent]]:
        """Wait for an event, and return all events since the previous call with their request ids."""
        await self._has_events.wait()
        self._has_events.clear()
        events, self._pending_events = self._pending_events, []
        return events

    async def pause(self) -> None:
        """Call `InferenceEngine.pause`."""
        await self._engine.pause()

    async def init_weight_sync_group(self, group: WeightSyncGroupConfig, rank_offset: int) -> None:
        """Call `InferenceEngine.init_weight_sync_group`."""
        await self._engine.init_weight_sync_group(group, rank_offset)

    async def begin_update(self) -> None:
        """Call `InferenceEngine.begin_update`."""
        await self._engine.begin_update()

    async def receive_weights(self, bucket: list[ParamMeta]) -> None:
        """Call `InferenceEngine.receive_weights`."""
        await self._engine.receive_weights(bucket)

    async def finish_update(self, version_label: str) -> None:
        """Call `InferenceEngine.finish_update`."""
        await self._engine.finish_update(version_label)

    async def get_checksums(self) -> dict[str, str]:
        """Call `InferenceEngine.get_checksums`."""
        return await self._engine.get_checksums()

    async def sleep(self) -> None:
        """Call `SleepModeEngine.sleep`."""
        await cast(SleepModeEngine, self._engine).sleep()

    async def receive_ipc_weights(self, bucket: list[ParamMeta], handles: str) -> None:
        """Call `IpcEngine.receive_ipc_weights`."""
        await cast(IpcEngine, self._engine).receive_ipc_weights(bucket, handles)

    async def load_adapter(self, files: dict[str, bytes]) -> None:
        """Call `AdapterEngine.load_adapter`."""
        await cast(AdapterEngine, self._engine).load_adapter(files)

    async def _forward_stream(self, request_id: int, request: GenerationRequest) -> None:
        try:
            async with aclosing(self._engine.stream(request)) as deltas:
                async for tokens, logprobs, is_length_limited in deltas:
                    # Arrays serialize faster than lists.
                    self._add_event(request_id, TokenDelta(array("i", tokens), array("f", logprobs), is_length_limited))
            self._add_event(request_id, None)
        except Exception as error:
            self._add_event(request_id, EngineError(get_first_line(error)))

    def _add_event(self, request_id: int, event: StreamEvent) -> None:
        self._pending_events.append((request_id, event))
        self._has_events.set()


def _create_engine(engine_name: str, model: ModelSpec, config: EngineConfig) -> InferenceEngine:
    create_engine = get_engine_definition(engine_name).create_worker_engine
    assert create_engine, "an embedded engine has no rollout workers"
    return create_engine(prepare_engine_directory(resolve_model_directory(model), config.context_tokens), config)


class RolloutWorkerClient(InferenceEngine, SleepModeEngine, IpcEngine, AdapterEngine):
    """Creates a `RolloutWorker` actor, and implements the engine interfaces by calling it."""

    def __init__(self, resources: ResourceRequest, engine_name: str, model: ModelSpec, config: EngineConfig) -> None:
        self.actor: ActorClient[RolloutWorker] | None = None
        self._resources = resources
        self._engine_name = engine_name
        self._model = model
        self._config = config
        self._pod_watchdog: asyncio.Task[None] | None = None
        """Completes when the actor's pod becomes unreachable."""
        self._poll_task: asyncio.Task[None] | None = None
        self._request_ids = itertools.count()
        self._event_queues: dict[int, asyncio.Queue[StreamEvent]] = {}
        self._pending_updates: list[RequestUpdate] = []
        self._fatal_error: EngineError | None = None

    @override
    async def start(self) -> EngineInfo:
        """Start the actor. If its pod is lost during start-up, start again on the operator's replacement pod."""
        while True:
            node = await wait_for_pod_node(self._resources.pod) if self._resources.pod else None
            try:
                return await self._start_actor(node)
            except UserError:
                raise
            except Exception as error:
                if self._fatal_error or not (node and await _is_node_lost(node)):
                    raise EngineError(get_first_line(error)) from None
                name = self._resources.name
                log.warning("the pod of %s was lost while the model loaded; waiting for a new one", name)
                self._stop_actor()

    @override
    async def stream(self, request: GenerationRequest) -> AsyncGenerator[TokenDelta]:
        if self._fatal_error:
            raise self._fatal_error
        request_id = next(self._request_ids)
        event_queue = self._event_queues[request_id] = asyncio.Queue()
        self._enqueue_update(request_id, request)
        try:
            while event := await event_queue.get():
                if isinstance(event, EngineError):
                    raise event
                yield event
        finally:
            del self._event_queues[request_id]
            self._enqueue_update(request_id, None)

    @override
    async def pause(self) -> None:
        await self._call_worker(RolloutWorker.pause)

    @override
    async def init_weight_sync_group(self, group: WeightSyncGroupConfig, rank_offset: int) -> None:
        await self._call_worker(RolloutWorker.init_weight_sync_group, group, rank_offset)

    @override
    async def begin_update(self) -> None:
        await self._call_worker(RolloutWorker.begin_update)

    @override
    async def receive_weights(self, bucket: list[ParamMeta]) -> None:
        await self._call_worker(RolloutWorker.receive_weights, bucket)

    @override
    async def finish_update(self, version_label: str) -> None:
        await self._call_worker(RolloutWorker.finish_update, version_label)

    @override
    async def get_checksums(self) -> dict[str, str]:
        return await self._call_worker(RolloutWorker.get_checksums)

    @override
    async def sleep(self) -> None:
        await self._call_worker(RolloutWorker.sleep)

    @override
    async def receive_ipc_weights(self, bucket: list[ParamMeta], handles: str) -> None:
        await self._call_worker(RolloutWorker.receive_ipc_weights, bucket, handles)

    @override
    async def load_adapter(self, files: dict[str, bytes]) -> None:
        await self._call_worker(RolloutWorker.load_adapter, files)

    @override
    async def close(self) -> None:
        self._fatal_error = EngineError("the engine was closed")
        if self._poll_task:
            self._poll_task.cancel()
        self._stop_actor()

    async def _start_actor(self, node: RayNode | None) -> EngineInfo:
        if self._fatal_error:
            raise self._fatal_error
        self.actor = ActorClient(self._resources, RolloutWorker, node=node)
        self._pod_watchdog = asyncio.create_task(wait_until_unreachable(*node.address)) if node else None
        has_gpu = self._resources.gpus > 0
        info = await self._call_worker(RolloutWorker.start, self._engine_name, self._model, self._config, has_gpu)
        self._poll_task = asyncio.create_task(self._poll_until_failure(self.actor))
        return info

    def _stop_actor(self) -> None:
        if self._pod_watchdog:
            self._pod_watchdog.cancel()
        if self.actor:
            self.actor.kill()

    async def _call_worker[**P, Result](
        self, method: Callable[Concatenate[RolloutWorker, P], Awaitable[Result]], /, *args: P.args, **kwargs: P.kwargs
    ) -> Result:
        assert self.actor
        return await self._await_while_reachable(self.actor.call(method, *args, **kwargs))

    async def _await_while_reachable[T](self, call: Awaitable[T]) -> T:
        """Raise `JobError` if the pod becomes unreachable first. Ray's own health check takes about a minute."""
        if not self._pod_watchdog:
            return await call
        task = asyncio.ensure_future(call)
        try:
            await asyncio.wait([task, self._pod_watchdog], return_when=asyncio.FIRST_COMPLETED)
            if not task.done():
                raise JobError(f"the pod of {self._resources.name} is unreachable")
            return task.result()
        finally:
            task.cancel()

    def _enqueue_update(self, request_id: int, request: GenerationRequest | None) -> None:
        if not self._pending_updates:
            asyncio.get_running_loop().call_soon(self._flush_updates)
        self._pending_updates.append((request_id, request))

    def _flush_updates(self) -> None:
        updates, self._pending_updates = self._pending_updates, []
        if self.actor and not self._fatal_error:
            self.actor.call_nowait(RolloutWorker.submit_requests, updates)

    async def _poll_until_failure(self, actor: ActorClient[RolloutWorker]) -> None:
        """Dispatch events until the actor dies or is unreachable, and then fail all open streams."""
        try:
            await self._await_while_reachable(self._dispatch_events(actor))
        except JobError as error:
            self._fatal_error = EngineError(str(error))
            for event_queue in self._event_queues.values():
                event_queue.put_nowait(self._fatal_error)

    async def _dispatch_events(self, actor: ActorClient[RolloutWorker]) -> None:
        while True:
            for request_id, event in await actor.call(RolloutWorker.poll_events):
                if request_id in self._event_queues:
                    self._event_queues[request_id].put_nowait(event)


async def _is_node_lost(node: RayNode) -> bool:
    await asyncio.sleep(_POD_EXIT_SECONDS)
    return not await is_reachable(*node.address)
