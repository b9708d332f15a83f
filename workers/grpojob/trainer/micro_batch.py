"""Pack a step's samples into this rank's micro-batches: prefix trees with their loss terms."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from grpojob.distributed.parallel_dims import ParallelDims
from grpojob.models.policy import Policy
from grpojob.models.prefix_tree import Indices, PrefixTree, partition_trees
from grpojob.types import Distribution, Images, Segment, Span, count_sampled_tokens
from grpojob_api.spec.trainer import TrainerSpec

type _TermColumns = dict[str, NDArray[Any]]
"""Arrays with one entry per loss term, by the name of a `LossChunk` field."""

_ROW_FIELDS = ("nodes", "penalty_starts")


@dataclass(frozen=True, kw_only=True)
class Sample:
    """One token sequence of an episode."""

    segment: Segment
    episode_index: int
    advantage: float
    token_weight: float
    """The weight of each sampled token in the step's loss."""


@dataclass(kw_only=True)
class LossChunk:
    """Loss terms that pass through the output head together. A node's token is one term each time it was sampled."""

    distribution: Distribution
    nodes: Tensor
    """For each row of logits, the node that predicts it."""
    penalty_starts: Tensor
    """For each row, the first position whose token the repetition penalty counts."""
    rows: Tensor
    """For each term, its row. The tensors below also have one entry per term."""
    tokens: Tensor
    reported_logprobs: Tensor
    episode_indices: Tensor
    advantages: Tensor
    token_weights: Tensor
    is_current_version: Tensor
    """Whether the token was sampled with the trainer's current weights."""
    # The step's first pass stores these for the later ones.
    old_logprobs: Tensor = field(init=False)
    importance_weights: Tensor = field(init=False)
    reference_logprobs: Tensor = field(init=False)


@dataclass(frozen=True)
class MicroBatch:
    """The input of one forward and backward pass."""

    tree: PrefixTree
    chunks: list[LossChunk]
    """Empty for a padding tree, which only matches the other ranks' collective calls."""
    images: Images | None


@dataclass(frozen=True, kw_only=True)
class StepBatch:
    """This rank's micro-batches of a step, with counts over all ranks."""

    micro_batches: list[MicroBatch]
    token_count: int
    """The number of loss terms."""
    episode_count: int
    unshared_token_count: int
    """The tokens that a forward pass without prefix sharing would compute."""


def build_micro_batches(
    samples: list[Sample], policy: Policy, parallel_dims: ParallelDims, trainer: TrainerSpec, version: int
) -> StepBatch:
    """Return this rank's share of `samples`, which must be the same on every rank. `version` is the policy's."""
    # The last sampled token, and any token after it, predicts no loss term.
    sequences = [sample.segment.tokens[: sample.segment.spans[-1].stop - 1] for sample in samples]
    budget = policy.platform.get_tree_budget(trainer, shares_prefixes=policy.shares_prefixes)
    trees = partition_trees(
        sequences, budget.max_tokens, parallel_dims.dp_rank, parallel_dims.dp_size, budget.shared_prefix_multiple
    )
    return StepBatch(
        micro_batches=[_build_micro_batch(tree, samples, policy, version) for tree in trees],
        token_count=count_sampled_tokens([sample.segment for sample in samples]),
        episode_count=max((sample.episode_index + 1 for sample in samples), default=0),
        unshared_token_count=sum(map(len, sequences)),
    )


def _build_micro_batch(tree: PrefixTree, samples: list[Sample], policy: Policy, version: int) -> MicroBatch:
    terms: dict[Distribution, list[_TermColumns]] = defaultdict(list)
    images = None
    for index, path in tree.paths.items():
        sample = samples[index]
        images = sample.segment.images  # with images, a tree holds one sequence
        for span in sample.segment.spans:
            terms[span.distribution].append(_build_term_columns(sample, span, path, version))
    chunks = [
        chunk
        for distribution, span_columns in terms.items()
        for chunk in _split_into_chunks(distribution, span_columns, len(tree), policy)
    ]
    return MicroBatch(tree, chunks, images)


def _build_term_columns(sample: Sample, span: Span, path: Indices, version: int) -> _TermColumns:
    term_count = len(span.logprobs)
    penalizes_only_completion = span.distribution.has_penalty and not span.distribution.semantics.penalizes_prompt
    return {
        "nodes": path[span.start - 1 : span.stop - 1],
        "penalty_starts": np.full(term_count, span.start if penalizes_only_completion else 0),
        "tokens": sample.segment.tokens[span.start : span.stop].astype(np.int64),
        "reported_logprobs": span.logprobs,
        "episode_indices": np.full(term_count, sample.episode_index),
        "advantages": np.full(term_count, sample.advantage, np.float32),
        "token_weights": np.full(term_count, sample.token_weight, np.float32),
        "is_current_version": np.full(term_count, span.version == version),
    }


def _split_into_chunks(
    distribution: Distribution, span_columns: list[_TermColumns], node_count: int, policy: Policy
) -> list[LossChunk]:
    """Give the terms with the same node and penalty start one row of logits, and split the rows into chunks."""
    columns = {name: np.concatenate([span[name] for span in span_columns]) for name in span_columns[0]}
    row_keys = columns["penalty_starts"] * node_count + columns["nodes"]
    order = row_keys.argsort(kind="stable")
    is_first_in_row = np.diff(row_keys[order], prepend=-1) != 0
    rows = is_first_in_row.cumsum() - 1
    rows_per_chunk = policy.platform.get_chunk_row_count(policy.vocabulary_size)
    term_counts = np.bincount(rows // rows_per_chunk).tolist()

    fields = {"rows": policy.to_tensor(rows % rows_per_chunk).split(term_counts)}
    for name, column in columns.items():
        if name in _ROW_FIELDS:
            fields[name] = policy.to_tensor(column[order[is_first_in_row]]).split(rows_per_chunk)
        else:
            fields[name] = policy.to_tensor(column[order]).split(term_counts)
    return [
        LossChunk(distribution=distribution, **{name: parts[index] for name, parts in fields.items()})
        for index in range(len(term_counts))
    ]
