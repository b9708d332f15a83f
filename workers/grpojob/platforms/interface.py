"""The interface between device-independent code and a device type's budgets and kernels."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, Protocol

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention

from grpojob_api.spec.trainer import TrainerSpec

type CheckpointContexts = tuple[AbstractContextManager[None], AbstractContextManager[None]]


class TreeBudget(NamedTuple):
    """The size limit of a micro-batch's prefix tree."""

    max_tokens: int
    """0 gives every sequence its own tree."""
    shared_prefix_multiple: int = 0
    """Raises `max_tokens` to this multiple of the median shared prefix, which a smaller tree would often recompute."""


class LinearKernels(Protocol):
    """Controls the kernels of one model's linear layers."""

    def use_prepacked_weights(self) -> AbstractContextManager[None]:
        """Return a context for decoding, in which the layers may read a prepacked copy of their weights.

        The copy has no gradient. It is created on first use and kept until `release_prepacked_weights`.
        """

    def release_prepacked_weights(self) -> None:
        """Free the prepacked copy. Call it whenever the weights change."""


class SelectiveCheckpointing(Protocol):
    """Saves the matmul outputs of a checkpointed block, so that its backward pass recomputes only the rest."""

    def reset(self) -> None:
        """Prepare for a forward pass. The previous pass's backward must have finished."""

    def create_contexts(self) -> CheckpointContexts:
        """Return one block's forward and recomputation contexts, as `checkpoint`'s `context_fn` does."""


@dataclass(frozen=True, kw_only=True)
class Platform(ABC):
    """The budgets and kernels of one device type.

    Construction and the budget methods need no such device, so `grpojob plan` can use them on any machine.
    """

    device: ClassVar[torch.device]
    is_gpu: ClassVar[bool]
    default_dtype: ClassVar[torch.dtype]
    """The compute dtype for `model.dtype: auto`."""
    process_group_backend: ClassVar[str]
    """The backend of the trainer's process group."""
    weight_sync_backend: ClassVar[str]

    default_tree_budget: TreeBudget
    """Applies if `trainer.microBatchTokens` is unset."""
    chunk_logit_count: int
    """The logits that the output head computes at once, at any sequence length."""
    supports_graph_capture: bool
    min_compiled_activations: int = 1 << 21
    """Below this token_count * hidden_size, kernel launch overhead dominates and torch.compile gives no speedup."""

    def resolve_dtype(self, name: str) -> torch.dtype:
        """Return the compute dtype for the value `name` of `model.dtype`."""
        if name == "auto":
            return self.default_dtype
        return torch.bfloat16 if name == "bfloat16" else torch.float32

    def get_tree_budget(self, trainer: TrainerSpec, *, shares_prefixes: bool) -> TreeBudget:
        """Return the size limit of a micro-batch."""
        if not shares_prefixes:
            return TreeBudget(0)
        return TreeBudget(trainer.micro_batch_tokens) if trainer.micro_batch_tokens else self.default_tree_budget

    def get_chunk_row_count(self, vocabulary_size: int) -> int:
        """Return the number of hidden states that pass through the output head at once."""
        return max(self.chunk_logit_count // vocabulary_size, 1)

    @abstractmethod
    def get_activation_budget_bytes(self) -> int:
        """Return the memory that a forward pass may use: a GPU's free memory, or a fixed budget on a CPU."""

    @abstractmethod
    def get_gpu_memory_bytes(self) -> list[int]:
        """Return the total memory of each visible GPU."""

    @abstractmethod
    def describe_gpus(self) -> list[tuple[str, str]]:
        """Return (label, description) rows for the GPUs and their libraries."""

    @abstractmethod
    def empty_cache(self) -> None:
        """Release the allocator's unused memory to other processes on the device."""

    @abstractmethod
    def supports_flash_attention(self, dtype: torch.dtype) -> bool:
        """Return whether `varlen_attn` has a kernel for this device and `dtype`."""

    @abstractmethod
    def supports_compilation(self) -> bool:
        """Return whether decoder blocks may be compiled."""

    @abstractmethod
    def capture_graph(self, forward: Callable[[], Tensor]) -> Callable[[], Tensor]:
        """Return a function that replays `forward`. Raise RuntimeError if `forward` cannot be captured."""

    @abstractmethod
    def bmm_float32(self, left: Tensor, right: Tensor) -> Tensor:
        """Return the batched matmul of two tensors of the compute dtype, without rounding it to that dtype."""

    def compute_attention(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float) -> Tensor:
        """Compute attention over (1, head, token, head size) tensors, whose queries are the last keys.

        `mask` is added to the scores and must hide later keys. Without it, attention is causal.
        """
        has_grouped_heads = query.shape[1] != key.shape[1]
        return scaled_dot_product_attention(
            query, key, value, mask, is_causal=mask is None, scale=scale, enable_gqa=has_grouped_heads
        )

    def install_linear_kernels(self, model: nn.Module, dtype: torch.dtype) -> LinearKernels:
        """Make `model`'s linear layers use this platform's kernels. Parameters and their names do not change."""
        return _DefaultLinearKernels()

    def create_selective_checkpointing(self, dtype: torch.dtype) -> SelectiveCheckpointing | None:
        """Return the state of selective checkpointing for one model, or None if this platform does not use it."""
        return None

    def prefers_selective_checkpointing(self, activation_bytes: int) -> bool:
        """Return whether a pass that would save `activation_bytes` should save only its matmul outputs."""
        return False


class _DefaultLinearKernels:
    """torch's own kernels, which read the parameters directly."""

    def use_prepacked_weights(self) -> AbstractContextManager[None]:
        return nullcontext()

    def release_prepacked_weights(self) -> None:
        pass
