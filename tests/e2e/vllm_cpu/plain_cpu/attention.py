"""Paged attention. Each KV cache is shaped (block, head, offset in the block, head size)."""

from itertools import pairwise

import torch
from torch.nn.functional import scaled_dot_product_attention


def cpu_attn_get_scheduler_metadata(*_, **__):
    return torch.empty(0)


def cpu_attn_reshape_and_cache(key, value, key_cache, value_cache, slot_mapping, *_, **__):
    (token_indices,) = torch.where(slot_mapping >= 0)
    block_size = key_cache.shape[2]
    blocks = slot_mapping[token_indices] // block_size
    offsets = slot_mapping[token_indices] % block_size
    for cache, states in ((key_cache, key), (value_cache, value)):
        cache[blocks, :, offsets] = states[token_indices]


def cpu_attention_with_kv_cache(*, query, key_cache, value_cache, output, block_table, **batch):
    if not batch["causal"] or batch["softcap"] or batch["alibi_slopes"] is not None or batch["s_aux"] is not None:
        raise NotImplementedError(
            "the test plugin supports only causal attention, without soft-capping, ALiBi or sinks"
        )
    block_size = key_cache.shape[2]
    image_ranges = batch["scheduler_metadata"]
    for request, (start, stop) in enumerate(pairwise(batch["query_start_loc"].tolist())):
        if start < stop:
            positions = torch.arange(int(batch["seq_lens"][request]))
            blocks = block_table[request, positions // block_size].long()
            offsets = positions % block_size
            states = (query[start:stop], key_cache[blocks, :, offsets], value_cache[blocks, :, offsets])
            visible = _build_mask(positions, stop - start, batch["sliding_window"], image_ranges.get(request, []))
            attended = scaled_dot_product_attention(
                *(tensor.transpose(0, 1)[None] for tensor in states), visible, scale=batch["scale"], enable_gqa=True
            )
            output[start:stop] = attended[0].transpose(0, 1)


def _build_mask(positions, query_count, sliding_window, image_ranges):
    """Return the keys that each of the last `query_count` positions attends to. Each range includes both ends."""
    distances = positions[-query_count:, None] - positions
    visible = distances >= 0
    if sliding_window > 0:
        visible &= distances < sliding_window
    for first, last in image_ranges:
        in_image = (first <= positions) & (positions <= last)
        visible |= in_image[-query_count:, None] & in_image
    return visible
