"""The FlashAttention backend's call of torch's `varlen_attn`, with a CPU function in place of the CUDA kernel."""

from importlib import import_module
from itertools import pairwise

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from grpojob.models.attention.flash import VarlenBounds, attend_varlen
from tests.utils.fast_paths import attend_varlen_on_cpu


def run_flash_forward(query, key, value, query_offsets, key_offsets, _max_q, _max_k, _dropout, is_causal, **options):
    """Follow FlashAttention's contract: a query's window is relative to its position among the last keys."""
    left = options["window_size_left"]
    right = 0 if is_causal else options["window_size_right"]
    outputs = []
    for queries, keys in zip(pairwise(query_offsets.tolist()), pairwise(key_offsets.tolist()), strict=True):
        offsets = torch.arange(keys[0] - keys[1], 0) - torch.arange(queries[0] - queries[1], 0)[:, None]
        mask = ((offsets >= -left) | (left < 0)) & ((offsets <= right) | (right < 0))
        states = (query[slice(*queries)], key[slice(*keys)], value[slice(*keys)])
        by_head = (tensor.transpose(0, 1) for tensor in states)
        output = scaled_dot_product_attention(*by_head, mask, scale=options["scale"], enable_gqa=True)
        outputs.append(output.transpose(0, 1))
    return torch.cat(outputs), *(torch.empty(0) for _ in range(4))


@pytest.mark.parametrize("window", [0, 1, 3])
def test_varlen_attn_calls_flash_attention_with_a_causal_window(window, monkeypatch):
    import_module("torch.nn.attention.varlen")  # before the patch, since the import registers operators
    monkeypatch.setattr(torch.ops.aten, "_flash_attention_forward", run_flash_forward)
    query = torch.randn(7, 4, 8)
    key, value = torch.randn(2, 11, 2, 8)
    bounds = VarlenBounds(
        query_offsets=torch.tensor([0, 5, 7], dtype=torch.int32),
        key_offsets=torch.tensor([0, 5, 11], dtype=torch.int32),
        max_query_count=5,
        max_key_count=6,
    )
    arguments = (query, key, value, bounds, 0.3, window)
    torch.testing.assert_close(attend_varlen(*arguments), attend_varlen_on_cpu(*arguments))
