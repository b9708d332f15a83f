"""Run the real trainer on fake tensors, which have shapes and dtypes but no data, as if they were on a GPU.

The tensors are fake `cpu` tensors: autocast does not apply to `meta` tensors, and autograd needs a driver for fake
`cuda` tensors. `SimulatedCudaPlatform` gives them the CUDA budgets and code paths.
"""

import math
import weakref
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import NamedTuple
from unittest.mock import patch

import pytest
import torch
from torch import distributed
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed.tensor import DTensor
from torch.distributed.tensor._sharding_prop import ShardingPropagator
from torch.nn.attention import varlen  # noqa: F401 (registers the operators)
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from grpojob.distributed.parallel_dims import ParallelDims
from grpojob.platforms.cuda import CudaPlatform
from grpojob.trainer.stats import UpdateStats
from tests.utils import real_sizes

aten = torch.ops.aten
_FLASH_OPERATORS = (torch.ops.torch_attn._varlen_attn.default, torch.ops.torch_attn._varlen_attn_backward.default)


class Call(NamedTuple):
    """An operator call, with the shape and dtype of each tensor argument."""

    name: str
    shapes: tuple
    dtypes: tuple


class Trace(TorchDispatchMode):
    """Record collectives, attention calls, matmuls and allocated bytes."""

    def __init__(self):
        super().__init__()
        self.is_paused = False
        self.allocated_bytes = 0
        self.peak_bytes = 0
        self.collectives = []
        self.attention_calls = []
        self.matmuls = set()
        self._storage_sizes = {}

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented  # DTensor then dispatches the operators on its local shards through this mode
        if operator is aten._local_scalar_dense.default and args[0].constant is None:
            return True if args[0].dtype == torch.bool else 0  # every check passes, and every statistic is 0
        result = operator(*args, **kwargs or {})
        if self.is_paused or operator.namespace == "prim":
            return result
        if "c10d" in operator.namespace and operator.__name__.startswith(("all", "_all", "reduce", "_reduce", "broad")):
            self.collectives.append(_describe_call(operator, args))
        elif operator in _FLASH_OPERATORS:
            self.attention_calls.append(_describe_call(operator, args))
        elif operator in (aten.mm.default, aten.addmm.default):
            self.matmuls.add(_describe_call(operator, args[-2:]))
        for tensor in _get_tensors(result):
            self.track_storage(tensor.untyped_storage())
        return result

    def track_storage(self, storage):
        key = id(storage)
        if key not in self._storage_sizes:
            weakref.finalize(storage, self._release_storage, key)
        self.allocated_bytes += storage.nbytes() - self._storage_sizes.get(key, 0)
        self._storage_sizes[key] = storage.nbytes()
        self.peak_bytes = max(self.peak_bytes, self.allocated_bytes)

    def _release_storage(self, key):
        self.allocated_bytes -= self._storage_sizes.pop(key)


def _get_tensors(values):
    return [value for value in tree_leaves(values) if isinstance(value, torch.Tensor)]


def _describe_call(operator, args):
    tensors = _get_tensors(args)
    shapes = tuple(tuple(tensor.shape) for tensor in tensors)
    return Call(operator.overloadpacket.__name__, shapes, tuple(tensor.dtype for tensor in tensors))


def _cast_module(module, device=None, dtype=None):
    """Replace `Module.to`, which cannot swap a fake parameter. Every tensor is already on the device."""
    for parameter in module.parameters() if dtype else ():
        parameter.data = parameter.data.to(dtype)
    return module


@dataclass(frozen=True, kw_only=True)
class SimulatedCudaPlatform(CudaPlatform):
    """A GPU of `memory_bytes`, whose allocations are those of `trace`."""

    memory_bytes: int
    trace: Trace

    def get_activation_budget_bytes(self):
        return self.memory_bytes - self.trace.allocated_bytes


@contextmanager
def simulate_rank(parallel_dims):
    """Yield the `Trace` of one rank, on fake tensors and a fake process group."""
    trace = Trace()
    resize_storage = torch.UntypedStorage.resize_
    propagate_metadata = ShardingPropagator._propagate_tensor_meta_non_cached

    def resize_and_track(storage, size):
        """FSDP frees and allocates its unsharded parameters this way, without the dispatcher."""
        resize_storage(storage, size)
        trace.track_storage(storage)
        return storage

    def propagate_untracked(*args):
        """DTensor infers output shapes by running the operator on placeholders of the global shape."""
        with patch.object(trace, "is_paused", True):
            return propagate_metadata(*args)

    replacements = {
        "torch.nn.Module.to": _cast_module,
        "torch.UntypedStorage.resize_": resize_and_track,
        "torch.distributed.tensor._sharding_prop.ShardingPropagator._propagate_tensor_meta_non_cached": (
            propagate_untracked
        ),
    }
    with ExitStack() as stack:
        distributed.init_process_group(
            "fake", store=FakeStore(), rank=parallel_dims.rank, world_size=parallel_dims.world_size
        )
        stack.callback(distributed.destroy_process_group)
        parallel_dims.get_mesh("cpu")  # building it reads tensor values, which fake tensors do not have
        for target, replacement in replacements.items():
            stack.enter_context(patch(target, replacement))
        stack.enter_context(FakeTensorMode(allow_non_fake_inputs=True))
        yield stack.enter_context(trace)


class TracedStep(NamedTuple):
    stats: UpdateStats
    peak_bytes: int
    resident_bytes: int
    """Allocated after the step."""
    collectives: list
    attention_calls: list
    matmuls: set


def trace_step(config, spec, memory_bytes, rank=0, world_size=1, is_first_step=False):
    """Run one `Trainer.step`. Unless `is_first_step`, AdamW's moments exist beforehand, as in every later step."""
    parallel_dims = ParallelDims(rank, world_size)
    with simulate_rank(parallel_dims) as trace:
        platform = SimulatedCudaPlatform(memory_bytes=memory_bytes, trace=trace)
        trainer = real_sizes.build_trainer(config, spec, "cpu", parallel_dims, platform)
        assert trainer.policy.shares_prefixes, trainer.policy.prefix_tree_check.failure
        if not is_first_step:
            for parameter in trainer.policy.get_trainable_parameters().values():
                parameter.grad = torch.zeros_like(parameter)
            trainer.optimizer.step()
            trainer.optimizer.zero_grad()
        trace.peak_bytes = trace.allocated_bytes  # unlike the loader, `build_trainer` creates the model unsharded
        trace.collectives.clear()
        trace.matmuls.clear()
        stats = trainer.step(real_sizes.build_trajectories(spec, version=0))
        return TracedStep(
            stats=stats,
            peak_bytes=trace.peak_bytes,
            resident_bytes=trace.allocated_bytes,
            collectives=trace.collectives,
            attention_calls=trace.attention_calls,
            matmuls=trace.matmuls,
        )


def build_expected_collectives(config, world_size, micro_batch_count):
    """Return the (name, unsharded element count, dtype) of each FSDP collective of a step, from `config` alone."""
    hidden_size = config.hidden_size
    layer_count = config.num_hidden_layers
    key_size = hidden_size // config.num_attention_heads * config.num_key_value_heads

    def count_padded(*shapes):
        """FSDP pads each parameter's first dimension to a multiple of the world size."""
        return sum(math.ceil(rows / world_size) * world_size * columns for rows, columns in shapes)

    norm = (hidden_size, 1)
    embedding = (config.vocab_size, hidden_size)
    # The weight of a projection with a bias is counted with one more column.
    attention = [(hidden_size, hidden_size + 1), *[(key_size, hidden_size + 1)] * 2, (hidden_size, hidden_size)]
    mlp = [*[(config.intermediate_size, hidden_size)] * 2, (hidden_size, config.intermediate_size)]
    block_size = count_padded(*attention, *mlp, norm, norm)
    root_size = count_padded(norm, *[embedding] * (1 if config.tie_word_embeddings else 2))
    gather_root, gather_block = (("_allgather_base_", size, torch.bfloat16) for size in (root_size, block_size))
    reduce_root, reduce_block = (("_reduce_scatter_base_", size, torch.float32) for size in (root_size, block_size))
    forward = [gather_root, *[gather_block] * layer_count]
    # The backward pass gathers one block ahead of the one that it reduces.
    backward = [gather_block, *[gather_block, reduce_block] * (layer_count - 1), reduce_block, reduce_root]
    return (forward + backward) * micro_batch_count


def assert_step_matches_config(step, config, world_size):
    """Check the shapes, dtypes, collectives and resident memory of a full-training step of `real_sizes.build_spec`."""
    head_size = config.hidden_size // config.num_attention_heads
    # Each of 4 groups has a 512-token prompt and 8 branches of 447 trained positions, which each read the prompt.
    token_count = 4 * (512 + 8 * 447)
    key_count = 4 * 8 * (512 + 447)
    query_shape = (token_count, config.num_attention_heads, head_size)
    key_shape = (key_count, config.num_key_value_heads, head_size)
    forward_calls = [call for call in step.attention_calls if call.name == "_varlen_attn"]
    assert len(step.attention_calls) - len(forward_calls) == 2 * config.num_hidden_layers  # the backward calls
    assert {call.shapes[:3] for call in forward_calls} == {(query_shape, key_shape, key_shape)}
    assert {call.dtypes for call in forward_calls} == {(torch.bfloat16,) * 3 + (torch.int32,) * 2}

    assert {call.dtypes for call in step.matmuls} == {(torch.bfloat16, torch.bfloat16)}
    head_shape = (config.hidden_size, config.vocab_size)
    chunk_rows = max(call.shapes[0][0] for call in step.matmuls if call.shapes[1] == head_shape)
    assert chunk_rows == 2**28 // config.vocab_size
    assert step.stats.trained_tokens == world_size * 8 * 8 * 448
    assert step.stats.skipped_updates == 0

    parameter_count = real_sizes.build_model_profile(config).parameter_count
    assert step.resident_bytes == pytest.approx(12 * parameter_count / world_size, rel=0.01)

    collectives = [(call.name, max(map(math.prod, call.shapes)), call.dtypes[0]) for call in step.collectives]
    if world_size == 1:
        assert not collectives
        return
    *fsdp_collectives, statistics, max_mismatch, gradient_norm = collectives
    assert fsdp_collectives == build_expected_collectives(config, world_size, micro_batch_count=2)
    assert (statistics[0], max_mismatch[0], gradient_norm[0]) == ("allreduce_", "allreduce_", "all_reduce")
