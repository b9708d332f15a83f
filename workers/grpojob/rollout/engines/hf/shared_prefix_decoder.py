"""The decoder of models that support prefix trees."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple, override

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from grpojob.models.attention.interface import Attention
from grpojob.models.policy import Policy
from grpojob.models.prefix_tree import pack_trees
from grpojob.rollout.engines.hf.decoder import Decoder, DecoderConfig
from grpojob.rollout.engines.hf.kv_cache import KVCacheEntry, LayerKV, PromptKV
from grpojob.types import Tokens

CACHE_GROWTH_FACTOR = 1.5


class _SlotMapping(NamedTuple):
    """A permutation, with padding, between the flattened layouts (row, key head) and (prompt, key head, slot)."""

    slot_indices: Tensor
    """The slot of each (row, key head)."""
    slot_owners: Tensor
    """The (row, key head) of each slot, or 0 for padding."""


class SharedPrefixDecoder(Decoder):
    """Stores and reads each prompt's keys and values once, for all rows that continue it.

    The KV cache has two parts, each shaped (index, head, token, size). The prompt cache has one left-aligned entry
    per prompt. The suffix cache has one entry per row, for the tokens after the prompt. Suffixes are right-aligned
    at `_suffix_end`, so a decode step writes to the same token index in every row.
    """

    _prompt_lengths: Tensor
    _max_prompt_length: int
    _prompt_indices: Tensor
    """The prompt of each row."""
    _suffix_starts: Tensor
    """The token index at which each row's suffix starts."""
    _suffix_capacity: int
    _write_index: Tensor
    """The token index of the current decode step. It is a tensor, so that a CUDA graph reads its current value."""

    def __init__(self, policy: Policy, config: DecoderConfig) -> None:
        self._policy = policy
        self._max_prefill_tokens = config.max_prefill_tokens
        self._initial_capacity = config.initial_capacity
        self._suffix_end = 0
        self._prompt_kv: LayerKV = {}
        self._suffix_kv: LayerKV = {}
        self._cached_prompts: dict[int, PromptKV] = {}
        self._slot_mappings: dict[int, _SlotMapping] = {}  # by key head count

    @override
    def prefill(self, prompts: Sequence[Tokens]) -> Tensor:
        policy = self._policy
        prompt_indices = policy.to_tensor(np.arange(len(prompts)))
        self._init_rows([len(prompt) for prompt in prompts], prompt_indices, torch.zeros_like(prompt_indices))
        last_states: dict[int, Tensor] = {}
        for tree in pack_trees(prompts, self._max_prefill_tokens):
            paths = {index: policy.to_tensor(path) for index, path in tree.paths.items()}
            hidden_states = policy.compute_hidden_states(
                tree, partial(self._attend_prefill, policy.build_attention(tree), paths)
            )
            last_states |= {index: hidden_states[path[-1]].clone() for index, path in paths.items()}
        return policy.compute_logits(torch.stack([last_states[index] for index in range(len(prompts))]))

    def prefill_from_cache(self, prompts: Sequence[Tokens], entries: Sequence[KVCacheEntry]) -> Tensor:
        """Like `prefill`, but compute only the tokens of each prompt that follow its cache entry."""
        policy = self._policy
        cached_prompts = list(dict.fromkeys(entry.prompt for entry in entries))
        self._cached_prompts = dict(enumerate(cached_prompts))
        suffix_lengths = [len(prompt) - entry.prompt.length for prompt, entry in zip(prompts, entries, strict=True)]
        self._suffix_end = max(suffix_lengths)
        self._init_rows(
            prompt_lengths=[cached_prompt.length for cached_prompt in cached_prompts],
            prompt_indices=policy.to_tensor([cached_prompts.index(entry.prompt) for entry in entries]),
            suffix_starts=self._suffix_end - policy.to_tensor(suffix_lengths),
        )
        new_token_counts = [len(prompt) - len(entry.tokens) for prompt, entry in zip(prompts, entries, strict=True)]
        last_states = []
        for rows in _split_rows(new_token_counts, self._max_prefill_tokens):
            token_counts = [new_token_counts[row] for row in rows]
            tokens = np.concatenate([prompts[row][-new_token_counts[row] :] for row in rows]).astype(np.int64)
            positions = np.concatenate([np.arange(len(entries[row].tokens), len(prompts[row])) for row in rows])
            attention = partial(self._attend_cached_prefill, {row: entries[row] for row in rows}, token_counts)
            hidden_states = policy.run_decoder(
                policy.to_tensor(tokens)[None], policy.to_tensor(positions)[None], attention
            )
            last_states.append(hidden_states[0, policy.to_tensor(np.cumsum(token_counts) - 1)])
        return policy.compute_logits(torch.cat(last_states))

    def build_cache_entry(self, row: int, tokens: Tokens) -> KVCacheEntry:
        """Copy the keys and values of `row`, whose inputs so far are `tokens`. Entries share a common prompt."""
        prompt_index = int(self._prompt_indices[row])
        if prompt_index not in self._cached_prompts:
            length = int(self._prompt_lengths[prompt_index])
            prompt_kv = _copy_slice(self._prompt_kv, prompt_index, slice(length))
            self._cached_prompts[prompt_index] = PromptKV(length, prompt_kv)
        suffix_kv = _copy_slice(self._suffix_kv, row, slice(int(self._suffix_starts[row]), self._suffix_end))
        return KVCacheEntry(tokens, self._cached_prompts[prompt_index], suffix_kv)

    @override
    def select_rows(self, rows: Tensor) -> None:
        if len(rows) > len(self._prompt_indices):
            for layer, pair in self._suffix_kv.items():
                self._suffix_kv[layer] = [states[rows] for states in pair]
        else:  # in place, so that only the rows that move are copied
            (target_rows,) = (rows != torch.arange(len(rows), device=rows.device)).nonzero(as_tuple=True)
            source_rows = rows[target_rows]
            for layer, pair in self._suffix_kv.items():
                for states in pair:
                    states[target_rows, :, : self._suffix_end] = states[source_rows, :, : self._suffix_end]
                self._suffix_kv[layer] = [states[: len(rows)] for states in pair]
        self._prompt_indices = self._prompt_indices[rows]
        self._suffix_starts = self._suffix_starts[rows]
        self._slot_mappings.clear()

    @override
    def decode_step(self, tokens: Tensor) -> Tensor:
        positions = self._allocate_token()
        return self._compute_logits(tokens, positions, self._suffix_end)

    def _init_rows(self, prompt_lengths: list[int], prompt_indices: Tensor, suffix_starts: Tensor) -> None:
        self._prompt_lengths = self._policy.to_tensor(prompt_lengths)
        self._max_prompt_length = max(prompt_lengths)
        self._prompt_indices = prompt_indices
        self._suffix_starts = suffix_starts
        self._suffix_capacity = self._suffix_end + self._initial_capacity
        self._write_index = prompt_indices.new_zeros(1)

    def _allocate_token(self) -> Tensor:
        """Extend every suffix by one token, enlarging the cache if it is full. Return that token's position ids."""
        if self._suffix_end == self._suffix_capacity:
            self._suffix_capacity = int(self._suffix_capacity * CACHE_GROWTH_FACTOR)
            padding = (0, 0, 0, self._suffix_capacity - self._suffix_end)
            for layer, pair in self._suffix_kv.items():
                self._suffix_kv[layer] = [pad(states, padding) for states in pair]
        self._write_index.fill_(self._suffix_end)
        self._suffix_end += 1
        return self._prompt_lengths[self._prompt_indices] + self._write_index - self._suffix_starts

    def _compute_logits(self, tokens: Tensor, positions: Tensor, kv_length: int) -> Tensor:
        """Run one decode forward pass, which reads the first `kv_length` tokens of the suffix cache."""
        attention = partial(self._attend_decode, kv_length, {})
        return self._policy.compute_logits(
            self._policy.run_decoder(tokens[:, None], positions[:, None], attention)[:, 0]
        )

    def _get_layer_caches(self, layer: int, key: Tensor, value: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        """Return the prompt cache and the suffix cache of `layer`. The first call allocates them."""
        for kv, entry_count, capacity in (
            (self._prompt_kv, len(self._prompt_lengths), self._max_prompt_length),
            (self._suffix_kv, len(self._prompt_indices), self._suffix_capacity),
        ):
            if layer not in kv:
                kv[layer] = [
                    states.new_zeros(entry_count, states.shape[1], capacity, states.shape[3]) for states in (key, value)
                ]
        return self._prompt_kv[layer], self._suffix_kv[layer]

    def _attend_prefill(
        self,
        tree_attention: Attention,
        paths: dict[int, Tensor],
        layer: int,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scale: float,
        window: int,
    ) -> Tensor:
        """Run `tree_attention`, and store each prompt's keys and values. `paths` has each prompt's tree nodes."""
        prompt_cache, _ = self._get_layer_caches(layer, key, value)
        for cache, states in zip(prompt_cache, (key, value), strict=True):
            for prompt_index, path in paths.items():
                cache[prompt_index, :, : len(path)] = states[0, :, path]
        return tree_attention(layer, query, key, value, scale, window)

    def _attend_cached_prefill(
        self,
        entries: dict[int, KVCacheEntry],
        token_counts: list[int],
        layer: int,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scale: float,
        window: int,
    ) -> Tensor:
        """Attend from each row's new tokens to its cache entry and to themselves, and fill both caches."""
        prompt_cache, suffix_cache = self._get_layer_caches(layer, key, value)
        if 0 in entries:  # the first forward pass
            for prompt_index, prompt in self._cached_prompts.items():
                for cache, states in zip(prompt_cache, prompt.kv[layer], strict=True):
                    cache[prompt_index, :, : prompt.length] = states
        compute_attention = self._policy.platform.compute_attention
        outputs = []
        states_by_row = (states[0].split(token_counts, 1) for states in (query, key, value))
        for (row, entry), row_query, *new_kv in zip(entries.items(), *states_by_row, strict=True):
            parts = zip(entry.prompt.kv[layer], entry.suffix_kv[layer], new_kv, strict=True)
            row_key, row_value = (torch.cat(tensors, 1) for tensors in parts)
            for cache, states in zip(suffix_cache, (row_key, row_value), strict=True):
                suffix = states[:, entry.prompt.length :]
                cache[row, :, self._suffix_end - suffix.shape[1] : self._suffix_end] = suffix
            cached_length = len(entry.tokens)
            visible = row_query.new_ones(row_query.shape[1], row_key.shape[1], dtype=torch.bool).tril(cached_length)
            if window:
                visible = visible.triu(cached_length - window + 1)
            mask = row_query.new_zeros(visible.shape).masked_fill_(~visible, -torch.inf)
            outputs.append(compute_attention(row_query[None], row_key[None], row_value[None], mask, scale))
        return torch.cat(outputs, 2)

    def _attend_decode(
        self,
        kv_length: int,
        masks: dict[tuple[int, int], Tensor],
        layer: int,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scale: float,
        window: int,
    ) -> Tensor:
        """Store one token of each row, and attend from it to the row's prompt and suffix.

        Queries are regrouped by prompt, so that one matmul reads a prompt's keys for all of its rows. Scores are in
        float32, as in the trainer's kernels: in some models they reach the hundreds, where bfloat16 has no fractional
        bits. `masks` caches the additive masks across the layers of one forward pass.
        """
        row_count, head_count, _, head_size = query.shape
        key_head_count = key.shape[1]
        if key_head_count not in self._slot_mappings:
            self._slot_mappings[key_head_count] = self._build_slot_mapping(key_head_count)
        slot_indices, slot_owners = self._slot_mappings[key_head_count]
        if (key_head_count, window) not in masks:
            row_masks = torch.where(self._find_masked_keys(window, kv_length), -torch.inf, 0)
            masks[key_head_count, window] = row_masks[slot_owners // key_head_count]
        prompt_keys, prompt_values = (cache.flatten(0, 1) for cache in self._prompt_kv[layer])
        suffix_keys, suffix_values = (
            cache.index_copy_(2, self._write_index, states).flatten(0, 1).narrow(1, 0, kv_length)
            for cache, states in zip(self._suffix_kv[layer], (key, value), strict=True)
        )
        bmm_float32 = self._policy.platform.bmm_float32
        shape_by_prompt = (len(prompt_keys), -1)
        shape_by_slot = (len(slot_owners), head_count // key_head_count, -1)

        query = query.reshape(row_count * key_head_count, -1, head_size)
        query_by_prompt = query.index_select(0, slot_owners).view(*shape_by_prompt, head_size)
        prompt_scores = bmm_float32(query_by_prompt, prompt_keys.mT).view(shape_by_slot)
        suffix_scores = bmm_float32(query, suffix_keys.mT).index_select(0, slot_owners)
        scores = torch.cat([prompt_scores, suffix_scores], -1)
        weights = masks[key_head_count, window].add(scores, alpha=scale).softmax(-1).to(value.dtype)

        prompt_weights, suffix_weights = weights.split_with_sizes([self._max_prompt_length, kv_length], -1)
        output = prompt_weights.view(*shape_by_prompt, self._max_prompt_length).bmm(prompt_values)
        output = output.view(shape_by_slot).index_select(0, slot_indices)
        output.baddbmm_(suffix_weights.index_select(0, slot_indices), suffix_values)
        return output.view(row_count, head_count, 1, -1)

    def _build_slot_mapping(self, key_head_count: int) -> _SlotMapping:
        prompt_indices = self._prompt_indices
        device = prompt_indices.device
        index_within_prompt = (prompt_indices[:, None] == prompt_indices).tril(-1).sum(1)
        slots_per_head = int(index_within_prompt.max()) + 1
        head_indices = prompt_indices[:, None] * key_head_count + torch.arange(key_head_count, device=device)
        slot_indices = (head_indices * slots_per_head + index_within_prompt[:, None]).flatten()
        slot_owners = slot_indices.new_zeros(len(self._prompt_lengths) * key_head_count * slots_per_head)
        slot_owners[slot_indices] = torch.arange(len(slot_indices), device=device)
        return _SlotMapping(slot_indices, slot_owners)

    def _find_masked_keys(self, window: int, kv_length: int) -> Tensor:
        """Return a (row, 1, key) mask that is True for padding and for keys outside the sliding `window`.

        The key axis is the prompt cache followed by the first `kv_length` tokens of the suffix cache.
        """
        prompt_lengths = self._prompt_lengths[self._prompt_indices, None]
        suffix_starts = self._suffix_starts[:, None]
        suffix_offset = self._max_prompt_length
        indices = torch.arange(suffix_offset + kv_length, device=prompt_lengths.device)
        is_masked = (prompt_lengths <= indices) & (indices < suffix_offset + suffix_starts)
        is_masked |= indices > suffix_offset + self._write_index
        if window:
            suffix_positions = indices - suffix_offset - suffix_starts + prompt_lengths
            positions = torch.where(indices < suffix_offset, indices, suffix_positions)
            is_masked |= positions <= prompt_lengths + self._write_index - suffix_starts - window
        return is_masked[:, None]


def _split_rows(token_counts: list[int], max_tokens: int) -> Iterator[list[int]]:
    """Yield runs of consecutive rows with at most `max_tokens` in total. A longer row is yielded alone."""
    rows: list[int] = []
    total_tokens = 0
    for row, token_count in enumerate(token_counts):
        if rows and total_tokens + token_count > max_tokens:
            yield rows
            rows = []
            total_tokens = 0
        rows.append(row)
        total_tokens += token_count
    yield rows


def _copy_slice(kv: LayerKV, index: int, token_range: slice) -> LayerKV:
    return {layer: [states[index, :, token_range].clone() for states in pair] for layer, pair in kv.items()}
