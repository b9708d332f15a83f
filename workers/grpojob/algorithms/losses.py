"""The per-token terms of the objective. Every tensor has one element per trained token."""

import torch
from torch import Tensor

from grpojob_api.spec.algorithm import AlgorithmSpec

# The exponential of a larger log ratio would overflow the float32 gradient norm.
_MAX_LOG_RATIO = 20.0


def compute_token_weights(loss_type: str, lengths: list[int], max_new_tokens: int) -> list[float]:
    """Return the loss weight of one token of each episode, given each episode's count of sampled tokens.

    `lengths` must cover the whole step, so that the gradient does not depend on micro-batches or ranks.
    """
    episode_count = len(lengths)
    match loss_type:
        case "grpo" | "gspo":  # Shao et al. 2024; Zheng et al. 2025
            return [1 / (length * episode_count) for length in lengths]
        case "dr_grpo":  # Liu et al. 2025
            return [1 / (max_new_tokens * episode_count)] * episode_count
        case _:  # dapo, Yu et al. 2025; cispo, MiniMax 2025
            return [1 / sum(lengths)] * episode_count


def compute_policy_loss(
    logprobs: Tensor, log_ratio: Tensor, advantages: Tensor, algorithm: AlgorithmSpec
) -> tuple[Tensor, Tensor]:
    """Return each token's clipped surrogate loss, and whether its ratio was clipped.

    `log_ratio` compares the current policy with the policy before the batch's first update. It is the token's own,
    or for `gspo` the mean over its episode. The gradient flows only through `logprobs`.
    """
    ratio = _compute_ratio(log_ratio.detach() + (logprobs - logprobs.detach()))
    max_ratio = 1 + algorithm.clip_high
    if algorithm.loss == "cispo":  # the clipped ratio is a constant weight, so a clipped token keeps its gradient
        return -ratio.detach().clamp(max=max_ratio) * advantages * logprobs, ratio > max_ratio
    clipped_ratio = torch.where(
        advantages > 0, ratio.clamp(max=max_ratio), ratio.clamp(1 - algorithm.clip_low, algorithm.dual_clip)
    )
    return -clipped_ratio * advantages, clipped_ratio != ratio


def compute_importance_weights(old_logprobs: Tensor, sampler_logprobs: Tensor, algorithm: AlgorithmSpec) -> Tensor:
    """Return the weights that correct for the difference between the sampler and the policy before the update.

    A weight above `algorithm.importanceCap` is truncated to the cap or masked to 0.
    """
    weights = _compute_ratio(old_logprobs - sampler_logprobs)
    cap = algorithm.importance_cap
    return weights.masked_fill(weights > cap, cap if algorithm.importance == "truncate" else 0)


def estimate_kl(logprobs: Tensor, reference_logprobs: Tensor, log_ratio: Tensor) -> Tensor:
    """Return the non-negative k3 estimate of KL(policy || reference), multiplied by the probability ratio.

    Without the ratio, the estimate's gradient would not be the gradient of that divergence.
    """
    reference_log_ratio = reference_logprobs - logprobs
    return (_compute_ratio(reference_log_ratio) - reference_log_ratio - 1) * _compute_ratio(log_ratio)


def _compute_ratio(log_ratio: Tensor) -> Tensor:
    return log_ratio.clamp(max=_MAX_LOG_RATIO).exp()
