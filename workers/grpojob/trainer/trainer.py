"""The training step of one rank: forward and backward passes over prefix trees, then AdamW."""

import math
from pathlib import Path
from typing import Any

import torch

from grpojob.algorithms.losses import compute_token_weights
from grpojob.checkpoint.export import export_full_model, export_lora_adapter
from grpojob.checkpoint.tensor_io import load_shards, save_shards
from grpojob.distributed.parallel_dims import ParallelDims
from grpojob.errors import JobError
from grpojob.models.policy import Policy
from grpojob.trainer.forward_backward import GradientPass
from grpojob.trainer.micro_batch import Sample, StepBatch, build_micro_batches
from grpojob.trainer.stats import UpdateStats
from grpojob.types import Trajectory, count_sampled_tokens
from grpojob_api.spec.job import Spec
from grpojob_api.spec.trainer import TrainerSpec

# In nats per token. Rounding in bfloat16 gives hundredths; different weights or tokens give several.
_MAX_LOGPROB_MISMATCH = 0.5


class Trainer:
    """Owns one rank's optimizer. Every rank must call each method, with the same arguments."""

    def __init__(
        self, policy: Policy, spec: Spec, reference: Policy | None = None, parallel_dims: ParallelDims | None = None
    ) -> None:
        """Train `policy`. `reference` is the KL term's model; with LoRA it is `policy` itself."""
        self.policy = policy
        self.reference = reference
        self.parallel_dims = parallel_dims or ParallelDims()
        self._spec = spec
        self.version = 0
        """The number of finished steps."""
        # The master weights. After a failed pass, an FSDP model's own parameters can be unsharded copies.
        self._parameters = policy.get_trainable_parameters()
        self._is_partly_updated = False
        self.optimizer = torch.optim.AdamW(
            self._parameters.values(), lr=spec.trainer.learning_rate, weight_decay=spec.trainer.weight_decay, fused=True
        )

    def step(self, trajectories: list[Trajectory]) -> UpdateStats:
        """Run `algorithm.updatesPerBatch` optimizer updates on the whole step's `trajectories`.

        The statistics describe the first, on-policy update, except that `clip_fraction` describes the last. An update
        whose gradient is not finite is skipped. Raise JobError if the samples do not come from this model.
        """
        batch = self.build_step_batch(trajectories)
        learning_rate = compute_learning_rate(self.version + 1, self._spec.trainer)
        self.optimizer.param_groups[0]["lr"] = learning_rate
        step_stats = UpdateStats()
        for update_index in range(self._spec.algorithm.updates_per_batch if batch.token_count else 0):
            update_stats = self.compute_gradients(batch, is_on_policy=update_index == 0)
            if update_index == 0:
                _check_logprob_mismatch(update_stats)
                step_stats = update_stats
            step_stats.clip_fraction = update_stats.clip_fraction
            update_stats.grad_norm = self._clip_gradients()
            if math.isfinite(update_stats.grad_norm):
                self._is_partly_updated = True
                self.optimizer.step()
            else:
                step_stats.skipped_updates += 1
            self.optimizer.zero_grad()
        self.version += 1
        self._is_partly_updated = False
        step_stats.learning_rate = learning_rate
        return step_stats

    def get_finished_step(self) -> int | None:
        """Return the step that produced the weights, or None if a step failed after changing them."""
        return None if self._is_partly_updated else self.version

    def build_step_batch(self, trajectories: list[Trajectory]) -> StepBatch:
        """Pack this rank's share of `trajectories`. Raise JobError if a token exceeds `algorithm.maxStaleness`."""
        algorithm = self._spec.algorithm
        trajectories = [trajectory for trajectory in trajectories if trajectory.segments]
        lengths = [count_sampled_tokens(trajectory.segments) for trajectory in trajectories]
        max_new_tokens = self._spec.rollout.sampling.max_new_tokens
        token_weights = compute_token_weights(algorithm.loss, lengths, max_new_tokens) if lengths else []
        samples = [
            Sample(segment=segment, episode_index=index, advantage=trajectory.advantage, token_weight=token_weight)
            for index, (trajectory, token_weight) in enumerate(zip(trajectories, token_weights, strict=True))
            # Any other trajectory has a zero gradient. It still counts in the normalization of `token_weights`.
            if trajectory.advantage or self.reference or algorithm.entropy_coef
            for segment in trajectory.segments
        ]
        self._check_staleness(samples)
        return build_micro_batches(samples, self.policy, self.parallel_dims, self._spec.trainer, self.version)

    def compute_gradients(self, batch: StepBatch, *, is_on_policy: bool = True) -> UpdateStats:
        """Accumulate the gradient of `batch` in the parameters. The first call for a batch must be on-policy."""
        return GradientPass(
            policy=self.policy,
            reference=self.reference,
            spec=self._spec,
            parallel_dims=self.parallel_dims,
            batch=batch,
            is_on_policy=is_on_policy,
        ).run()

    def save_checkpoint(self, directory: Path) -> None:
        """Write this rank's shard of the weights and the optimizer state."""
        save_shards(directory, weights=self._parameters, optimizer=self.optimizer, rank=self.parallel_dims.rank)

    def load_checkpoint(self, directory: Path) -> None:
        """Restore the weights, the optimizer state and `version` from a checkpoint with any number of shards."""
        self.version = load_shards(
            directory,
            weights=self._parameters,
            optimizer=self.optimizer,
            rank=self.parallel_dims.rank,
            rank_count=self.parallel_dims.world_size,
        )

    def export_model(self, base_model_directory: Path, output_directory: Path, **options: Any) -> None:
        """Write the full model, with any adapter merged. `options` are passed to `export_full_model`."""
        export_full_model(
            self.policy,
            base_model_directory,
            output_directory,
            rank=self.parallel_dims.rank,
            context_tokens=self._spec.rollout.max_context_tokens,
            **options,
        )

    def export_adapter(self, output_directory: Path, dtype: torch.dtype = torch.float32) -> None:
        """Write the LoRA adapter in peft's format."""
        export_lora_adapter(self.policy, output_directory, rank=self.parallel_dims.rank, dtype=dtype)

    def _clip_gradients(self) -> float:
        """Clip the gradient to `trainer.maxGradNorm`, and return its norm before clipping."""
        norm = torch.nn.utils.clip_grad_norm_(list(self._parameters.values()), self._spec.trainer.max_grad_norm)
        return self.policy.fsdp_root.gather_full_tensor(norm, torch.float32).item()

    def _check_staleness(self, samples: list[Sample]) -> None:
        max_staleness = self._spec.algorithm.max_staleness
        versions = {span.version for sample in samples for span in sample.segment.spans}
        if invalid_versions := [version for version in versions if not 0 <= self.version - version <= max_staleness]:
            raise JobError(
                f"step {self.version + 1} received tokens from weight version {min(invalid_versions)}; expected a "
                f"version from {max(self.version - max_staleness, 0)} to {self.version} "
                f"(algorithm.maxStaleness={max_staleness})"
            )


def compute_learning_rate(step: int, trainer: TrainerSpec) -> float:
    """Return the learning rate of `step`, counted from 1. The schedule has no state, and never gives a factor of 0."""
    if step <= trainer.warmup_steps:
        return trainer.learning_rate * step / trainer.warmup_steps
    progress = (step - 1 - trainer.warmup_steps) / max(trainer.steps - trainer.warmup_steps, 1)
    factors = {"constant": 1.0, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}
    return trainer.learning_rate * factors[trainer.schedule]


def _check_logprob_mismatch(stats: UpdateStats) -> None:
    if (stats.logprob_mismatch_mean or 0) > _MAX_LOGPROB_MISMATCH:
        raise JobError(
            f"the engine's logprobs differ from the trainer's by {stats.logprob_mismatch_mean:.2f} nats per token "
            f"(limit {_MAX_LOGPROB_MISMATCH}), so the two are not running the same model; check rollout.engineArgs"
        )
