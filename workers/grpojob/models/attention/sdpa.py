"""Block-sparse tree attention on the platform's dense kernel. It is the reference for the FlashAttention backend."""

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from grpojob.models.attention.blocks import AttentionBlock, AttentionLimits, split_into_blocks
from grpojob.models.prefix_tree import PrefixTree
from grpojob.platforms.interface import Platform


class SdpaBackend:
    """Computes attention for one tree and window size, in memory that is linear in the tree's size.

    A block of consecutive nodes reads only its own keys and those of its first node's ancestors.
    """

    def __init__(
        self, tree: PrefixTree, window: int, device: torch.device, limits: AttentionLimits, platform: Platform
    ) -> None:
        self._window = window
        self._platform = platform
        self._blocks = split_into_blocks(tree, window, limits)
        self._ends = torch.from_numpy(tree.ends).to(device)
        self._positions = torch.from_numpy(tree.positions).to(device)
        self._key_counts = [block.key_count for block in self._blocks]
        mask_entries = sum(block.query_count * block.key_count for block in self._blocks if not block.is_causal)
        has_large_masks = mask_entries > limits.max_saved_mask_entries
        has_many_key_copies = sum(self._key_counts) > limits.max_saved_key_copies * len(tree)
        self._recomputes_blocks = has_large_masks or has_many_key_copies
        self._key_nodes_and_masks: tuple[Tensor, tuple[Tensor | None, ...]] | None = None

    def compute_attention(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        """Compute attention over (1, head, node, head size) tensors."""
        queries = query.split([block.query_count for block in self._blocks], 2)
        if self._recomputes_blocks:
            outputs = [
                checkpoint(self._compute_block, block, block_query, key, value, scale, use_reentrant=False)
                for block, block_query in zip(self._blocks, queries, strict=True)
            ]
        else:
            key_nodes, masks = self._get_all_key_nodes_and_masks(query)
            # One gather and one split, unlike one gather per block, keep the backward pass linear in the tree's size.
            keys = key.index_select(2, key_nodes).split(self._key_counts, 2)
            values = value.index_select(2, key_nodes).split(self._key_counts, 2)
            outputs = [
                self._platform.compute_attention(*block_inputs, scale=scale)
                for block_inputs in zip(queries, keys, values, masks, strict=True)
            ]
        # The result is token-major in memory, which is the layout that the output projection reads.
        return torch.cat([output.transpose(1, 2) for output in outputs], 1).transpose(1, 2)

    def _compute_block(self, block: AttentionBlock, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        nodes, mask = self._build_key_nodes_and_mask(block, query)
        key, value = (states.index_select(2, nodes) for states in (key, value))
        return self._platform.compute_attention(query, key, value, mask, scale)

    def _get_all_key_nodes_and_masks(self, query: Tensor) -> tuple[Tensor, tuple[Tensor | None, ...]]:
        """Return all blocks' concatenated key nodes and their masks, which the layers share."""
        if not self._key_nodes_and_masks:
            nodes, masks = zip(*(self._build_key_nodes_and_mask(block, query) for block in self._blocks), strict=True)
            self._key_nodes_and_masks = torch.cat(nodes), masks
        return self._key_nodes_and_masks

    def _build_key_nodes_and_mask(self, block: AttentionBlock, query: Tensor) -> tuple[Tensor, Tensor | None]:
        """Return the nodes that `block` reads, and unless it is causal an additive mask with the dtype of `query`."""
        key_nodes = torch.cat([torch.arange(start, stop, device=query.device) for start, stop in block.key_ranges])
        if block.is_causal:
            return key_nodes, None
        query_nodes = key_nodes[-block.query_count :, None]
        is_masked = (key_nodes > query_nodes) | (self._ends[key_nodes] <= query_nodes)
        if self._window:
            key_positions = self._positions[key_nodes]
            is_masked |= key_positions <= key_positions[-block.query_count :, None] - self._window
        return key_nodes, query.new_zeros(is_masked.shape).masked_fill_(is_masked, -torch.inf)
