"""The decoder interface, and its implementation on transformers' own KV cache."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol, override

from torch import Tensor

from grpojob.models.policy import Policy
from grpojob.types import Images, Tokens


@dataclass(frozen=True)
class DecoderConfig:
    """Buffer sizes of `SharedPrefixDecoder` and `GraphedDecoder`, in tokens."""

    max_prefill_tokens: int = 8192
    """The budget of one prefill forward pass. A longer prompt gets a pass of its own."""
    initial_capacity: int = 32
    """The free slots with which each row's KV cache starts."""
    initial_graph_capacity: int = 256
    """The same with CUDA graphs, where each enlargement requires a new capture."""


class Decoder(Protocol):
    """Runs a model one token at a time over rows, which fork when sequences diverge and are removed when they end."""

    def prefill(self, prompts: Sequence[Tokens]) -> Tensor:
        """Start one row for each prompt, and return each row's next-token logits."""

    def select_rows(self, rows: Tensor) -> None:
        """Make row `i` a copy of the current row `rows[i]`. A repeated index forks, and a missing one is dropped."""

    def decode_step(self, tokens: Tensor) -> Tensor:
        """Append one token to each row, and return each row's next-token logits."""


class HFCacheDecoder(Decoder):
    """Decodes the sequences of a single prompt with the model's own cache, which is correct for any architecture."""

    def __init__(self, policy: Policy, images: Images | None) -> None:
        self._policy = policy
        self._images = images
        self._cache: Any = None

    @override
    def prefill(self, prompts: Sequence[Tokens]) -> Tensor:
        policy = self._policy
        (prompt,) = prompts
        base_model = policy.model.base_model
        if hasattr(base_model, "rope_deltas"):  # Qwen-VL would offset positions by the previous prompt's images
            base_model.rope_deltas = None
        return self._compute_logits(**policy.build_inputs(policy.to_tensor(prompt).long()[None], self._images))

    @override
    def select_rows(self, rows: Tensor) -> None:
        self._cache.reorder_cache(rows)

    @override
    def decode_step(self, tokens: Tensor) -> Tensor:
        return self._compute_logits(input_ids=tokens[:, None])

    def _compute_logits(self, **inputs: Tensor) -> Tensor:
        output = self._policy.model(**inputs, cache=self._cache, use_cache=True, logits_to_keep=1)
        self._cache = output.cache
        return output.logits[:, -1]
