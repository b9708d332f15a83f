"""vLLM's rendezvous for weight transfers, which the trainer and vLLM's workers both join."""

from typing import Any

from grpojob.distributed.rendezvous import create_gloo_group
from grpojob.utils.network import create_server_socket


def create_stateless_group(address: str, port: int, *, rank: int, world_size: int) -> Any:
    """Join a `StatelessProcessGroup`. Rank 0 listens on our socket, since the one that vLLM opens is IPv4 only."""
    # Internal to vLLM: vllm/distributed/utils.py. Contract test: tests/e2e/test_nccl_contract.py.
    from vllm.distributed.utils import StatelessProcessGroup

    listen_socket = create_server_socket(address, port) if rank == 0 else None
    return StatelessProcessGroup.create(address, port, rank, world_size, listen_socket=listen_socket)


def create_stateless_gloo_group(address: str, port: int, *, rank: int, world_size: int, timeout_seconds: float) -> Any:
    """Join a gloo process group through a `StatelessProcessGroup`."""
    store = create_stateless_group(address, port, rank=rank, world_size=world_size).store
    return create_gloo_group(store, address, rank=rank, world_size=world_size, timeout_seconds=timeout_seconds)
