"""The sampling distribution. The embedded engine and the trainer share these functions, so their logprobs agree."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from grpojob.types import Distribution

_VOCABULARY_BLOCK_SIZE = 256


def scale_logits(logits: Tensor, distribution: Distribution, penalty_mask: Tensor | None = None) -> Tensor:
    """Return float32 logits after the repetition penalty on the tokens in `penalty_mask`, then the temperature."""
    logits = logits.float()
    if penalty_mask is not None:
        penalty = distribution.repetition_penalty
        logits = torch.where(penalty_mask, torch.where(logits > 0, logits / penalty, logits * penalty), logits)
    return logits if distribution.temperature in (0, 1) else logits / distribution.temperature


def get_top_k_top_p_mask(logits: Tensor, distribution: Distribution) -> Tensor:
    """Return a mask that is true for the tokens that top-k or top-p excludes."""
    if 0 < distribution.top_k < logits.shape[-1]:
        top_logits = logits.topk(distribution.top_k).values
    else:
        top_logits = logits.sort(descending=True).values
    if distribution.top_p < 1:
        normalized_over = top_logits if distribution.semantics.top_p_after_top_k else logits
        probabilities = (top_logits - normalized_over.logsumexp(-1, keepdim=True)).exp()
        top_logits = top_logits.masked_fill(probabilities.cumsum(-1) - probabilities >= distribution.top_p, torch.inf)
    return logits < top_logits.amin(-1, keepdim=True)


def sample_tokens(logits: Tensor, distribution: Distribution, rows: Tensor, uniforms: Tensor) -> tuple[Tensor, Tensor]:
    """Sample one token from each of `rows` of the scaled `logits`, and return the tokens and their logprobs.

    Each sample inverts the CDF at its entry of `uniforms`, first over blocks of the vocabulary and then within one.
    """
    if distribution.has_truncation:
        logits = logits.masked_fill(get_top_k_top_p_mask(logits, distribution), -torch.inf)
    probabilities = logits.softmax(-1)
    if distribution.temperature == 0:
        tokens = logits.argmax(-1)[rows]
    else:
        padding = -logits.shape[-1] % _VOCABULARY_BLOCK_SIZE
        padded = pad(probabilities, (0, padding)) if padding else probabilities
        blocks = padded.view(len(logits), -1, _VOCABULARY_BLOCK_SIZE)
        block_indices, residuals = _invert_cdf(blocks.sum(-1)[rows], uniforms)
        offsets, _ = _invert_cdf(blocks[rows, block_indices], residuals)
        tokens = (block_indices * _VOCABULARY_BLOCK_SIZE + offsets).clamp_(max=logits.shape[-1] - 1)
    return tokens, probabilities[rows, tokens].log()


def _invert_cdf(weights: Tensor, uniforms: Tensor) -> tuple[Tensor, Tensor]:
    """Return the index that each uniform selects, which never has weight 0, and its relative offset in that entry."""
    cumulative = weights.cumsum(-1, dtype=torch.float64)
    targets = uniforms[:, None].clamp(0, 1 - 1e-12) * cumulative[:, -1:]
    # Only NaN weights give an index out of range.
    indices = torch.searchsorted(cumulative, targets, right=True).clamp_(max=weights.shape[-1] - 1)
    residuals = 1 - (cumulative.gather(1, indices) - targets) / weights.gather(1, indices)
    return indices[:, 0], residuals[:, 0]
