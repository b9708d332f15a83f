"""The generation request, its result, and the interface of a generation backend."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Protocol

from grpojob.types import Images, Span, Tokens
from grpojob_api.enums import StopReason
from grpojob_api.spec.sampling import RepetitionDetectionSpec, SamplingSpec


@dataclass(frozen=True)
class GenerationRequest:
    """A request for one completion."""

    prompt: Tokens
    sampling: SamplingSpec
    stop_ids: frozenset[int]
    seed: int
    timeout_seconds: float
    """Maximum generation time, summed over weight updates and retries; may be infinite. A timeout keeps the tokens."""
    repetition_detection: RepetitionDetectionSpec
    group: int = 0
    """Routing key. Requests with the same key go to the same replica, to share its prefix cache."""
    images: Images | None = None
    may_continue: bool = False
    """Whether another turn of the same episode may follow."""


@dataclass(frozen=True)
class Completion:
    """The tokens sampled for one request."""

    tokens: Tokens
    """Includes the stop token, if one was sampled."""
    spans: list[Span]
    """Logprobs, at positions after the prompt. A retry or a weight update starts a new span."""
    stop_reason: StopReason
    error: str | None = None


class RolloutBackend(Protocol):
    """Generates completions. Implemented by `EnginePool` and `EmbeddedScheduler`."""

    on_progress: Callable[[], None]
    """Called when an engine produces tokens."""

    @property
    def replacement_count(self) -> int:
        """The number of engines replaced since the start."""

    @property
    def inflight_count(self) -> int:
        """The number of requests that are queued in an engine or running."""

    @property
    def replica_health(self) -> list[bool]:
        """Whether each replica is up."""

    def track_episode(self) -> AbstractContextManager[None]:
        """Return a context that the caller holds for as long as its episode may send another request."""

    async def generate(self, request: GenerationRequest) -> Completion:
        """Generate one completion. Concurrent calls are batched, and cancelling a call aborts its request."""
