"""Model transforms, each applied once at load: device placement or FSDP2, activation checkpointing and compilation.

None of them changes a parameter's name.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, override

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint, noop_context_fn
from transformers.modeling_layers import GradientCheckpointingLayer

from grpojob.distributed.parallel_dims import ParallelDims
from grpojob.platforms.registry import get_platform


class FSDPRoot(nn.Module):
    """The root module, which holds a model's parameters on one device or sharded over the data-parallel ranks.

    If they are sharded, the parameters outside the decoder blocks are gathered only during `root(function)` and the
    backward pass of its result.
    """

    def __init__(
        self, model: Any, device: torch.device, load_parameters: Callable[[nn.Module], None] = lambda _: None
    ) -> None:
        """Wrap `model`. `load_parameters` fills each module's parameters just before it is moved or sharded."""
        super().__init__()
        self._load_parameters = load_parameters
        self.model = model
        self.device = device
        self.shard_count = 1
        self.is_sharded = False

    @override
    def forward[T](self, function: Callable[[], T]) -> T:
        return function()

    def move_to_device(self, compute_dtype: torch.dtype) -> None:
        """Load the whole model onto the device, one block at a time."""
        for module in [*get_decoder_blocks(self.model), self]:
            self._load_parameters(module)
            _upcast_parameters(module.to(self.device), compute_dtype)

    def apply_fsdp(self, parallel_dims: ParallelDims, compute_dtype: torch.dtype, *, cpu_offload: bool) -> None:
        """Load and shard one block at a time, so that no rank ever holds the whole model. Every rank must call this."""
        from torch.distributed import fsdp

        pin_memory = get_platform(self.device).is_gpu
        options: dict[str, Any] = {
            "mesh": parallel_dims.get_mesh(self.device.type),
            "mp_policy": fsdp.MixedPrecisionPolicy(
                param_dtype=compute_dtype, reduce_dtype=torch.float32, cast_forward_inputs=False
            ),
            "offload_policy": fsdp.CPUOffloadPolicy(pin_memory) if cpu_offload else fsdp.OffloadPolicy(),
        }
        for module in [*get_decoder_blocks(self.model), self]:
            self._load_parameters(module)
            _upcast_parameters(module, compute_dtype)
            root: Any = fsdp.fully_shard(module, **options)
        # A rank with no samples, or no images, must still make the same collective calls as the others.
        root.set_reduce_scatter_unused_params(True)
        self.shard_count = parallel_dims.dp_size
        self.is_sharded = True

    def reset_fsdp_state(self) -> None:
        """Reshard after a forward pass that failed or has no backward pass."""
        if self.is_sharded:
            root: Any = self
            root.reset_iter_state()
            root.reshard()

    def gather_full_tensor(self, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        """Return `tensor` unsharded, detached and on the device. This is a collective call if the model is sharded."""
        converted: Any = tensor.detach().to(self.device, dtype)
        return converted.full_tensor() if self.is_sharded else converted


@dataclass(frozen=True, kw_only=True)
class BlockOptions:
    """How the decoder blocks run in one forward pass. No option changes the gradient."""

    is_compiled: bool = False
    is_checkpointed: bool = False
    """Whether a block saves only its inputs, and is recomputed in the backward pass."""
    checkpoint_context_fn: Callable[[], Any] = noop_context_fn
    """`checkpoint`'s `context_fn`, for selective checkpointing."""


class BlockExecutor:
    """Wraps each decoder block of `model` once, so that a forward pass can select compilation and checkpointing.

    The choice depends on each micro-batch's size. The wrapper is inside the block's hooks, so recomputation does not
    repeat FSDP's. transformers' own gradient checkpointing needs training mode, which would enable dropout.
    """

    def __init__(self, model: Any) -> None:
        self._options = BlockOptions()
        for block in get_decoder_blocks(model):
            block.forward = partial(self._run_block, block)

    @contextmanager
    def use_options(self, options: BlockOptions) -> Iterator[None]:
        """Apply `options` to the forward passes in this context. Their backward passes may run after it."""
        previous_options = self._options
        self._options = options
        try:
            yield
        finally:
            self._options = previous_options

    def _run_block(self, block: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        options = self._options
        forward = get_block_forward(block, is_compiled=options.is_compiled)
        if not options.is_checkpointed:
            return forward(*args, **kwargs)
        return checkpoint(forward, *args, use_reentrant=False, context_fn=options.checkpoint_context_fn, **kwargs)


def get_decoder_blocks(model: Any) -> list[nn.Module]:
    """Return the transformer blocks of the language model, without those of a vision tower."""
    return [module for module in model.get_decoder().modules() if isinstance(module, GradientCheckpointingLayer)]


def get_block_forward(block: nn.Module, *, is_compiled: bool) -> Callable[..., Any]:
    """Return the `forward` of `block`'s class, bound to it. Compiled blocks of one class share their graphs."""
    forward = type(block).forward
    return partial(compile_function(forward) if is_compiled else forward, block)


@cache
def compile_function(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile `function` for any token count, which fuses the elementwise operations between its matmuls.

    Compilation errors propagate from the first call.
    """
    return torch.compile(function, dynamic=True)


def _upcast_parameters(module: nn.Module, compute_dtype: torch.dtype) -> None:
    """Cast trainable parameters to float32, since bfloat16 rounds small updates away, and others to `compute_dtype`."""
    for parameter in module.parameters():
        dtype = torch.float32 if parameter.requires_grad else compute_dtype
        if parameter.dtype != dtype:
            parameter.data = parameter.data.to(dtype)
