"""The GRPOJob manifest and the top level of its spec."""

from typing import Any, Literal

from pydantic import ConfigDict, Field, field_validator

from grpojob_api.base import Schema
from grpojob_api.constants import MODEL_LOAD_TIMEOUT_SECONDS
from grpojob_api.spec.algorithm import AlgorithmSpec
from grpojob_api.spec.checkpoint import CheckpointSpec
from grpojob_api.spec.data import DataSpec
from grpojob_api.spec.evaluation import EvaluationSpec
from grpojob_api.spec.fields import Count
from grpojob_api.spec.judgers import JudgerSpec
from grpojob_api.spec.logging import LoggingSpec
from grpojob_api.spec.model import ModelSpec
from grpojob_api.spec.pod import HeadSpec, PodSettings
from grpojob_api.spec.rollout import RolloutSpec
from grpojob_api.spec.sampling import SamplingSpec
from grpojob_api.spec.storage import FilesSpec, StorageSpec
from grpojob_api.spec.trainer import TrainerSpec

NAME_PATTERN = r"^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$"
"""A DNS subdomain, as for any Kubernetes object."""
MAX_NAME_LENGTH = 52
"""The name of the job's Service adds a prefix and a suffix to the job's name, and is limited to 63 characters."""


class Spec(Schema):
    """The model, the data, the rewards, the training settings and the pods of the job."""

    seed: int = Field(0, ge=0)
    """Seed of the data order and of sampling."""
    model: ModelSpec
    """The model to train."""
    data: DataSpec
    """The datasets of prompts and labels."""
    rollout: RolloutSpec = RolloutSpec()
    """The inference engine and the generation settings."""
    judgers: list[JudgerSpec] = Field(
        min_length=1,
        max_length=32,
        json_schema_extra={"x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": ["name"]},
    )
    """The reward functions that score each completion."""
    algorithm: AlgorithmSpec = AlgorithmSpec()
    """The loss and the advantage estimator."""
    trainer: TrainerSpec = TrainerSpec()
    """The optimizer, the batch size and the trainer pods."""
    evaluation: EvaluationSpec = EvaluationSpec()
    """The schedule and the sampling parameters for `data.eval`."""
    checkpoint: CheckpointSpec = CheckpointSpec()
    """The checkpoint schedule and retention."""
    logging: LoggingSpec = LoggingSpec()
    """Experiment trackers that also receive the metrics."""
    image: str = ""
    """Cluster only. The image of the job's pods. Empty: the chart's worker image, pinned when the job starts."""
    pod: PodSettings = PodSettings()
    """Cluster only. Settings for all of the job's pods."""
    head: HeadSpec = HeadSpec()
    """Cluster only. The head pod."""
    files: FilesSpec | None = None
    """Cluster only. The pods' working directory, against which relative paths are resolved."""
    storage: StorageSpec = StorageSpec()
    """Cluster only. The volume that holds the output directory."""
    suspend: bool = False
    """Cluster only. True saves a checkpoint and terminates the pods; false resumes the job."""
    backoff_limit: int = Field(3, ge=0)
    """Cluster only. Maximum restarts of failed attempts without a newer checkpoint. Preemptions do not count."""
    active_deadline_seconds: Count | None = None
    """Cluster only. The job saves a checkpoint and fails this long after it started, resumed or left a queue."""
    startup_deadline_seconds: Count = 3600
    """Cluster only. The job fails if an attempt's pods are not all running after this long, excluding queue time."""
    progress_deadline_seconds: int | None = Field(None, ge=10)
    """Cluster only. An attempt fails if no episode or phase ends for this long. Unset: twice the longest timeout."""
    ttl_seconds_after_finished: int | None = Field(None, ge=0)
    """Cluster only. The job is deleted this long after it has succeeded or failed. Its claim is kept."""
    termination_grace_period_seconds: Count = 300
    """Cluster only. Time that the head and the trainers have after SIGTERM to finish the update and checkpoint."""

    @field_validator("judgers")
    @classmethod
    def _check_unique_names(cls, judgers: list[JudgerSpec]) -> list[JudgerSpec]:
        names = [judger.name for judger in judgers]
        if duplicate_names := [name for name in names if names.count(name) > 1]:
            raise ValueError(f"duplicate judger name {duplicate_names[0]!r}; give each judger a unique name")
        return judgers

    @property
    def progress_timeout_seconds(self) -> float:
        """The time without progress after which an attempt is stalled: `progress_deadline_seconds` or its default."""
        rollout = self.rollout
        max_timeout_seconds = max(
            MODEL_LOAD_TIMEOUT_SECONDS,
            self.trainer.timeout_seconds,
            rollout.timeout_seconds or 0,
            rollout.weight_sync_timeout_seconds,
            rollout.agent.max_time_seconds if rollout.agent else 0,
        )
        return self.progress_deadline_seconds or 2 * max_timeout_seconds

    @property
    def eval_sampling(self) -> SamplingSpec:
        """`evaluation.sampling`, with each field that is None taken from `rollout.sampling`."""
        sampling = self.evaluation.sampling
        inherited_values = {name: getattr(self.rollout.sampling, name) for name, value in sampling if value is None}
        return sampling.model_copy(update=inherited_values)


class Metadata(Schema):
    """The object's metadata. Only the name is validated; Kubernetes owns the other fields."""

    model_config = ConfigDict(extra="ignore")

    name: str = Field(pattern=NAME_PATTERN, max_length=MAX_NAME_LENGTH)


class GRPOJob(Schema):
    """A job that trains a language model with GRPO, on one machine or on a cluster."""

    api_version: Literal["grpojob.dev/v1alpha1"]
    kind: Literal["GRPOJob"]
    metadata: Metadata
    spec: Spec
    status: Any = Field(None, exclude=True)  # Accepted so that the output of `kubectl get -o yaml` is a valid manifest.
