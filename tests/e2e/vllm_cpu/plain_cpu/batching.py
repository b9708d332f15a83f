"""The model runner's input preparation and state updates.

A `row` indexes the current batch, and a `request` indexes the runner's persistent per-request state.
"""

import torch


def _list_rows(request_indices, query_starts):
    """Return (row, request, the slice of the row's tokens in the flattened batch) for each row."""
    offsets = query_starts.tolist()
    return [
        (row, request, slice(offsets[row], offsets[row + 1])) for row, request in enumerate(request_indices.tolist())
    ]


def gather_block_table_cpu(block_table, output, request_indices, block_counts, _padded_row_count):
    for row, request in enumerate(request_indices.tolist()):
        blocks = slice(int(block_counts[request]))
        output[row, blocks] = block_table[request, blocks]


def compute_slot_mapping_cpu(
    block_table, slot_mapping, request_indices, query_starts, positions, block_size, is_enabled, padding_slot
):
    slot_mapping[:] = padding_slot
    if is_enabled:
        for _, request, span in _list_rows(request_indices, query_starts):
            blocks = block_table[request, positions[span] // block_size]
            slot_mapping[span] = block_size * blocks.long() + positions[span] % block_size


def prepare_prefill_inputs_cpu(
    input_ids, next_prefill_tokens, request_indices, query_starts, all_token_ids, prompt_lengths, computed_counts
):
    for _, request, span in _list_rows(request_indices, query_starts):
        remaining_tokens = all_token_ids[request, int(computed_counts[request]) : int(prompt_lengths[request])]
        query_length = span.stop - span.start
        if len(remaining_tokens):
            input_ids[span] = remaining_tokens[:query_length]
        if len(remaining_tokens) > query_length:
            next_prefill_tokens[..., request] = remaining_tokens[query_length]


def prepare_pos_seq_lens_cpu(request_indices, query_starts, computed_counts, positions, sequence_lengths):
    sequence_lengths[:] = 0
    for row, request, span in _list_rows(request_indices, query_starts):
        positions[span] = computed_counts[request] + torch.arange(span.stop - span.start)
        sequence_lengths[row] = computed_counts[request] + span.stop - span.start


def prepare_mrope_positions_cpu(
    positions, prompt_positions, position_deltas, request_indices, query_starts, prompt_lengths, computed_counts
):
    positions_by_request = prompt_positions.view(-1, len(positions), prompt_positions.shape[-1])
    for _, request, span in _list_rows(request_indices, query_starts):
        token_indices = computed_counts[request] + torch.arange(span.stop - span.start)
        if computed_counts[request] < prompt_lengths[request]:
            positions[:, span] = positions_by_request[request, :, token_indices]
        else:
            positions[:, span] = token_indices + position_deltas[request]


def combine_sampled_and_draft_tokens_cpu(
    input_ids, request_indices, last_sampled_tokens, query_starts, sequence_lengths, prompt_lengths, *draft_arguments
):
    row_count = len(request_indices)
    if draft_arguments[-2:] != (row_count, 1):
        raise NotImplementedError("the test plugin does not support speculative decoding")
    logits_indices = query_starts[1 : row_count + 1].long() - 1
    is_decoding = sequence_lengths[:row_count] > prompt_lengths[request_indices]
    tokens = last_sampled_tokens.flatten()[request_indices[is_decoding]]
    input_ids[logits_indices[is_decoding]] = tokens.to(input_ids.dtype)
    return logits_indices


def post_update_cpu(
    request_indices,
    computed_counts,
    last_sampled_tokens,
    token_histogram,
    sampled_tokens,
    sampled_counts,
    rejected_counts,
    query_starts,
    all_token_ids,
    total_lengths,
):
    for row, request in enumerate(request_indices.tolist()):
        if request < 0:
            continue
        scheduled_count = 0 if query_starts is None else query_starts[row + 1] - query_starts[row]
        computed_counts[request] += scheduled_count - rejected_counts[row]
        if sampled_counts[row]:  # only the last chunk of a prefill samples a token
            token = int(sampled_tokens[row, 0])
            last_sampled_tokens[request] = token
            all_token_ids[request, int(total_lengths[request])] = token
            total_lengths[request] += 1
            if token_histogram is not None:
                token_histogram[request, token] += 1
