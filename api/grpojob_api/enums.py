"""Enums whose values appear in the run files, the status and Prometheus labels."""

from enum import StrEnum


class StopReason(StrEnum):
    """The reason that an episode ended."""

    EOS = "eos"
    STOP_STRING = "stop_string"
    LENGTH = "length"
    CONTEXT_LENGTH = "context_length"
    REPETITION = "repetition"
    TIMEOUT = "timeout"
    DONE_TOOL = "done_tool"
    TEXT_ONLY = "text_only"
    MAX_TURNS = "max_turns"
    MAX_TIME = "max_time"
    ABORTED = "aborted"
    ERROR = "error"

    @property
    def is_infrastructure_failure(self) -> bool:
        """Whether the infrastructure ended the episode, so that its completion does not reflect the policy."""
        return self in (StopReason.TIMEOUT, StopReason.ABORTED, StopReason.ERROR)


class Outcome(StrEnum):
    """The result of one judger's call for one episode."""

    OK = "ok"
    SKIPPED = "skipped"
    TIMEOUT = "timeout"
    ERROR = "error"

    @property
    def is_failure(self) -> bool:
        """Whether the call timed out or raised an error."""
        return self in (Outcome.TIMEOUT, Outcome.ERROR)


class Component(StrEnum):
    """The component whose timeout expired."""

    ROLLOUT = "rollout"
    EPISODE = "episode"
    TOOL = "tool"
    JUDGER = "judger"
    WEIGHT_SYNC = "weight_sync"
    STEP = "step"


class Split(StrEnum):
    """The dataset split that an episode belongs to."""

    TRAIN = "train"
    EVAL = "eval"


class RestartCause(StrEnum):
    """The reason that an attempt ended before the job finished."""

    CRASHED = "Crashed"
    OOM_KILLED = "OOMKilled"
    DELETED = "Deleted"
    STALLED = "Stalled"
    EVICTED = "Evicted"
