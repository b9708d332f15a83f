"""The entry point of a `WorkerProcess`'s child: builds one callable, then serves calls to it.

Standard input carries pickles: a `LoadRequest`, then any number of `(is_concurrent, [(call_id, Call), ...])`. Standard
output carries pickles of `(call_id, result)`, each after a `LENGTH_PREFIX`. The result of loading has call id 0.
"""

import asyncio
import inspect
import os
import pickle
import resource
import struct
import sys
from dataclasses import replace
from typing import Any

from grpojob.errors import JobError
from grpojob.process_pool.limits import MAX_RESULT_BYTES
from grpojob.process_pool.snapshot import finder
from grpojob.process_pool.types import Call, CallFailure, LoadRequest
from grpojob.process_pool.user_code import format_user_exception, is_service_outage
from grpojob.utils.redaction import register_secrets

LENGTH_PREFIX = struct.Struct("!Q")


class _CallServer:
    def __init__(self) -> None:
        self._input = os.fdopen(os.dup(0), "rb")
        self._output = os.fdopen(os.dup(1), "wb")
        # User code may read standard input and print, which must not disturb the protocol.
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(2, 1)

    def serve_calls(self) -> None:
        request: LoadRequest = pickle.load(self._input)
        register_secrets(request.secrets)
        if request.snapshot is not None:
            finder.restore_snapshot(request.snapshot)
        try:
            self._target = request.factory(*request.arguments)
        except JobError as error:
            return self._write_message(pickle.dumps((0, error)))
        if request.memory_bytes and sys.platform == "linux":
            _limit_memory_growth(request.memory_bytes)
        self._write_message(pickle.dumps((0, (self._target.signature, finder.snapshot))))
        # All calls share one event loop, so async code keeps its connections. Synchronous code runs outside the loop,
        # so it can start its own.
        with asyncio.Runner() as runner:
            while True:
                is_concurrent, calls = pickle.load(self._input)
                if is_concurrent:
                    runner.run(self._serve_concurrently(calls))
                for call_id, call in calls:
                    result = self._start_call(call)
                    if inspect.iscoroutine(result):
                        result = runner.run(await_with_timeout(result, call))
                    self._send_result(call_id, result)

    async def _serve_concurrently(self, calls: list[tuple[int, Call]]) -> None:
        """Run `calls` and all later calls as tasks. This never returns."""

        async def serve_call(call_id: int, call: Call) -> None:
            result = self._start_call(call)
            if inspect.iscoroutine(result):
                result = await await_with_timeout(result, call)
            self._send_result(call_id, result)

        async with asyncio.TaskGroup() as tasks:
            while True:
                for call_id, call in calls:
                    tasks.create_task(serve_call(call_id, call))
                _, calls = await asyncio.to_thread(pickle.load, self._input)

    def _start_call(self, call: Call) -> Any:
        """Return the result, a `CallFailure`, or a coroutine that yields the result."""
        try:
            return self._target(pickle.loads(call.argument))
        except (Exception, SystemExit) as error:
            return _convert_exception(error)

    def _send_result(self, call_id: int, result: Any) -> None:
        message = pickle.dumps((call_id, result))
        if len(message) > MAX_RESULT_BYTES:
            failure = CallFailure(f"the result is {len(message) >> 20} MiB; the limit is {MAX_RESULT_BYTES >> 20} MiB")
            message = pickle.dumps((call_id, failure))
        self._write_message(message)

    def _write_message(self, message: bytes) -> None:
        self._output.write(LENGTH_PREFIX.pack(len(message)) + message)
        self._output.flush()


async def await_with_timeout(coroutine: Any, call: Call) -> Any:
    """Return the result of `coroutine`, or a `CallFailure` if it raises or exceeds the timeout of `call`."""
    try:
        async with asyncio.timeout(call.timeout_seconds) as timeout:
            return await coroutine
    except (Exception, SystemExit, asyncio.CancelledError) as error:
        if timeout.expired():  # it may have been waiting to retry an unavailable service
            return replace(CallFailure.from_timeout(call, killed=False), is_outage=is_service_outage(error))
        return _convert_exception(error)


def _convert_exception(error: BaseException) -> CallFailure:
    return CallFailure(
        format_user_exception(error), killed=isinstance(error, MemoryError), is_outage=is_service_outage(error)
    )


def _limit_memory_growth(extra_bytes: int) -> None:
    import psutil

    _, hard_limit = resource.getrlimit(resource.RLIMIT_DATA)
    if hard_limit == resource.RLIM_INFINITY:
        resource.setrlimit(resource.RLIMIT_DATA, (psutil.Process().memory_info().data + extra_bytes, hard_limit))


if __name__ == "__main__":
    try:
        _CallServer().serve_calls()
    except* (EOFError, ConnectionError):  # the parent has exited
        os._exit(0)
