"""One replica of the engine pool: runs requests on an engine, monitors it, and replaces it when it fails."""

import asyncio
import logging
import math
import time
from collections.abc import Awaitable, Callable
from contextlib import aclosing, suppress
from dataclasses import dataclass, field, replace

from grpojob.errors import enforce_timeout, get_first_line
from grpojob.rollout.engines.base import EngineError, EngineInfo, InferenceEngine
from grpojob.rollout.output_processor import OutputProcessor
from grpojob.rollout.types import GenerationRequest
from grpojob_api.constants import MODEL_LOAD_TIMEOUT_SECONDS
from grpojob_api.enums import StopReason

log = logging.getLogger(__name__)

_MAX_PROBE_SECONDS = 30.0
_MAX_BACKOFF_MULTIPLIER = 30
_DRAIN_TIMEOUT_SECONDS = 2.0
_DRAIN_POLL_SECONDS = 0.002
_MAX_LOGGED_GROUPS = 8


class EngineStallError(EngineError):
    """The engine has requests and has produced no token within the stall timeout."""


class RequestPreempted(Exception):
    """A weight update interrupted the request. This is not a failure of the request or of the engine."""


@dataclass(eq=False)
class _InflightRequest:
    """The state of one attempt of a request."""

    request: GenerationRequest
    timeout: asyncio.Timeout = field(default_factory=lambda: asyncio.timeout(None))
    """Expires at the generation timeout, or immediately to interrupt the attempt."""
    interruption: Exception | None = None
    """The exception to raise, if `timeout` expired because of an interruption."""
    is_preempted: bool = False
    first_token_time: float | None = None
    """Generation time is measured from here, which excludes the wait in the engine's queue."""


class EngineReplica:
    """Owns one engine at a time. After a failure it creates a new one in the background."""

    engine: InferenceEngine
    info: EngineInfo

    def __init__(
        self,
        name: str,
        create_engine: Callable[[], InferenceEngine],
        *,
        stall_seconds: float,
        start_timeout_seconds: float = MODEL_LOAD_TIMEOUT_SECONDS,
        restart_backoff_seconds: float = 2.0,
    ) -> None:
        self.name = name
        self.is_up = False
        self.weight_version: int | None = None
        """Set by the weight sync coordinator. None while the engine is down, paused, or without current weights."""
        self.replacement_count = 0
        self.failed_start_count = 0
        """The number of consecutive failed restarts."""
        self.last_error = ""
        self.on_progress: Callable[[], None] = lambda: None
        self._create_engine = create_engine
        self._stall_seconds = stall_seconds
        self._start_timeout_seconds = start_timeout_seconds
        self._restart_backoff_seconds = restart_backoff_seconds
        self._inflight_requests: set[_InflightRequest] = set()
        self._last_output_time = time.monotonic()
        self._monitor_task: asyncio.Task[None] | None = None
        self._probe_task: asyncio.Task[None] | None = None
        self._restart_task: asyncio.Task[None] | None = None

    @property
    def inflight_count(self) -> int:
        """The number of requests that are queued in the engine or running."""
        return len(self._inflight_requests)

    async def start(self) -> None:
        """Create and start an engine. It receives no requests until it has a `weight_version`."""
        self.engine = self._create_engine()
        async with enforce_timeout(self._start_timeout_seconds, f"{self.name} to start"):
            self.info = await self.engine.start()
        self.is_up = True
        self.failed_start_count = 0

    async def generate(self, output: OutputProcessor) -> StopReason | None:
        """Append tokens to `output` until its completion ends, and return the stop reason.

        Return None if the engine aborted the request. Raise `RequestPreempted` if a weight update interrupted it, and
        `EngineError` if it failed or stalled. In all three cases `output` keeps its tokens, and can be continued.
        """
        assert self.weight_version is not None
        engine = self.engine
        request = output.start_span(self.info.sampling_semantics, self.weight_version)
        inflight = self._track_request(request)
        stop_reason = None
        try:
            async with inflight.timeout, aclosing(engine.stream(request)) as deltas:
                async for delta in deltas:
                    if delta.tokens:
                        self._record_output(inflight, output.remaining_seconds)
                    stop_reason = output.append_tokens(delta.tokens, delta.logprobs)
                    if not stop_reason and delta.is_length_limited:
                        stop_reason = StopReason.CONTEXT_LENGTH
                    if stop_reason:
                        break
        except Exception as error:
            if stop_reason:  # only closing the stream failed, and a finished completion must not be continued
                return stop_reason
            if inflight.timeout.expired():
                if inflight.interruption:
                    raise inflight.interruption from None
                return StopReason.TIMEOUT
            if inflight.is_preempted:
                raise RequestPreempted from None
            self._inflight_requests.discard(inflight)
            if self.is_up and engine is self.engine:
                await asyncio.shield(self._start_probe(request))
            raise EngineError(f"{self.name}: {get_first_line(error)}") from None
        finally:
            self._inflight_requests.discard(inflight)
            if inflight.first_token_time is not None:
                output.remaining_seconds -= time.monotonic() - inflight.first_token_time
        if inflight.is_preempted and not stop_reason:
            raise RequestPreempted
        return stop_reason

    async def pause(self) -> bool:
        """Preempt all requests, pause the engine, and return whether it is still up.

        This detects an engine that died while idle, before a broadcast would wait for it. The engine aborts the
        requests itself, so that all sampled tokens are delivered. A finished completion is always delivered in full,
        so dropping the last tokens of unfinished ones would bias the samples toward short completions.
        """
        self.weight_version = None
        for inflight in self._inflight_requests:
            inflight.is_preempted = True
        await self.call_or_replace(self.engine.pause)
        with suppress(TimeoutError):
            async with asyncio.timeout(_DRAIN_TIMEOUT_SECONDS):
                while self._inflight_requests:
                    await asyncio.sleep(_DRAIN_POLL_SECONDS)
        # Any remaining request reached the engine after it had paused.
        self._interrupt_requests(self._inflight_requests, RequestPreempted())
        return self.is_up

    async def call_or_replace(self, engine_method: Callable[[], Awaitable[None]]) -> None:
        """Call `engine_method`, and replace the engine if it raises or exceeds the stall timeout."""
        try:
            async with asyncio.timeout(self._stall_seconds):
                await engine_method()
        except Exception as error:
            self.replace_engine(get_first_line(error))

    def replace_engine(self, reason: str) -> None:
        """Fail the running requests and start a new engine in the background. Do nothing if the replica is down."""
        if not self.is_up:
            return
        log.warning("replacing %s: %s", self.name, reason)
        self.is_up = False
        self.weight_version = None
        self.last_error = reason
        self.replacement_count += 1
        self._interrupt_requests(self._inflight_requests, EngineError(f"{self.name}: {reason}"))
        self._restart_task = asyncio.create_task(self._restart_engine())

    async def close(self) -> None:
        """Cancel the background tasks and close the engine."""
        for task in filter(None, (self._monitor_task, self._probe_task, self._restart_task)):
            task.cancel()
        await self._close_engine()

    def _track_request(self, request: GenerationRequest) -> _InflightRequest:
        if not self._inflight_requests:
            self._last_output_time = time.monotonic()
        inflight = _InflightRequest(request)
        self._inflight_requests.add(inflight)
        if not self._monitor_task or self._monitor_task.done():
            self._monitor_task = asyncio.create_task(self._monitor_stalls())
        return inflight

    def _record_output(self, inflight: _InflightRequest, remaining_seconds: float) -> None:
        """Reset the stall timer, and start the request's generation timeout at its first token."""
        self._last_output_time = time.monotonic()
        if inflight.first_token_time is None:
            inflight.first_token_time = self._last_output_time
            if inflight.timeout.when() is None and math.isfinite(remaining_seconds):
                inflight.timeout.reschedule(asyncio.get_running_loop().time() + remaining_seconds)
        self.on_progress()

    def _interrupt_requests(self, requests: set[_InflightRequest], error: Exception) -> None:
        """Make `generate` raise `error` for those of `requests` that are still running."""
        for inflight in requests & self._inflight_requests:
            if not inflight.timeout.expired():
                inflight.interruption = error
                inflight.timeout.reschedule(0)

    async def _monitor_stalls(self) -> None:
        """Interrupt the requests when none of them receives a token within the stall timeout.

        One request may wait in the engine's queue indefinitely, as long as others receive tokens.
        """
        while self._inflight_requests:
            remaining_seconds = self._last_output_time + self._stall_seconds - time.monotonic()
            if remaining_seconds > 0:
                await asyncio.sleep(remaining_seconds)
                continue
            stalled_requests = set(self._inflight_requests)
            groups = sorted({inflight.request.group for inflight in stalled_requests})[:_MAX_LOGGED_GROUPS]
            message = f"{self.name} produced no token for {self._stall_seconds:g} s"
            log.warning("%s on rows %s", message, ", ".join(map(str, groups)))
            await self._start_probe(next(iter(stalled_requests)).request)
            self._interrupt_requests(stalled_requests, EngineStallError(f"{message} (rollout.stallSeconds)"))
            self._last_output_time = time.monotonic()

    def _start_probe(self, template: GenerationRequest) -> asyncio.Task[None]:
        """Start a health probe unless one is running, and return its task."""
        if not self._probe_task or self._probe_task.done():
            self._probe_task = asyncio.create_task(self._probe_engine(template))
        return self._probe_task

    async def _probe_engine(self, template: GenerationRequest) -> None:
        """Request one token and replace the engine if that fails. This separates engine from request failures."""
        engine = self.engine
        sampling = template.sampling.model_copy(update={"max_new_tokens": 1})
        probe = replace(template, prompt=template.prompt[:1], sampling=sampling, images=None)
        start_time = time.monotonic()
        try:
            async with asyncio.timeout(min(self._stall_seconds, _MAX_PROBE_SECONDS)):
                async for _ in engine.stream(probe):
                    pass
        except TimeoutError:
            is_busy = self._last_output_time > start_time  # a busy engine queues the probe too
            if engine is self.engine and not is_busy:
                self.replace_engine("its health probe timed out")
        except Exception as error:
            if engine is self.engine:
                self.replace_engine(get_first_line(error))

    async def _restart_engine(self) -> None:
        while not self.is_up:
            await self._close_engine()
            try:
                await self.start()
            except Exception as error:
                self.failed_start_count += 1
                self.last_error = get_first_line(error)
                log.warning("%s did not start: %s", self.name, self.last_error)
                multiplier = min(self.failed_start_count, _MAX_BACKOFF_MULTIPLIER)
                await asyncio.sleep(self._restart_backoff_seconds * multiplier)

    async def _close_engine(self) -> None:
        with suppress(Exception):
            await self.engine.close()
