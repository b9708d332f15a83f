"""Decoding with CUDA graphs, and the start-up check that enables it.

Without a graph, launching the kernels of one decode step takes several times as long as running them.
"""

from collections.abc import Callable
from functools import partial
from typing import override

import numpy as np
import torch
from torch import Tensor

from grpojob.models.comparison import check_close
from grpojob.models.fast_paths import FastPath, FastPathCheck
from grpojob.models.policy import Policy
from grpojob.rollout.engines.hf.decoder import DecoderConfig
from grpojob.rollout.engines.hf.kv_cache import KVCacheEntry
from grpojob.rollout.engines.hf.shared_prefix_decoder import SharedPrefixDecoder
from grpojob.types import Tokens

# The relative error of the logits after all layers. A graph that replays stale inputs has an error near 1.
_TOLERANCE = {torch.float32: 1e-3, torch.bfloat16: 0.15}
_CHECK_PROMPT_LENGTHS = (5, 12, 9)
# The rows that continue before each group of decode steps: a fork, then an idle row, then a smaller graph.
_CHECK_ROW_SELECTIONS = ([0, 0, 1, 1, 2, 2], [0, 1, 2, 4, 5], [1, 3])
_CHECK_STEPS_PER_SELECTION = 4


class GraphedDecoder(SharedPrefixDecoder):
    """Replays a captured graph for each decode step, and keeps tensor shapes constant so that captures are rare.

    Attention reads the suffix cache's whole capacity, and finished rows stay allocated until half of all rows have
    finished. The caller should fork rows only before the first decode step.
    """

    _physical_rows: Tensor
    """The cache row of each running row."""
    _graph_inputs: Tensor
    """The token ids and position ids that the graph reads, shaped (2, cache row)."""

    def __init__(self, policy: Policy, config: DecoderConfig) -> None:
        super().__init__(policy, config)
        self._initial_capacity = config.initial_graph_capacity
        self._graph_shape = (0, 0)  # cache rows, suffix capacity
        self._steps_with_shape = 0
        self._replay_graph: Callable[[], Tensor] | None = None

    @override
    def build_cache_entry(self, row: int, tokens: Tokens) -> KVCacheEntry:
        return super().build_cache_entry(int(self._physical_rows[row]), tokens)

    @override
    def select_rows(self, rows: Tensor) -> None:
        self._physical_rows = self._physical_rows[rows]
        allocated_count = len(self._prompt_indices)
        if not allocated_count // 2 < len(rows) <= allocated_count:
            super().select_rows(self._physical_rows)
            self._physical_rows = torch.arange(len(rows), device=rows.device)

    @override
    def decode_step(self, tokens: Tensor) -> Tensor:
        positions = self._allocate_token()
        shape = (len(positions), self._suffix_capacity)
        if shape != self._graph_shape:
            self._graph_shape = shape
            self._steps_with_shape = 0
            self._graph_inputs = positions.new_empty(2, len(positions))
            self._replay_graph = None
        # An idle row stays at position 0, because its own position could exceed the model's maximum.
        self._graph_inputs.zero_()[:, self._physical_rows] = torch.stack([tokens, positions[self._physical_rows]])
        forward = partial(self._compute_logits, self._graph_inputs[0], self._graph_inputs[1], self._suffix_capacity)
        self._steps_with_shape += 1
        if self._steps_with_shape == 2:  # the first step is the warm-up, which performs all lazy initialization
            self._replay_graph = self._policy.platform.capture_graph(forward)
        return (self._replay_graph or forward)()[self._physical_rows]

    @override
    def _init_rows(self, prompt_lengths: list[int], prompt_indices: Tensor, suffix_starts: Tensor) -> None:
        super()._init_rows(prompt_lengths, prompt_indices, suffix_starts)
        self._physical_rows = torch.arange(len(prompt_indices), device=prompt_indices.device)


def verify_cuda_graphs(policy: Policy) -> list[FastPathCheck]:
    """Compare graphed with eager decoding on the policy's own model, device and dtype, and enable it if they match.

    Return no check if the model or the device does not support graphs. `policy` must not be sharded.
    """
    if not (policy.shares_prefixes and policy.platform.supports_graph_capture):
        return []
    check = FastPathCheck(FastPath.CUDA_GRAPHS)
    check.run(partial(_compare_decoders, policy))
    return [policy.enable_if_passed(check)]


@torch.no_grad()
def _compare_decoders(policy: Policy) -> float:
    with policy.autocast():
        expected = _decode_fixed_tokens(SharedPrefixDecoder(policy, DecoderConfig()), policy)
        actual = _decode_fixed_tokens(GraphedDecoder(policy, DecoderConfig()), policy)
    return max(
        check_close(f"decoding step {step}", actual[step], expected[step], _TOLERANCE[policy.dtype])
        for step in range(len(expected))
    )


def _decode_fixed_tokens(decoder: SharedPrefixDecoder, policy: Policy) -> list[Tensor]:
    """Return the logits of each step, centered because their mean does not affect sampling."""
    rng = np.random.default_rng(0)
    decoder.prefill(
        [rng.integers(policy.vocabulary_size, size=length, dtype=np.int32) for length in _CHECK_PROMPT_LENGTHS]
    )
    step_logits = []
    for rows in _CHECK_ROW_SELECTIONS:
        decoder.select_rows(policy.to_tensor(rows))
        for _ in range(_CHECK_STEPS_PER_SELECTION):
            logits = decoder.decode_step(policy.to_tensor(rng.integers(policy.vocabulary_size, size=len(rows)))).float()
            step_logits.append(logits - logits.mean(-1, keepdim=True))
    return step_logits
