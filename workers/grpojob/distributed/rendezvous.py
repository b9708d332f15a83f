"""Creates the stores and process groups through which the trainer's ranks and the engines find each other.

Each listens on one IPv4 or IPv6 address, where torch's defaults would listen on all interfaces.
"""

from datetime import timedelta
from typing import Any

import torch

from grpojob.utils.network import create_server_socket, get_source_address


def create_tcp_store(address: str, port: int, world_size: int, timeout: timedelta, *, is_server: bool) -> Any:
    """Return a `TCPStore` whose server listens only on `address`."""
    listen_fd = create_server_socket(address, port).detach() if is_server else None
    distributed: Any = torch.distributed
    return distributed.TCPStore(address, port, world_size, is_server, timeout, master_listen_fd=listen_fd)


def create_named_group(
    address: str, port: int, *, name: str, backend: str, world_size: int, timeout_seconds: float
) -> Any:
    """Create, as rank 0, a torch process group that is independent of the default group."""
    distributed: Any = torch.distributed
    timeout = timedelta(seconds=timeout_seconds)
    store = distributed.PrefixStore(name, create_tcp_store(address, port, world_size, timeout, is_server=True))
    # Private: the public API creates only subgroups of the default group. The peer makes the same call, in SGLang's
    # init_custom_process_group (sglang/srt/utils/process_group.py).
    # Contract test: tests/e2e/test_weight_sync_contract.py.
    group, _ = distributed.distributed_c10d._new_process_group_helper(
        world_size, 0, [], distributed.Backend(backend), store, name, timeout=timeout
    )
    return group


def create_gloo_group(store: Any, peer_address: str, *, rank: int, world_size: int, timeout_seconds: float) -> Any:
    """Join a gloo process group through `store`, on the interface that has the route to `peer_address`."""
    gloo: Any = torch.distributed.ProcessGroupGloo
    # Private: ProcessGroupGloo._Options in torch/csrc/distributed/c10d/init.cpp is the only way to select the device
    # of one group, which otherwise binds to the address of the host name.
    # Contract test: tests/e2e/test_weight_sync_contract.py.
    options = gloo._Options()
    options._devices = [gloo.create_device(hostname=get_source_address(peer_address))]
    options._timeout = timedelta(seconds=timeout_seconds)
    return gloo(store, rank, world_size, options)
