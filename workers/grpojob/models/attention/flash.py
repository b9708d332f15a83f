"""Tree attention on FlashAttention. Each chain of nodes is one sequence, prefixed by a copy of its ancestors' keys."""

from itertools import groupby
from operator import itemgetter
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from grpojob.models.attention.blocks import AttentionBlock, AttentionLimits, split_into_chains
from grpojob.models.prefix_tree import PrefixTree


class VarlenBounds(NamedTuple):
    """Where each sequence starts among the queries and the keys, with the total as the last offset."""

    query_offsets: Tensor
    key_offsets: Tensor
    max_query_count: int
    max_key_count: int


def supports_head_shape(key: Tensor, value: Tensor) -> bool:
    """Return whether the kernel accepts this layer's head sizes. Other layers use SDPA."""
    return key.shape == value.shape and key.shape[-1] in range(8, 257, 8)


class FlashBackend:
    """Computes attention for one tree and window size, in memory that is linear in the tree's size."""

    def __init__(self, tree: PrefixTree, window: int, device: torch.device, limits: AttentionLimits) -> None:
        chains = split_into_chains(tree, window)
        call_indices = np.cumsum([chain.key_count for chain in chains]) // limits.keys_per_flash_call
        self._calls = [
            _VarlenCall([chain for _, chain in group], window, device)
            for _, group in groupby(zip(call_indices, chains, strict=True), itemgetter(0))
        ]

    def compute_attention(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        """Compute attention over (1, head, node, head size) tensors."""
        query, key, value = (states.squeeze(0).transpose(0, 1) for states in (query, key, value))
        if len(self._calls) == 1:
            output = self._calls[0](query, key, value, scale)
        else:
            queries = query.split([call.query_count for call in self._calls])
            outputs = [
                checkpoint(call, call_query, key, value, scale, use_reentrant=False)
                for call, call_query in zip(self._calls, queries, strict=True)
            ]
            output = torch.cat(outputs)
        return output.transpose(0, 1)[None]


class _VarlenCall:
    """One kernel call, for consecutive chains."""

    def __init__(self, chains: list[AttentionBlock], window: int, device: torch.device) -> None:
        query_counts = [chain.query_count for chain in chains]
        key_counts = [chain.key_count for chain in chains]
        self._bounds = VarlenBounds(
            query_offsets=torch.tensor(np.cumsum([0, *query_counts]), dtype=torch.int32, device=device),
            key_offsets=torch.tensor(np.cumsum([0, *key_counts]), dtype=torch.int32, device=device),
            max_query_count=max(query_counts),
            max_key_count=max(key_counts),
        )
        key_nodes = np.concatenate([np.arange(start, stop) for chain in chains for start, stop in chain.key_ranges])
        self._key_nodes = torch.tensor(key_nodes, dtype=torch.int32, device=device)
        self._window = window
        self.query_count = sum(query_counts)

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        """Compute attention over (node, head, head size) tensors."""
        # The gather is in float32, so that the gradients of a node's many copies are summed in float32.
        key, value = (states.float().index_select(0, self._key_nodes).to(states.dtype) for states in (key, value))
        return attend_varlen(query, key, value, self._bounds, scale, self._window)


def attend_varlen(query: Tensor, key: Tensor, value: Tensor, bounds: VarlenBounds, scale: float, window: int) -> Tensor:
    """Run causal FlashAttention on concatenated sequences, whose queries align with their last keys.

    cuDNN would align them with the first keys. `varlen_attn` therefore selects it for a causal call only if the query
    and key offsets are the same tensor, and `bounds` always has two.
    """
    from torch.nn.attention.varlen import varlen_attn  # this import loads the compiler, which takes a second

    window_size = (window - 1 if window else -1, 0)
    output = varlen_attn(query, key, value, *bounds, scale=scale, window_size=window_size, enable_gqa=True)
    return cast(Tensor, output)
