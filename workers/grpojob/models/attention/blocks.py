"""Partition a prefix tree into blocks of queries, each with the keys that it attends to."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from grpojob.models.prefix_tree import PrefixTree


@dataclass(frozen=True, kw_only=True)
class AttentionLimits:
    """Thresholds that trade speed for memory in tree attention. None of them changes the result."""

    max_merged_queries: int = 160
    """Short branches share an SDPA call up to this size. In a larger block, masked scores waste too much work."""
    max_masked_queries: int = 1024
    """The largest SDPA block that needs a mask."""
    max_saved_mask_entries: int = 1 << 25
    """Above this total, SDPA recomputes its masks and its copies of keys and values in the backward pass."""
    max_saved_key_copies: int = 8
    """SDPA also recomputes them if it reads more than this many keys per node."""
    keys_per_flash_call: int = 1 << 18
    """A tree that needs several FlashAttention calls recomputes its copies of keys and values in the backward pass."""


@dataclass(frozen=True)
class AttentionBlock:
    """Consecutive query nodes, and the key nodes that they may attend to."""

    key_ranges: list[tuple[int, int]]
    """(start, stop) node ranges. The last one contains the block's own queries."""
    is_causal: bool
    """Whether a causal kernel computes the block without a mask, which is the fastest case."""

    @property
    def query_count(self) -> int:
        """The number of the block's own nodes."""
        start, stop = self.key_ranges[-1]
        return stop - start

    @property
    def key_count(self) -> int:
        """The number of nodes that the block reads, including its own."""
        return sum(stop - start for start, stop in self.key_ranges)


def split_into_blocks(tree: PrefixTree, window: int, limits: AttentionLimits) -> list[AttentionBlock]:
    """Return the blocks for SDPA, whose causal mode applies only to a chain that starts at a root."""

    def is_causal(start: int, stop: int) -> bool:
        is_root_chain = tree.positions[start] == 0 and tree.positions[stop - 1] == stop - 1 - start
        return bool(is_root_chain) and not 0 < window < stop - start

    starts = [0]
    for start, stop in _find_chain_ranges(tree):
        if stop - starts[-1] > limits.max_merged_queries:
            starts += range(start, stop, stop - start if is_causal(start, stop) else limits.max_masked_queries)
    return [
        AttentionBlock(_find_key_ranges(tree, start, stop, window), is_causal(start, stop))
        for start, stop in pairwise([*dict.fromkeys(starts), len(tree)])
    ]


def split_into_chains(tree: PrefixTree, window: int) -> list[AttentionBlock]:
    """Return one block per chain of nodes. Each node attends to all keys up to its own, or to the last `window`."""
    return [
        AttentionBlock(_find_key_ranges(tree, start, stop, window), is_causal=True)
        for start, stop in _find_chain_ranges(tree)
    ]


def _find_chain_ranges(tree: PrefixTree) -> Iterator[tuple[int, int]]:
    """Yield the maximal ranges in which each node is the child of the previous one."""
    return pairwise([0, *(np.flatnonzero(np.diff(tree.positions) != 1) + 1).tolist(), len(tree)])


def _find_key_ranges(tree: PrefixTree, start: int, stop: int, window: int) -> list[tuple[int, int]]:
    """Return the ranges of node `start`'s ancestors that are within `window` of a query, then (start, stop)."""
    ancestors = np.flatnonzero(tree.ends[:start] > start)
    if window:
        ancestors = ancestors[tree.positions[ancestors] > tree.positions[start:stop].min() - window]
    runs = np.split(ancestors, np.flatnonzero(np.diff(ancestors) != 1) + 1)
    return [*((int(run[0]), int(run[-1]) + 1) for run in runs if len(run)), (start, stop)]
