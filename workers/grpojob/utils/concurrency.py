"""asyncio helpers for calls that may never return because a peer has failed."""

import asyncio
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from typing import Any


async def gather_or_cancel(*awaitables: Awaitable[Any]) -> list[Any]:
    """Await `awaitables` as `asyncio.gather` does, but cancel the remaining ones when one raises."""
    tasks = [asyncio.ensure_future(awaitable) for awaitable in awaitables]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()


def start_daemon_thread[T](function: Callable[..., T], *args: Any) -> Future[T]:
    """Call `function` in a new thread. Unlike an executor's thread, it blocks neither later calls nor process exit."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def run_function() -> None:
        try:
            future.set_result(function(*args))
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run_function, daemon=True).start()
    return future
