"""Attention from oneDNN matmuls, one tile of queries at a time. torch's own CPU kernel uses MKL."""

import math
from collections.abc import Iterator
from typing import Any, override

import torch
from torch import Tensor

from grpojob.platforms.onednn.activation_cache import compute_cached
from grpojob.platforms.onednn.ops import onednn_linear, softmax_backward_

# A tile's scores should fit in the CPU cache, but it needs enough rows to amortize reading the keys.
_TILE_SCORES = 1 << 19
_MIN_TILE_ROWS = 192
_MAX_TILE_ROWS = 512


class TiledAttention(torch.autograd.Function):
    """Causal attention for a batch of one, whose queries are its last keys. `mask` is added to the scores.

    The backward pass recomputes the attention weights.
    """

    @staticmethod
    @override
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        mask: Tensor | None,
        scale: float,
        max_tile_rows: int = _MAX_TILE_ROWS,
    ) -> Tensor:
        def compute_output() -> Tensor:
            queries = _group_by_key_head(query * scale, key)
            values = value[0].contiguous()
            output = queries.new_empty(*queries.shape[:-1], value.shape[-1])
            for head, tokens, key_count, weights in _iterate_tiles(queries, key[0].contiguous(), mask, max_tile_rows):
                output[head, tokens].flatten(0, 1).copy_(onednn_linear(weights, values[head, :key_count].T))
            return _group_by_token(output)

        ctx.save_for_backward(query, key, value, mask)
        ctx.scale = scale
        ctx.max_tile_rows = max_tile_rows
        return compute_cached(compute_output).transpose(1, 2)

    @staticmethod
    @override
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, mask = ctx.saved_tensors
        queries = _group_by_key_head(query * ctx.scale, key)
        keys = key[0].contiguous()
        values = value[0].contiguous()
        grad_output = _group_by_key_head(grad_output, key)
        grad_query = torch.empty_like(queries)
        # These two are transposed, because `onednn_linear` would copy a tile to produce the other layout.
        grad_key = keys.new_zeros(keys.mT.shape)
        grad_value = values.new_zeros(values.mT.shape)
        for head, tokens, key_count, weights in _iterate_tiles(queries, keys, mask, ctx.max_tile_rows):
            grad_tile = grad_output[head, tokens].flatten(0, 1)
            grad_scores = softmax_backward_(onednn_linear(grad_tile, values[head, :key_count]), weights)
            grad_query[head, tokens].flatten(0, 1).copy_(onednn_linear(grad_scores, keys[head, :key_count].T))
            grad_key[head, :, :key_count].add_(onednn_linear(queries[head, tokens].flatten(0, 1).T, grad_scores.T))
            grad_value[head, :, :key_count].add_(onednn_linear(grad_tile.T, weights.T))
        grad_query = _group_by_token(grad_query.mul_(ctx.scale)).transpose(1, 2)
        return grad_query, grad_key.mT[None], grad_value.mT[None], None, None, None


def _iterate_tiles(
    queries: Tensor, keys: Tensor, mask: Tensor | None, max_tile_rows: int
) -> Iterator[tuple[int, slice, int, Tensor]]:
    """Yield each tile's key head, query tokens, number of visible keys and attention weights."""
    head_count, token_count, group_size, _ = queries.shape
    row_count = min(max(_TILE_SCORES // keys.shape[1], _MIN_TILE_ROWS), max_tile_rows)
    start = 0
    for tile in queries.chunk(math.ceil(token_count * group_size / row_count), 1):
        stop = start + tile.shape[1]
        key_count = keys.shape[1] - token_count + stop
        bias = torch.full((stop - start,) * 2, -torch.inf).triu_(1) if mask is None else mask[start:stop, :key_count]
        for head in range(head_count):
            scores = onednn_linear(tile[head].flatten(0, 1), keys[head, :key_count])
            scores.view(-1, group_size, key_count)[..., -bias.shape[1] :].add_(bias[:, None])
            yield head, slice(start, stop), key_count, torch.softmax(scores, -1, out=scores)
        start = stop


def _group_by_key_head(states: Tensor, key: Tensor) -> Tensor:
    """Reshape (1, query head, token, size) to (key head, token, query head of the group, size)."""
    return states[0].unflatten(0, (key.shape[1], -1)).transpose(1, 2).contiguous()


def _group_by_token(states: Tensor) -> Tensor:
    """Reshape (key head, token, query head of the group, size) to (1, token, query head, size)."""
    return states.transpose(0, 1).flatten(1, 2)[None]
