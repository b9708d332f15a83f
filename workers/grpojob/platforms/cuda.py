"""Budgets and kernels for NVIDIA GPUs."""

import os
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import override

import torch
from torch import Tensor

from grpojob.platforms.interface import Platform, TreeBudget

_AMPERE_CAPABILITY = (8, 0)
_DEFAULT_TREE_BUDGET = TreeBudget(max_tokens=16384, shared_prefix_multiple=4)


@dataclass(frozen=True, kw_only=True)
class CudaPlatform(Platform):
    """The current CUDA device."""

    device = torch.device("cuda")
    is_gpu = True
    default_dtype = torch.bfloat16
    process_group_backend = "cpu:gloo,cuda:nccl"
    weight_sync_backend = "nccl"

    default_tree_budget: TreeBudget = _DEFAULT_TREE_BUDGET
    chunk_logit_count: int = 1 << 28  # 1 GiB in float32
    supports_graph_capture: bool = True

    @override
    def get_activation_budget_bytes(self) -> int:
        free_bytes, _ = torch.cuda.mem_get_info()
        return free_bytes + torch.cuda.memory_reserved() - torch.cuda.memory_allocated()

    @override
    def get_gpu_memory_bytes(self) -> list[int]:
        return [torch.cuda.get_device_properties(index).total_memory for index in range(torch.cuda.device_count())]

    @override
    def describe_gpus(self) -> list[tuple[str, str]]:
        rows = [("CUDA", str(torch.version.cuda)), ("NCCL", ".".join(map(str, torch.cuda.nccl.version())))]
        for index in range(torch.cuda.device_count()):
            gpu = torch.cuda.get_device_properties(index)
            rows.append((f"GPU {index}", f"{gpu.name}, sm_{gpu.major}{gpu.minor}, {gpu.total_memory / 2**30:.0f} GiB"))
        return rows

    @override
    def empty_cache(self) -> None:
        torch.cuda.empty_cache()

    @override
    def supports_flash_attention(self, dtype: torch.dtype) -> bool:
        return dtype == torch.bfloat16 and torch.cuda.get_device_capability() >= _AMPERE_CAPABILITY

    @override
    def supports_compilation(self) -> bool:
        return not is_compiler_disabled()

    @override
    def capture_graph(self, forward: Callable[[], Tensor]) -> Callable[[], Tensor]:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, capture_error_mode="thread_local"), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")
            # On a host synchronization, torch then raises before CUDA does, which would invalidate the stream.
            torch.cuda.set_sync_debug_mode("error")
            try:
                output = forward()
            finally:
                torch.cuda.set_sync_debug_mode("default")

        def replay_graph() -> Tensor:
            graph.replay()
            return output

        return replay_graph

    @override
    def bmm_float32(self, left: Tensor, right: Tensor) -> Tensor:
        if right.dtype == torch.float32:
            return left.bmm(right)
        return torch.bmm(left, right, out_dtype=torch.float32)

    @override
    def compute_attention(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float) -> Tensor:
        if mask is not None:  # no fused CUDA kernel accepts both a mask and grouped heads
            group_size = query.shape[1] // key.shape[1]
            key = key.repeat_interleave(group_size, 1)
            value = value.repeat_interleave(group_size, 1)
        return super().compute_attention(query, key, value, mask, scale)


def is_compiler_disabled() -> bool:
    """Return whether TORCH_COMPILE_DISABLE=1 or TORCHDYNAMO_DISABLE=1 makes torch.compile a no-op."""
    # Private API: `disable` in torch/_dynamo/config.py, which torch.compiler.config does not expose.
    return bool(torch._dynamo.config.disable) or os.environ.get("TORCHDYNAMO_DISABLE") == "1"
