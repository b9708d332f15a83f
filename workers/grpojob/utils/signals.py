"""Converts a termination signal into an exception at the next point where the run's state is consistent."""

import asyncio
import logging
import signal
from collections.abc import Coroutine
from typing import Any, Self

from grpojob.errors import JobError

log = logging.getLogger(__name__)
_ABORT_SIGNALS = (signal.SIGINT, signal.SIGTERM)
# A closed terminal sends SIGHUP twice, and batch schedulers repeat their warnings, so these never abort a save.
_NOTICE_SIGNALS = (signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU)
PROCESS_GROUP_SIGNALS = (signal.SIGTERM, *_NOTICE_SIGNALS)
"""Trainer processes block these, so that they can still save when the whole process group is signaled."""


class ShutdownRequested(JobError):
    """The process has received a termination signal. The exit code is 128 plus the signal's number."""

    def __init__(self, signal_number: int) -> None:
        super().__init__(f"stopped by {signal.Signals(signal_number).name}; run it again to resume")
        self.exit_code = 128 + signal_number


class GracefulStop:
    """Defers termination signals to `run_interruptible`, within a `with` block on the running event loop.

    After the first signal, SIGINT and SIGTERM end the process immediately.
    """

    def __enter__(self) -> Self:
        self._loop = asyncio.get_running_loop()
        self._received_signal: asyncio.Future[int] = self._loop.create_future()
        # `nohup` ignores SIGHUP so that the process continues.
        notice_signals = [notice for notice in _NOTICE_SIGNALS if signal.getsignal(notice) != signal.SIG_IGN]
        self._handled_signals = [*_ABORT_SIGNALS, *notice_signals]
        for signal_number in self._handled_signals:
            self._loop.add_signal_handler(signal_number, self._handle_signal, signal_number)
        return self

    def __exit__(self, *_: object) -> None:
        for signal_number in self._handled_signals:
            self._loop.remove_signal_handler(signal_number)

    async def run_interruptible[T](self, coroutine: Coroutine[Any, Any, T]) -> T:
        """Run `coroutine`, which must be safe to cancel.

        Cancel it and raise `ShutdownRequested` if a signal has arrived, or arrives before it finishes.
        """
        task = asyncio.create_task(coroutine)
        futures: list[asyncio.Future[Any]] = [task, self._received_signal]
        await asyncio.wait(futures, return_when=asyncio.FIRST_COMPLETED)
        if task.done():
            return task.result()
        task.cancel()
        await asyncio.wait([task])
        raise ShutdownRequested(self._received_signal.result())

    def _handle_signal(self, signal_number: int) -> None:
        if self._received_signal.done():
            return
        self._received_signal.set_result(signal_number)
        for abort_signal in _ABORT_SIGNALS:
            self._loop.remove_signal_handler(abort_signal)
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        log.info("saving the last finished step; a further SIGINT or SIGTERM exits immediately")
