"""The typed interface through which the driver calls a worker, in a Ray actor or in its own process.

A caller passes the method itself, as in `await client.call(TrainerWorker.step, trajectories)`, so that mypy checks the
arguments and the result, and go-to-definition finds the implementation.
"""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from typing import Concatenate, Protocol, override


class RpcClient[Worker](Protocol):
    """A client of one worker object."""

    async def call[**P, Result](
        self, method: Callable[Concatenate[Worker, P], Awaitable[Result]], /, *args: P.args, **kwargs: P.kwargs
    ) -> Result:
        """Run an async method of the worker, or its override in a subclass. Cancelling the call cancels the method."""

    def share_argument[T](self, value: T) -> T:
        """Return a substitute for `value` in calls to several workers, so that it is serialized only once."""


class LocalClient[Worker](RpcClient[Worker]):
    """The client of a worker in this process."""

    def __init__(self, worker: Worker) -> None:
        self.worker = worker

    @override
    async def call[**P, Result](
        self, method: Callable[Concatenate[Worker, P], Awaitable[Result]], /, *args: P.args, **kwargs: P.kwargs
    ) -> Result:
        result: Result = await getattr(self.worker, method.__name__)(*args, **kwargs)
        return result

    @override
    def share_argument[T](self, value: T) -> T:
        return value


async def call_collective[Worker, **P, Result](
    ranks: Sequence[RpcClient[Worker]],
    lock: asyncio.Lock,
    method: Callable[Concatenate[Worker, P], Awaitable[Result]],
    /,
    *args: P.args,
    **kwargs: P.kwargs,
) -> list[Result]:
    """Call `method` on all `ranks`, and return the results in rank order.

    `lock` serializes such calls, because collectives must run in the same order on every rank.
    """
    async with lock:
        return await asyncio.gather(*(rank.call(method, *args, **kwargs) for rank in ranks))
