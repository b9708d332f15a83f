"""The status of a GRPOJob, and the report through which the head pod supplies it to the operator."""

from datetime import datetime
from enum import StrEnum
from typing import Literal

from pydantic import Field

from grpojob_api.base import StatusSchema

STARTUP_REASONS = ("Initializing", "LoadingData", "VerifyingCheckpoint", "StartingWorkers", "LoadingModel")


class Phase(StrEnum):
    """The lifecycle phase of a job."""

    PENDING = "Pending"
    QUEUED = "Queued"
    RUNNING = "Running"
    RESTARTING = "Restarting"
    SUSPENDED = "Suspended"
    SUCCEEDED = "Succeeded"
    FAILED = "Failed"

    @property
    def is_terminal(self) -> bool:
        """Whether the job has finished. Only an edit of the spec restarts it."""
        return self in (Phase.SUCCEEDED, Phase.FAILED)


class Progress(StatusSchema):
    """The training progress that the head reports."""

    step: int = 0
    """The last finished training step."""
    reward: float | None = None
    """Mean reward of the last finished step."""
    checkpoint_step: int | None = None
    """The step of the latest complete checkpoint, or 0. The first release's worker does not report it."""
    eval_reward: float | None = None
    """Mean reward of the last evaluation."""
    stop_reasons: dict[str, int] = {}
    """Number of training episodes so far, by stop reason."""


class StorageRequest(StatusSchema):
    """The head's request for a larger output volume."""

    required_bytes: int
    """The estimated peak size of the output directory."""
    available_bytes: int
    """The volume's free space plus the current size of the output directory."""
    claim_gib: int
    """The claim size that would be sufficient."""
    blocking: bool
    """Whether the head waits for the expansion before it trains."""

    @property
    def claim_size(self) -> str:
        """`claim_gib` as a Kubernetes quantity."""
        return f"{self.claim_gib}Gi"

    def format_message(self) -> str:
        """Return a message that states the required and the available space."""
        required_gib = self.required_bytes / 2**30
        available_gib = self.available_bytes / 2**30
        return f"the output directory needs up to {required_gib:.2f} GiB, and its volume has {available_gib:.2f} GiB"


class StartupStage(StatusSchema):
    """The head's current stage before the first step. The operator copies it to the status's reason and message."""

    reason: str
    """One of `STARTUP_REASONS`."""
    message: str


class HeadReport(StatusSchema):
    """The report that the head serves while it runs, and writes as its termination message when it exits."""

    progress: Progress | None = None
    error: str | None = None
    storage_request: StorageRequest | None = None
    startup_stage: StartupStage | None = None


class Condition(StatusSchema):
    """A standard Kubernetes status condition."""

    type: str
    """Complete, Failed or Suspended; or a warning, such as CheckpointNotSaved or SpecRejected."""
    status: Literal["True", "False"]
    """Whether the condition is true."""
    reason: str
    """Machine-readable cause of the condition, in CamelCase."""
    message: str = ""
    """Human-readable cause of the condition."""
    observed_generation: int
    """The `metadata.generation` for which the condition was set."""
    last_transition_time: datetime
    """The time at which the condition's `status` last changed."""


class Status(Progress):
    """The observed state of the job."""

    phase: Phase = Phase.PENDING
    """The job's lifecycle phase."""
    reason: str = ""
    """Machine-readable cause of the phase, in CamelCase."""
    message: str = ""
    """Human-readable explanation of why the job is waiting, is restarting or has failed."""
    conditions: list[Condition] = Field(
        [], json_schema_extra={"x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": ["type"]}
    )
    """Standard conditions, for `kubectl wait`."""
    restarts: int = 0
    """Number of attempts that failed or were evicted, and were restarted."""
    restart_causes: dict[str, int] = {}
    """`restarts` by cause. Every cause except `Evicted` is a failure."""
    consecutive_failures: int | None = None
    """Restarts that count toward `backoffLimit`. A newer checkpoint or an edit of the spec resets it."""
    last_failure_step: int | None = None
    """The highest checkpoint step at which an attempt has failed."""
    next_attempt_time: datetime | None = None
    """The time at which the backoff after a failed attempt ends."""
    attempt: int = 1
    """Number of the current attempt, which is one set of pods. Each restart, suspension and spec edit increments it."""
    launched: bool = False
    """Whether every pod of the attempt has been created. After that, a missing pod counts as deleted."""
    image: str | None = None
    """The chart's worker image when the job started. `spec.image` overrides it."""
    claim_name: str | None = None
    """The PersistentVolumeClaim that holds the output directory."""
    start_time: datetime | None = None
    """The time at which the job was first reconciled, or was last resumed or admitted from a queue."""
    pending_since: datetime | None = None
    """The time at which the attempt started to wait for its pods."""
    completion_time: datetime | None = None
    """The time at which the job succeeded or failed."""
    observed_generation: int = 0
    """The `metadata.generation` that the operator last applied."""
    spec_digest: str | None = None
    """Digest of the applied spec's fields that the pods depend on."""
