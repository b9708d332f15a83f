"""Decide for each micro-batch which activations to save. No decision changes the gradient."""

from grpojob.models.attention.blocks import split_into_chains
from grpojob.models.fast_paths import FastPath
from grpojob.models.parallelize import BlockOptions, get_decoder_blocks
from grpojob.models.policy import Policy
from grpojob.models.prefix_tree import PrefixTree
from grpojob.trainer.activation_estimate import (
    FLOAT32_BYTES,
    BlockDimensions,
    MicroBatchShape,
    estimate_block_bytes,
    estimate_cpu_activation_bytes,
    estimate_workspace_bytes,
    fits_activations,
)
from grpojob_api.spec.job import Spec


def prepare_block_options(policy: Policy, tree: PrefixTree, spec: Spec) -> BlockOptions:
    """Return options with which a pass over `tree` saves all activations, only matmul outputs, or only block inputs.

    Call it once per pass, after the previous pass's backward has finished.
    """
    platform = policy.platform
    setting = spec.trainer.activation_checkpointing
    is_compiled = policy.should_compile(len(tree))
    if setting != "auto":
        return BlockOptions(is_compiled=is_compiled, is_checkpointed=setting == "always")
    if platform.is_gpu:
        return BlockOptions(is_compiled=is_compiled, is_checkpointed=not _fits_gpu(policy, tree, spec))

    activation_bytes = estimate_cpu_activation_bytes(policy.config, len(tree), policy.dtype.itemsize)
    selective = policy.selective_checkpointing
    if selective and platform.prefers_selective_checkpointing(activation_bytes):
        selective.reset()
        return BlockOptions(
            is_compiled=is_compiled, is_checkpointed=True, checkpoint_context_fn=selective.create_contexts
        )
    is_too_large = activation_bytes > platform.get_activation_budget_bytes()
    return BlockOptions(is_compiled=is_compiled, is_checkpointed=is_too_large)


def _fits_gpu(policy: Policy, tree: PrefixTree, spec: Spec) -> bool:
    """Return whether the activations of eager blocks, which save more than compiled ones, fit in free memory.

    AdamW's state needs no reserve in the first step: it is allocated after the last backward pass.
    """
    blocks = get_decoder_blocks(policy.model)
    if not blocks:
        return True
    compute_bytes = policy.dtype.itemsize
    is_sharded = policy.fsdp_root.is_sharded
    key_count = sum(chain.key_count for chain in split_into_chains(tree, window=0))
    block_bytes = estimate_block_bytes(
        BlockDimensions.from_model(policy.config, blocks[-1]),
        MicroBatchShape(len(tree), key_count),
        compute_bytes=compute_bytes,
        weight_bytes=compute_bytes if is_sharded or policy.adapter else FLOAT32_BYTES,
        is_compiled=False,
        uses_flash=FastPath.FLASH_ATTENTION in policy.fast_paths,
    )
    parameters = policy.get_trainable_parameters().values()
    cast_count = sum(parameter.numel() for parameter in parameters if parameter.dtype != policy.dtype)
    row_count = min(len(tree), policy.platform.get_chunk_row_count(policy.vocabulary_size))
    workspace_bytes = estimate_workspace_bytes(
        spec,
        logit_count=row_count * policy.vocabulary_size,
        vision_config=policy.model.config.vision_config if policy.has_images else None,
        compute_bytes=compute_bytes,
        cast_parameter_count=0 if is_sharded else cast_count,
        fsdp_block_parameter_count=sum(parameter.numel() for parameter in blocks[-1].parameters()) if is_sharded else 0,
    )
    free_bytes = policy.platform.get_activation_budget_bytes() - _count_unallocated_gradient_bytes(policy, spec)
    return fits_activations(len(blocks) * block_bytes, free_bytes=free_bytes, workspace_bytes=workspace_bytes)


def _count_unallocated_gradient_bytes(policy: Policy, spec: Spec) -> int:
    """Return the bytes of the gradients that the next backward pass allocates on this rank's device."""
    if policy.fsdp_root.is_sharded and spec.trainer.cpu_offload:
        return 0
    parameters = policy.get_trainable_parameters().values()
    element_count = sum(parameter.numel() for parameter in parameters if parameter.grad is None)
    return FLOAT32_BYTES * element_count // policy.fsdp_root.shard_count
