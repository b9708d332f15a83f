"""The logprobs of a chunk's sampled tokens, under each distribution that the loss needs."""

from typing import NamedTuple

import torch
from torch import Tensor

from grpojob.models.parallelize import compile_function
from grpojob.models.prefix_tree import PrefixTree
from grpojob.models.sampling import get_top_k_top_p_mask, scale_logits
from grpojob.trainer.micro_batch import LossChunk
from grpojob.types import Distribution


class Logprobs(NamedTuple):
    """One entry per loss term. All are after the temperature; `as_sampled` and `as_reported` have no gradient."""

    full: Tensor
    """Normalized over the whole vocabulary, for the KL term."""
    trained: Tensor
    """Normalized over the tokens that top-k and top-p allow, because importance weights cannot correct truncation."""
    as_sampled: Tensor
    """Like `trained`, with the repetition penalty."""
    as_reported: Tensor
    """What the engine should report. It differs from `as_sampled` if the engine reports before top-k and top-p."""
    entropy: Tensor | None


def compute_full_logprobs(logits: Tensor, chunk: LossChunk) -> Tensor:
    """Return only `Logprobs.full`."""
    return _gather_logprobs(scale_logits(logits, chunk.distribution), chunk)


def compute_chunk_logprobs(
    logits: Tensor, tree: PrefixTree, chunk: LossChunk, *, with_entropy: bool = False, is_compiled: bool = False
) -> Logprobs:
    """Return the logprobs of `chunk`'s tokens. `logits` has one row for each of `chunk.nodes`."""
    distribution = chunk.distribution
    compute = compile_function(compute_token_logprobs) if is_compiled else compute_token_logprobs
    full, entropy = compute(logits, distribution, chunk.rows, chunk.tokens, with_entropy)
    untruncated = full.detach()
    if not (distribution.has_penalty or distribution.has_truncation):
        return Logprobs(full=full, trained=full, as_sampled=untruncated, as_reported=untruncated, entropy=entropy)

    scaled_logits = scale_logits(logits, distribution)
    sampler_logits = scaled_logits.detach()
    if distribution.has_penalty:
        sampler_logits = scale_logits(logits.detach(), distribution, _build_penalty_mask(tree, chunk, logits.shape[-1]))
        untruncated = _gather_logprobs(sampler_logits, chunk)
    if not distribution.has_truncation:
        return Logprobs(full=full, trained=full, as_sampled=untruncated, as_reported=untruncated, entropy=entropy)

    is_excluded = get_top_k_top_p_mask(sampler_logits, distribution)
    is_excluded[chunk.rows, chunk.tokens] = False  # rounding or an update can move a sampled token below the threshold
    trained = _gather_logprobs(scaled_logits.masked_fill(is_excluded, -torch.inf), chunk)
    truncated = trained.detach()
    if distribution.has_penalty:
        truncated = _gather_logprobs(sampler_logits.masked_fill(is_excluded, -torch.inf), chunk)
    as_reported = truncated if distribution.semantics.logprobs_after_truncation else untruncated
    return Logprobs(full=full, trained=trained, as_sampled=truncated, as_reported=as_reported, entropy=entropy)


def compute_token_logprobs(
    logits: Tensor, distribution: Distribution, rows: Tensor, tokens: Tensor, with_entropy: bool
) -> tuple[Tensor, Tensor | None]:
    """Return the logprob of each (row, token) pair over the full vocabulary, and optionally its row's entropy."""
    logprobs = scale_logits(logits, distribution).log_softmax(-1)
    return logprobs[rows, tokens], -(logprobs.exp() * logprobs).sum(-1)[rows] if with_entropy else None


def _gather_logprobs(logits: Tensor, chunk: LossChunk) -> Tensor:
    return logits.log_softmax(-1)[chunk.rows, chunk.tokens]


def _build_penalty_mask(tree: PrefixTree, chunk: LossChunk, vocabulary_size: int) -> Tensor:
    """Return a (row, vocabulary) mask of the tokens that the repetition penalty counts on the path to a row's node."""
    nodes = chunk.nodes[:, None]
    device = nodes.device
    tokens, ends, positions = (torch.from_numpy(array).to(device) for array in (tree.tokens, tree.ends, tree.positions))
    is_on_path = (torch.arange(len(tree), device=device) <= nodes) & (nodes < ends)
    is_counted = is_on_path & (positions >= chunk.penalty_starts[:, None])
    # The extra column receives the nodes that are not counted.
    mask = torch.zeros(len(nodes), vocabulary_size + 1, dtype=torch.bool, device=device)
    return mask.scatter_(1, tokens.where(is_counted, vocabulary_size), True)[:, :-1]
