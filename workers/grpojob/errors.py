"""Expected failures, which end a run with one message and no traceback."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from grpojob_api.constants import USER_ERROR_EXIT_CODE
from grpojob_api.enums import Component


class JobError(Exception):
    """A failure that a rerun may recover from. The process exits with `exit_code`."""

    exit_code = 1


class UserError(JobError):
    """An invalid input. A retry cannot succeed, so the operator does not restart the job."""

    exit_code = USER_ERROR_EXIT_CODE


class JobTimeoutError(JobError):
    """An operation that the run depends on has timed out. `component` labels it in the timeout metric."""

    def __init__(self, message: str, component: Component | None = None) -> None:
        super().__init__(message)
        self.component = component


@asynccontextmanager
async def enforce_timeout(
    timeout_seconds: float, description: str, component: Component | None = None
) -> AsyncIterator[asyncio.Timeout]:
    """Cancel the block after `timeout_seconds`, and raise `JobTimeoutError`: "waited N s for `description`".

    A `TimeoutError` that the block itself raises propagates unchanged.
    """
    try:
        async with asyncio.timeout(timeout_seconds) as timeout:
            yield timeout
    except TimeoutError:
        if not timeout.expired():
            raise
        raise JobTimeoutError(f"waited {timeout_seconds:g} s for {description}", component) from None


def get_first_line(error: BaseException) -> str:
    """Return the first line of the error's message, or its type name if the message is empty."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


def format_error(error: BaseException) -> str:
    """Return a one-line summary of an unexpected error: its type name and the first line of its message."""
    return f"{type(error).__name__}: {get_first_line(error)}"
