"""The loss and gradient of one pass over a rank's micro-batches. Every rank makes the same collective calls."""

from collections.abc import Callable
from contextlib import nullcontext

import torch
from torch import Tensor

from grpojob.algorithms.losses import compute_importance_weights, compute_policy_loss, estimate_kl
from grpojob.distributed.parallel_dims import ParallelDims
from grpojob.models.policy import Policy
from grpojob.trainer.activation_checkpointing import prepare_block_options
from grpojob.trainer.logprobs import Logprobs, compute_chunk_logprobs, compute_full_logprobs
from grpojob.trainer.micro_batch import LossChunk, MicroBatch, StepBatch
from grpojob.trainer.stats import UpdateStats
from grpojob_api.spec.job import Spec

_SUMMED_METRICS = ("loss", "kl", "clipped_tokens", "current_version_tokens", "mismatch", "drift", "forward_tokens")


class GradientPass:
    """One forward and backward pass over a step's batch.

    The first pass of a step is on-policy. Its logprobs are also the old policy's, so it stores them in the chunks for
    the later passes, with the importance weights and the reference logprobs.
    """

    def __init__(
        self,
        *,
        policy: Policy,
        reference: Policy | None,
        spec: Spec,
        parallel_dims: ParallelDims,
        batch: StepBatch,
        is_on_policy: bool,
    ) -> None:
        self._policy = policy
        self._reference = reference
        self._spec = spec
        self._parallel_dims = parallel_dims
        self._batch = batch
        self._is_on_policy = is_on_policy
        self._sums = {name: policy.to_tensor(0.0).double() for name in _SUMMED_METRICS}
        self._max_mismatch = policy.to_tensor(0.0)
        self._episode_log_ratios: Tensor | None = None

    def run(self) -> UpdateStats:
        """Accumulate the gradient in the parameters, and return statistics over all ranks."""
        if self._spec.algorithm.loss == "gspo" and not self._is_on_policy:
            self._episode_log_ratios = self._compute_episode_log_ratios()
        for micro_batch in self._batch.micro_batches:
            if self._is_on_policy and self._reference:
                _store_reference_logprobs(self._reference, micro_batch)
            self._run_micro_batch(micro_batch)
        return self._reduce_stats()

    def _run_micro_batch(self, micro_batch: MicroBatch) -> None:
        policy = self._policy
        hidden_gradients = []

        def run_forward() -> Tensor:
            options = prepare_block_options(policy, micro_batch.tree, self._spec)
            with policy.block_executor.use_options(options), policy.autocast():
                hidden_states = policy.compute_hidden_states(micro_batch.tree, images=micro_batch.images)
            hidden_gradients.append(self._backpropagate_head(hidden_states.detach(), micro_batch))
            return hidden_states.clone()  # FSDP warns if the output is a view

        policy.fsdp_root(run_forward).backward(hidden_gradients)
        self._sums["forward_tokens"] += len(micro_batch.tree) if micro_batch.chunks else 0

    def _backpropagate_head(self, hidden_states: Tensor, micro_batch: MicroBatch) -> Tensor:
        """Return the loss's gradient for `hidden_states`, and accumulate the output head's.

        Each chunk has its own backward pass, so its logits are freed before the next chunk's are computed.
        """
        policy = self._policy
        entropy_coef = self._spec.algorithm.entropy_coef
        is_compiled = policy.should_compile(len(micro_batch.tree))
        gradient = torch.zeros_like(hidden_states)
        for chunk in micro_batch.chunks:
            chunk_states = hidden_states[chunk.nodes].requires_grad_()
            with policy.autocast():
                logits = policy.compute_logits(chunk_states)
            logprobs = compute_chunk_logprobs(
                logits, micro_batch.tree, chunk, with_entropy=bool(entropy_coef), is_compiled=is_compiled
            )
            del logits
            loss = self._compute_loss(chunk, logprobs)
            if logprobs.entropy is not None:
                loss = loss - entropy_coef * logprobs.entropy.sum() / self._batch.token_count
            self._accumulate_metric("loss", loss)
            (loss * self._parallel_dims.dp_size).backward()  # FSDP averages the gradient over the ranks
            assert chunk_states.grad is not None
            gradient.index_add_(0, chunk.nodes, chunk_states.grad)
        return gradient

    def _compute_loss(self, chunk: LossChunk, logprobs: Logprobs) -> Tensor:
        algorithm = self._spec.algorithm
        if self._is_on_policy:
            chunk.old_logprobs = logprobs.trained.detach()
            sampler_logprobs = chunk.reported_logprobs + (logprobs.as_sampled - logprobs.as_reported)
            chunk.importance_weights = compute_importance_weights(chunk.old_logprobs, sampler_logprobs, algorithm)
            self._record_logprob_errors(chunk, (logprobs.as_reported - chunk.reported_logprobs).abs())
        token_log_ratios = logprobs.trained - chunk.old_logprobs
        log_ratios = token_log_ratios
        if self._episode_log_ratios is not None:
            log_ratios = self._episode_log_ratios[chunk.episode_indices]
        token_losses, is_clipped = compute_policy_loss(logprobs.trained, log_ratios, chunk.advantages, algorithm)
        self._accumulate_metric("clipped_tokens", is_clipped.sum())
        loss = (token_losses * chunk.importance_weights) @ chunk.token_weights
        if not self._reference:
            return loss
        kl = estimate_kl(logprobs.full, chunk.reference_logprobs, token_log_ratios) @ chunk.token_weights
        self._accumulate_metric("kl", kl)
        return loss + algorithm.kl_coef * kl

    def _record_logprob_errors(self, chunk: LossChunk, errors: Tensor) -> None:
        """Count an error as a mismatch if the engine had the trainer's current weights, and otherwise as drift."""
        mismatches = errors.where(chunk.is_current_version, 0)
        self._max_mismatch = self._max_mismatch.maximum(mismatches.max())
        self._accumulate_metric("current_version_tokens", chunk.is_current_version.sum())
        self._accumulate_metric("mismatch", mismatches.sum())
        self._accumulate_metric("drift", (errors - mismatches).sum())

    def _accumulate_metric(self, name: str, value: Tensor) -> None:
        self._sums[name] += value.detach()

    def _reduce_stats(self) -> UpdateStats:
        totals = self._parallel_dims.all_reduce_sum(torch.stack([*self._sums.values()]))
        sums = dict(zip(_SUMMED_METRICS, totals.tolist(), strict=True))
        max_mismatch = self._parallel_dims.all_reduce_max(self._max_mismatch).item()
        token_count = self._batch.token_count
        current_count = sums["current_version_tokens"]
        forward_count = round(sums["forward_tokens"])
        return UpdateStats(
            loss=sums["loss"],
            kl=sums["kl"],
            clip_fraction=sums["clipped_tokens"] / token_count,
            logprob_mismatch_max=max_mismatch if current_count else None,
            logprob_mismatch_mean=sums["mismatch"] / current_count if current_count else None,
            logprob_drift_mean=sums["drift"] / max(token_count - current_count, 1),
            trained_tokens=token_count,
            forward_tokens=forward_count,
            saved_tokens=self._batch.unshared_token_count - forward_count,
        )

    def _compute_episode_log_ratios(self) -> Tensor:
        """Return each episode's mean log ratio. An episode can span chunks, trees and ranks, so this takes a pass."""
        sums, counts = totals = torch.zeros(2, self._batch.episode_count, device=self._policy.device)
        for micro_batch in self._batch.micro_batches:
            logprobs = _map_chunks(self._policy, micro_batch, _compute_trained_logprobs)
            for chunk, values in zip(micro_batch.chunks, logprobs, strict=True):
                sums.index_add_(0, chunk.episode_indices, values - chunk.old_logprobs)
                counts.index_add_(0, chunk.episode_indices, torch.ones_like(values))
        self._parallel_dims.all_reduce_sum(totals)
        return sums / counts


def _store_reference_logprobs(reference: Policy, micro_batch: MicroBatch) -> None:
    with reference.adapter.disable() if reference.adapter else nullcontext():
        logprobs = _map_chunks(reference, micro_batch, lambda logits, _, chunk: compute_full_logprobs(logits, chunk))
    for chunk, values in zip(micro_batch.chunks, logprobs, strict=True):
        chunk.reference_logprobs = values


def _compute_trained_logprobs(logits: Tensor, micro_batch: MicroBatch, chunk: LossChunk) -> Tensor:
    return compute_chunk_logprobs(logits, micro_batch.tree, chunk).trained


@torch.no_grad()
def _map_chunks(
    policy: Policy, micro_batch: MicroBatch, function: Callable[[Tensor, MicroBatch, LossChunk], Tensor]
) -> list[Tensor]:
    """Run a forward pass without a gradient, and return `function` of each chunk's logits."""

    def run_forward() -> list[Tensor]:
        with policy.autocast():
            hidden_states = policy.compute_hidden_states(micro_batch.tree, images=micro_batch.images)
            return [
                function(policy.compute_logits(hidden_states[chunk.nodes]), micro_batch, chunk)
                for chunk in micro_batch.chunks
            ]

    return policy.fsdp_root(run_forward)
