"""The parent's handle on a child process that runs user code, with timeouts and automatic restart."""

import asyncio
import itertools
import pickle
import socket
import sys
from collections.abc import Callable, Sequence
from typing import Any

from grpojob.errors import JobError, enforce_timeout
from grpojob.process_pool import child
from grpojob.process_pool.snapshot import CodeSnapshot
from grpojob.process_pool.types import Call, CallFailure, LoadRequest
from grpojob.process_pool.watchdog import ManagedProcess
from grpojob.utils.redaction import manifest_secrets

LOAD_TIMEOUT_SECONDS = 600
# The child cancels an async call at its timeout. If no result arrives this much later, the call blocks the event loop.
_GRACE_SECONDS = 1.0


class WorkerProcess:
    """Runs calls to `factory(*arguments)` in a child process, and replaces the process after it exits or is killed.

    The factory returns a callable of one argument with a picklable `signature` attribute. Use an instance either with
    `call_sequentially` or with `call_concurrently`, not with both.
    """

    def __init__(self, name: str, factory: Callable[..., Any], *arguments: Any, memory_bytes: int = 0) -> None:
        self.snapshot: CodeSnapshot | None = None
        """The user code. The first process records it, unless it is already set; all later ones import from it."""
        self._name = name
        self._factory = factory
        self._arguments = arguments
        self._memory_bytes = memory_bytes
        self._connection: _ChildConnection | None = None
        self._start_lock = asyncio.Lock()
        self._call_lock = asyncio.Lock()

    async def start(self) -> Any:
        """Start the process unless it is running, and return the callable's `signature`.

        Raise JobError if the factory fails or exceeds LOAD_TIMEOUT_SECONDS.
        """
        return (await self._ensure_running()).signature

    async def call_sequentially(self, calls: Sequence[Call]) -> list[Any]:
        """Run `calls` in order, and return a result or a `CallFailure` for each.

        A timeout or a crash fails only the running call. The remaining calls run in a new process.
        """
        results: list[Any] = []
        async with self._call_lock:
            while remaining_calls := calls[len(results) :]:
                connection = await self._ensure_running()
                futures = connection.submit_calls(remaining_calls, is_concurrent=False)
                for call, future in zip(remaining_calls, futures, strict=True):
                    result = future.result() if future.done() else await connection.wait_for_result(future, call)
                    results.append(result)
                    if isinstance(result, CallFailure) and result.killed:
                        connection.kill()
                        break
        return results

    async def call_concurrently(self, calls: Sequence[Call]) -> list[Any]:
        """Run `calls` concurrently with all other calls, and return a result or a `CallFailure` for each.

        A call that blocks the event loop or crashes the process fails every call in flight.
        """
        connection = await self._ensure_running()
        pairs = zip(connection.submit_calls(calls, is_concurrent=True), calls, strict=True)
        return await asyncio.gather(*(connection.wait_for_result(*pair, _GRACE_SECONDS) for pair in pairs))

    def close(self) -> None:
        """Kill the process and its descendants. Calls in flight get a `CallFailure`."""
        if self._connection:
            self._connection.kill()

    async def _ensure_running(self) -> "_ChildConnection":
        async with self._start_lock:
            if not (self._connection and self._connection.is_usable):
                self.close()
                self._connection = _ChildConnection()
                request = LoadRequest(
                    factory=self._factory,
                    arguments=self._arguments,
                    memory_bytes=self._memory_bytes,
                    secrets=manifest_secrets,
                    snapshot=self.snapshot,
                )
                async with enforce_timeout(LOAD_TIMEOUT_SECONDS, f"{self._name} to load"):
                    loaded_snapshot = await self._connection.load_callable(self._name, request)
                if self.snapshot is None:
                    self.snapshot = loaded_snapshot
            return self._connection


class _ChildConnection:
    """One child process and the socket to it. `child` describes the protocol."""

    signature: Any

    def __init__(self) -> None:
        self._socket, child_socket = socket.socketpair()
        with child_socket:
            self._process = ManagedProcess([sys.executable, "-u", "-P", "-m", child.__name__], child_socket.fileno())
        self._call_ids = itertools.count()
        self._pending_results: dict[int, asyncio.Future[Any]] = {}
        self._reader_task: asyncio.Task[None] | None = None
        self.is_usable = False

    async def load_callable(self, name: str, request: LoadRequest) -> CodeSnapshot:
        reader, self._writer = await asyncio.open_connection(sock=self._socket)
        self._reader_task = asyncio.create_task(self._read_results(reader))
        self._writer.write(pickle.dumps(request))
        result = await self._create_future(next(self._call_ids))
        if isinstance(result, JobError):
            raise result
        if isinstance(result, CallFailure):
            raise JobError(f"{name}: while it was loading, {result.message}")
        self.signature, snapshot = result
        self.is_usable = True
        return dict(snapshot)

    def submit_calls(self, calls: Sequence[Call], *, is_concurrent: bool) -> list[asyncio.Future[Any]]:
        # One pickle per argument: a single pickle would preserve objects that calls share, and user code mutates them.
        encoded_calls = [
            (next(self._call_ids), Call(pickle.dumps(call.argument), call.timeout_seconds)) for call in calls
        ]
        self._writer.write(pickle.dumps((is_concurrent, encoded_calls)))
        return [self._create_future(call_id) for call_id, _ in encoded_calls]

    async def wait_for_result(self, future: asyncio.Future[Any], call: Call, grace_seconds: float = 0) -> Any:
        """Return the result of `call`. On timeout, kill the process and return a `CallFailure`."""
        await asyncio.wait([future], timeout=call.timeout_seconds + grace_seconds)
        if not future.done():  # the result may have arrived while this event loop was too busy to read it
            await asyncio.wait([future], timeout=0.01)
        if future.done():
            return future.result()
        self.kill()
        return CallFailure.from_timeout(call, killed=True)

    def kill(self) -> None:
        self.is_usable = False
        failure = CallFailure(f"its process ended with code {self._process.kill()}", killed=True)
        if self._reader_task:
            self._reader_task.cancel()
            self._writer.transport.abort()
        while self._pending_results:
            _, future = self._pending_results.popitem()
            if not future.done():
                future.set_result(failure)

    def _create_future(self, call_id: int) -> asyncio.Future[Any]:
        return self._pending_results.setdefault(call_id, asyncio.get_running_loop().create_future())

    async def _read_results(self, reader: asyncio.StreamReader) -> None:
        try:
            while True:
                (length,) = child.LENGTH_PREFIX.unpack(await reader.readexactly(child.LENGTH_PREFIX.size))
                call_id, result = pickle.loads(await reader.readexactly(length))
                if not (future := self._pending_results.pop(call_id)).done():
                    future.set_result(result)
        except (EOFError, ConnectionError):
            self.kill()
