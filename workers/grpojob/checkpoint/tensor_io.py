"""Sharded saving and loading of weights and optimizer state, in safetensors files.

Each rank writes its own rows of every tensor, and reads them from whichever shards contain them. A checkpoint
therefore loads on any number of ranks.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from torch.optim import Optimizer

from grpojob.checkpoint.metadata import CorruptCheckpointError, read_metadata, write_shard_checksum
from grpojob.checkpoint.safetensors_writer import write_with_checksum
from grpojob.storage.layout import ShardKind, get_shard_path
from grpojob.storage.local import fsync_path


def save_shards(directory: Path, *, weights: Mapping[str, Tensor], optimizer: Optimizer, rank: int) -> None:
    """Write this rank's rows of `weights` and of their optimizer state, keyed `<parameter>:<state>`."""
    optimizer_state = {
        f"{name}:{state_name}": tensor
        for name, weight in weights.items()
        for state_name, tensor in optimizer.state.get(weight, {}).items()
    }
    _write_shard(get_shard_path(directory, "weights", rank), weights)
    _write_shard(get_shard_path(directory, "optimizer", rank), optimizer_state)


@torch.no_grad()
def load_shards(
    directory: Path, *, weights: Mapping[str, Tensor], optimizer: Optimizer, rank: int, rank_count: int
) -> int:
    """Load this rank's rows of `weights` and of their optimizer state in place, and return the checkpoint's step.

    Hyperparameters such as the learning rate are not stored: they follow the manifest. Raise
    `CorruptCheckpointError` if a tensor is missing or has another shape.
    """
    metadata = read_metadata(directory)
    try:
        weight_shards = _open_shards(directory, "weights", metadata["ranks"])
        optimizer_shards = _open_shards(directory, "optimizer", metadata["ranks"])
        for name, weight in weights.items():
            _load_tensor(weight, weight_shards, name, rank, rank_count)
        for key in optimizer_shards[0].keys():  # noqa: SIM118 (not a dict)
            name, _, state_name = key.rpartition(":")
            weight = weights[name]
            state = _get_local_tensor(weight).new_zeros(()) if state_name == "step" else torch.zeros_like(weight)
            _load_tensor(state, optimizer_shards, key, rank, rank_count)
            optimizer.state[weight][state_name] = state
    except (OSError, ValueError, KeyError, SafetensorError) as error:
        raise CorruptCheckpointError.from_cause(directory, error) from None
    step: int = metadata["step"]
    return step


def _write_shard(path: Path, tensors: Mapping[str, Tensor]) -> None:
    checksum = write_with_checksum(path, {name: _get_local_tensor(tensor) for name, tensor in tensors.items()})
    fsync_path(path)  # the driver's fsync at commit does not flush another node's page cache
    fsync_path(write_shard_checksum(path, checksum))


def _open_shards(directory: Path, kind: ShardKind, shard_count: int) -> list[Any]:
    return [safe_open(get_shard_path(directory, kind, rank), "pt") for rank in range(shard_count)]


def _load_tensor(destination: Tensor, shards: list[Any], name: str, rank: int, rank_count: int) -> None:
    """Copy the rows that `rank` owns from `shards`, which contain consecutive row ranges of the tensor `name`."""
    if not destination.dim():
        destination.copy_(shards[0].get_tensor(name))
        return
    local_tensor = _get_local_tensor(destination)
    local_start = rank * -(-len(destination) // rank_count)  # FSDP partitions rows as `torch.chunk` does
    shard_start = 0
    for shard in shards:
        shard_rows = shard.get_slice(name)
        shard_stop = shard_start + shard_rows.get_shape()[0]
        start = max(local_start, shard_start)
        stop = min(local_start + len(local_tensor), shard_stop)
        if start < stop:
            rows = shard_rows[start - shard_start : stop - shard_start]
            local_tensor[start - local_start : stop - local_start] = rows
        shard_start = shard_stop
    if shard_start != len(destination):
        raise ValueError(f"{name} has {shard_start} rows, expected {len(destination)}")


def _get_local_tensor(tensor: Any) -> Tensor:
    return (tensor.to_local() if hasattr(tensor, "to_local") else tensor).detach()
