"""Budgets and kernels for CPUs.

torch runs float32 matmuls on MKL, which leaves half of an AMD core's AVX-512 throughput unused. There, linear layers
and attention use oneDNN instead. Decoding uses oneDNN's prepacked weights on every x86-64 CPU.
"""

import platform
from collections.abc import Callable
from dataclasses import dataclass
from typing import override

import torch
from torch import Tensor, nn

from grpojob.platforms.interface import LinearKernels, Platform, SelectiveCheckpointing, TreeBudget
from grpojob.platforms.onednn.activation_cache import ActivationCache
from grpojob.platforms.onednn.attention import TiledAttention
from grpojob.platforms.onednn.linear import OneDnnLinearKernels

HAS_ONEDNN = torch.backends.mkldnn.is_available() and platform.machine() == "x86_64"
_CAPABILITIES = torch.cpu.get_capabilities()
# With AVX2 alone, MKL's large matmuls and torch's attention are about 20% faster than oneDNN.
_IS_ONEDNN_FASTER = HAS_ONEDNN and "AMD" in _CAPABILITIES["cpu_name"] and _CAPABILITIES["avx512_f"]
_DEFAULT_TREE_BUDGET = TreeBudget(max_tokens=1024, shared_prefix_multiple=8)


@dataclass(frozen=True, kw_only=True)
class CpuPlatform(Platform):
    """The host's CPUs."""

    device = torch.device("cpu")
    is_gpu = False
    default_dtype = torch.float32
    process_group_backend = "gloo"
    weight_sync_backend = "gloo"

    default_tree_budget: TreeBudget = _DEFAULT_TREE_BUDGET
    chunk_logit_count: int = 1 << 24  # 64 MiB in float32
    supports_graph_capture: bool = False
    prefers_onednn: bool = _IS_ONEDNN_FASTER
    """Whether float32 matmuls with many rows use oneDNN."""
    activation_budget_bytes: int = 4 << 30
    selective_checkpointing_threshold_bytes: int = 1 << 30
    activation_cache_slab_elements: int = 1 << 24

    @override
    def get_activation_budget_bytes(self) -> int:
        return self.activation_budget_bytes

    @override
    def get_gpu_memory_bytes(self) -> list[int]:
        return []

    @override
    def describe_gpus(self) -> list[tuple[str, str]]:
        return [("GPU", "none")]

    @override
    def empty_cache(self) -> None:
        pass

    @override
    def supports_flash_attention(self, dtype: torch.dtype) -> bool:
        return False

    @override
    def supports_compilation(self) -> bool:
        return False

    @override
    def capture_graph(self, forward: Callable[[], Tensor]) -> Callable[[], Tensor]:
        return forward

    @override
    def bmm_float32(self, left: Tensor, right: Tensor) -> Tensor:
        if right.dtype == torch.float32:
            return left.bmm(right)
        with torch.autocast("cpu", enabled=False):
            return left.float().bmm(right.float())

    @override
    def compute_attention(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float) -> Tensor:
        if self._should_use_onednn(value.dtype):
            return TiledAttention.apply(query, key, value, mask, scale)
        return super().compute_attention(query, key, value, mask, scale)

    @override
    def install_linear_kernels(self, model: nn.Module, dtype: torch.dtype) -> LinearKernels:
        if HAS_ONEDNN and dtype == torch.float32:
            return OneDnnLinearKernels(model, prefers_onednn=self.prefers_onednn)
        return super().install_linear_kernels(model, dtype)

    @override
    def create_selective_checkpointing(self, dtype: torch.dtype) -> SelectiveCheckpointing | None:
        if not self._should_use_onednn(dtype):  # only the oneDNN kernels record their outputs
            return None
        return ActivationCache(slab_elements=self.activation_cache_slab_elements)

    @override
    def prefers_selective_checkpointing(self, activation_bytes: int) -> bool:
        # Matmul outputs take most of a pass's time to compute, and are under half of its activations.
        return activation_bytes > self.selective_checkpointing_threshold_bytes

    def _should_use_onednn(self, dtype: torch.dtype) -> bool:
        return self.prefers_onednn and HAS_ONEDNN and dtype == torch.float32
