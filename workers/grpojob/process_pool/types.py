"""The messages between a `WorkerProcess` and its child process."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from grpojob.process_pool.snapshot import CodeSnapshot
from grpojob.utils.redaction import ManifestSecrets


class LoadRequest(NamedTuple):
    """The first message to a child process, which builds `factory(*arguments)`."""

    factory: Callable[..., Any]
    arguments: tuple[Any, ...]
    memory_bytes: int
    """The limit on memory growth after loading, on Linux. 0 means no limit."""
    secrets: ManifestSecrets
    snapshot: CodeSnapshot | None
    """The user code to import from. With None, the child reads the files and records a snapshot."""


class Call(NamedTuple):
    """One invocation of the callable that a child process has loaded."""

    argument: Any
    timeout_seconds: float


@dataclass(frozen=True)
class CallFailure:
    """The result of a call that raised an exception, timed out or lost its process."""

    message: str
    timed_out: bool = False
    killed: bool = False
    """The process exited or must be killed, so the next call needs a new one."""
    is_outage: bool = False
    """The call failed because a service was unavailable."""

    @classmethod
    def from_timeout(cls, call: Call, *, killed: bool) -> Self:
        """Return the failure of a call that exceeded its timeout."""
        return cls(f"no result after {call.timeout_seconds:g} s", timed_out=True, killed=killed)
