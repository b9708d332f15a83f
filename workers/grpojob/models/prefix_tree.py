"""Prefix trees, which pack token sequences into one row with no padding and each shared prefix once."""

import math
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import median_high
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from grpojob.types import Tokens

type Indices = NDArray[np.int64]


@dataclass(frozen=True, kw_only=True)
class PrefixTree:
    """Nodes are in depth-first order, so node `j` is node `i` or its ancestor exactly when `j <= i < ends[j]`."""

    tokens: Indices
    positions: Indices
    ends: Indices
    paths: dict[int, Indices]
    """The nodes of each sequence, by the sequence's index in the input, in depth-first order."""

    def __len__(self) -> int:
        return len(self.tokens)


class _SortedSequence(NamedTuple):
    input_index: int
    length: int
    shared_length: int
    """The length of its common prefix with the previous sequence."""


@dataclass
class _TreePlan:
    members: list[tuple[int, int]]
    """Each sequence's input index, and the length of its common prefix with the previous member."""
    node_count: int


def pack_trees(sequences: Sequence[Tokens], max_tokens: int) -> Iterator[PrefixTree]:
    """Yield trees of at most `max_tokens` nodes. A longer sequence gets its own tree, so with 0 every sequence does."""
    return (_build_tree(sequences, plan) for plan in _plan_trees(_sort_sequences(sequences), max_tokens))


def partition_trees(
    sequences: Sequence[Tokens], max_tokens: int, dp_rank: int, dp_size: int, shared_prefix_multiple: int = 0
) -> list[PrefixTree]:
    """Partition `sequences` into prefix trees and return those of `dp_rank`.

    Every rank gets the same tree count, because FSDP collectives must match; a rank with too few gets one-node trees
    with no paths. The maximum tree size is minimized. `max_tokens` is raised to `shared_prefix_multiple` times the
    median shared prefix, which smaller trees would compute many times.
    """
    sorted_sequences = _sort_sequences(sequences)
    median_prefix_length = median_high([0, *(sequence.shared_length for sequence in sorted_sequences[1:])])
    max_tokens = max(max_tokens, shared_prefix_multiple * median_prefix_length)
    trees_per_rank = math.ceil(len(_plan_trees(sorted_sequences, max_tokens)) / dp_size)

    def is_sufficient(token_limit: int) -> bool:
        return len(_plan_trees(sorted_sequences, token_limit)) <= trees_per_rank * dp_size

    plans = _plan_trees(sorted_sequences, bisect_left(range(max_tokens), True, key=is_sufficient))
    local_plans = sorted(plans, key=lambda plan: -plan.node_count)[dp_rank::dp_size]
    padding_tree = PrefixTree(
        tokens=np.zeros(1, np.int64), positions=np.zeros(1, np.int64), ends=np.ones(1, np.int64), paths={}
    )
    trees = [_build_tree(sequences, plan) for plan in local_plans]
    return trees + [padding_tree] * (trees_per_rank - len(trees))


def _sort_sequences(sequences: Sequence[Tokens]) -> list[_SortedSequence]:
    """Sort lexicographically, so that each sequence is adjacent to the one with which it shares the longest prefix."""
    order = sorted(range(len(sequences)), key=lambda index: sequences[index].tobytes())
    shared_lengths = [0, *(_count_common_prefix(sequences[left], sequences[right]) for left, right in pairwise(order))]
    return [
        _SortedSequence(index, len(sequences[index]), shared_length)
        for index, shared_length in zip(order, shared_lengths, strict=False)
    ]


def _plan_trees(sorted_sequences: list[_SortedSequence], max_tokens: int) -> list[_TreePlan]:
    plans: list[_TreePlan] = []
    for index, length, shared_length in sorted_sequences:
        if plans and plans[-1].node_count + length - shared_length <= max_tokens:
            plans[-1].members.append((index, shared_length))
            plans[-1].node_count += length - shared_length
        else:
            plans.append(_TreePlan([(index, 0)], length))
    return plans


def _build_tree(sequences: Sequence[Tokens], plan: _TreePlan) -> PrefixTree:
    suffixes = [sequences[index][shared_length:] for index, shared_length in plan.members]
    tokens = np.concatenate(suffixes).astype(np.int64)
    positions = np.empty_like(tokens)
    ends = np.empty_like(tokens)
    paths: dict[int, Indices] = {}
    path = np.empty(0, np.int64)
    node_count = 0
    for index, shared_length in plan.members:
        new_nodes = np.arange(node_count, node_count + len(sequences[index]) - shared_length)
        node_count += len(new_nodes)
        path = paths[index] = np.concatenate([path[:shared_length], new_nodes])
        positions[new_nodes] = np.arange(shared_length, len(path))
        ends[path] = node_count
    return PrefixTree(tokens=tokens, positions=positions, ends=ends, paths=paths)


def _count_common_prefix(first: Tokens, second: Tokens) -> int:
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if len(differences) else length
