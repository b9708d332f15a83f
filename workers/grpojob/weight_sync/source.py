"""The tensors of a weight update: the policy's parameters under their checkpoint names, in buckets."""

import itertools

import torch
from torch import Tensor

from grpojob.models.checkpoint_tensors import CheckpointTensors, ConversionGroup
from grpojob.rollout.engines.base import ParamMeta
from grpojob.weight_sync.coverage_check import PROBE_VALUE


def partition_buckets(checkpoint_tensors: CheckpointTensors, max_bucket_bytes: int) -> list[list[ParamMeta]]:
    """Partition the checkpoint tensors into buckets of at most `max_bucket_bytes`.

    A conversion group or an attention module is never split, so one that exceeds the limit has its own bucket.
    """
    buckets: list[list[ParamMeta]] = []
    remaining_bytes = 0
    for _, adjacent_groups in itertools.groupby(checkpoint_tensors.groups, _get_bucketing_key):
        tensors = [tensor for group in adjacent_groups for tensor in group.tensors]
        byte_count = sum(tensor.nbytes for tensor in tensors)
        if not buckets or byte_count > remaining_bytes:
            buckets.append([])
            remaining_bytes = max_bucket_bytes
        buckets[-1] += [ParamMeta(name, str(dtype).removeprefix("torch."), [*shape]) for name, dtype, shape in tensors]
        remaining_bytes -= byte_count
    return buckets


def gather_bucket(checkpoint_tensors: CheckpointTensors, bucket: list[ParamMeta]) -> list[Tensor]:
    """Return the full tensors of `bucket`, in its order. This is a collective over the trainer's ranks."""
    names = {param.name for param in bucket}
    tensors: dict[str, Tensor] = {}
    for group in checkpoint_tensors.groups:
        if any(tensor.name in names for tensor in group.tensors):
            tensors |= checkpoint_tensors.gather_group(group)
    return [tensors[param.name] for param in bucket]


def create_probe_tensors(bucket: list[ParamMeta], device: torch.device) -> list[Tensor]:
    """Return tensors of the shapes and dtypes of `bucket`, filled with the coverage check's constant."""
    return [torch.full(shape, PROBE_VALUE, dtype=getattr(torch, dtype), device=device) for _, dtype, shape in bucket]


def _get_bucketing_key(group: ConversionGroup) -> str:
    """Return a key that is equal for groups that must share a bucket.

    Some SGLang loaders fuse the two latent attention projections only if both arrive in one call, and else drop them.
    """
    return group.source_names[0].partition(".self_attn.")[0]
